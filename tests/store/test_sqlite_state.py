"""The embedded state: last rows by the ledger's index, and digests that do not pile up."""

from zlib import crc32

import pytest
from harness import counts

from streams.core.protocol import digests
from streams.core.rows.keys import encode_key

TWINS = "plumless", "buckeroo"


def test_keys_with_the_same_crc_keep_their_own_last_rows(embedded):
    assert len({crc32(encode_key("", [name])) for name in TWINS}) == 1
    for values in (0, 0), (1, 0), (2, 0), (3, 1):
        embedded.poll([{"id": name, "v": v} for name, v in zip(TWINS, values, strict=True)])
    assert [(d.key["id"], d.version, d.before) for d in embedded.ledger()[-2:]] == [
        (TWINS[0], 4, embedded.ledger()[-3].after),
        (TWINS[1], 2, embedded.ledger()[1].after),
    ]


@pytest.mark.parametrize("segments_at_once", [1, 32])
def test_the_digests_are_compacted(embedded, monkeypatch, segments_at_once):
    monkeypatch.setattr(digests, "WASTE_MIN", 100)
    monkeypatch.setattr("streams.store.state.sqlite_state._SEGMENTS_AT_ONCE", segments_at_once)
    for poll in range(1, 13):
        rows = [{"id": n, "v": poll * (n == 0)} for n in (0, 1, 2, 100 + poll)]
        later = {"new": 1, "changed": 1, "unchanged": 2, "deleted": 1}
        assert counts(embedded.poll(rows)) == (later if poll > 1 else {"new": 4})
    with embedded.database() as database:
        sizes = database.query("SELECT live FROM digest_segments ORDER BY number")
    assert len(sizes) <= 4
    assert sizes[-1] == (4,)
