"""What has been written before, pinned. If a test here fails, add a version: edit nothing."""

from decimal import Decimal
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from harness import ROOT, json_lines

from streams.core.health import Finding
from streams.core.protocol.chain import Decision, Statement
from streams.core.protocol.position import FeedPosition, ReaderPosition, SinkPosition
from streams.core.rows.reshaping import masked
from streams.store.audit import archive, heads, proofs
from streams.store.ledger.chained_tables import ChainedRows
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.findings import Audit
from streams.store.moves import Seal
from streams.store.tables.reviews import Review
from streams.store.tables.sink_states import Failure

GOLDEN = Path(__file__).parent / "golden"
"""From a feed of three keys: one was changed, one held and one erased between its two heads."""

MIGRATIONS = {  # PostgreSQL's and SQLite's. A ledger records only how many it has had.
    "001_ledger.sql": ["1f3e7e34b10d", "ece47abe7c41"],
    "002_decisions.sql": ["f3c5b54acd8a", "74e45eece881"],
    "003_storage.sql": ["3ec8cc61c730", "e68fdcf644db"],
    "004_operations.sql": ["4f1170430819", "0c0bd1c370e6"],
    "005_history.sql": ["c51f6402cf8a", "c278b39724e1"],
    "006_leases.sql": ["834ec7e3dbbb", "2c1f09918fe7"],
    "007_sinks.sql": ["6347e831ee0d", "23c6c0ec0244"],
    "008_paging.sql": ["c5cc1980851e", "f2dfb7b1ba36"],
    "009_retention.sql": ["2c337bccc2de", "9d8420cb95d5"],
    "010_outlines.sql": ["48d40eaed1b3", "80c26af7477d"],
    "011_announcements.sql": ["072d5cee4556", "072d5cee4556"],
    "012_blocks.sql": ["48e28e18aef0", "e6b63959a3f4"],
    "013_poll_times.sql": ["42282e87a99a", "f87258feb2c5"],
    "014_positions.sql": ["02ae4762f90f", "834e112b61a6"],
    "015_blank_on_arrival.sql": ["8bdafb183889", "4753c0246889"],
    "016_sink_databases.sql": ["5da6f1a46d6b", "5da6f1a46d6b"],
}
# Those without a `format` are only in the ledger, whose version is its number of migrations.
RECORDS = {
    ReaderPosition: '{"format":1,"epoch":2,"seq":3,"replay_to":4,"since_epoch":1,'
    '"earlier":{"epoch":1,"seqs":[5]}}',
    FeedPosition: '{"format":1,"feed":"f","epoch":1,"seqs":[3],"history":"h","last_id":"ab"}',
    SinkPosition: '{"format":1,"epoch":1,"began_at":"t","seqs":[3,0],"moves":1,"last":[0,"ab"],'
    '"replay_to":[4,0],"ahead":[[0,5,6]]}',
    Epoch: '{"feed":"f","number":2,"key_fields":["id"],"partitions":1,"topic_ids":{"deltas":"x"},'
    '"began_at":"t","cluster":"c","inherited":[7]}',
    Statement: '{"at":"t","by":"ada","reason":"r","detail":{"scope":""}}',
    Seal: '{"partitions":2,"groups":{"g":{"epoch":1,"seqs":[5]}}}',
    Review: '{"kind":"changes","scope":"","id":"ab","count":2,"reason":"r","poll_id":"p",'
    '"polled_at":"t","fields":{"etag":2},"examples":[{"id":"1"}]}',
    Failure: '{"reason":"r","delta":[0,3],"refusals":2}',
    Audit: '{"at":1.5,"result":{"ok":true}}',
    Finding: '{"code":"ledger_broken","message":"m","cause":"c","next":"n","group":"g",'
    '"subject":"s","since":"t"}',
}


def signed_heads():
    return [heads.read(GOLDEN / f"{it}.json", GOLDEN / "public.pem") for it in ("earlier", "later")]


def test_the_migrations_are_numbered_without_a_gap_and_never_edited():
    found = {}
    for dialect in ("postgres", "sqlite"):
        for path in sorted((ROOT / "schemas" / dialect).iterdir()):
            found.setdefault(path.name, []).append(sha256(path.read_bytes()).hexdigest()[:12])
    assert found == MIGRATIONS
    assert [int(name[:3]) for name in found] == list(range(1, len(found) + 1))


def test_an_export_with_its_decisions_and_an_erasure_verifies_against_signed_heads():
    files = [GOLDEN / "entries.jsonl", GOLDEN / "decisions.jsonl"]
    found = archive.verify_files(files, None, signed_heads(), None)
    assert (found.breaks, found.entries, found.erased, found.decisions) == ([], 5, 1, 5)


def test_proofs_of_both_kinds_are_sound():
    earlier, later = signed_heads()
    assert proofs.check(proofs.read(GOLDEN / "inclusion.json"), [later]).entries == 2
    assert proofs.check(proofs.read(GOLDEN / "consistency.json"), [earlier, later]).entries == 3


def test_a_holds_row_still_matches_its_decision(embedded):
    line, chained = json_lines((GOLDEN / "decisions.jsonl").read_text())[2], ChainedRows()
    del line["format"]
    chained.add(Decision(**line))
    record = (
        '{"action":"add","scope":"","key":{"id":"c"},"reason":"a case","by":"auditor",'
        '"at":"2026-12-27T13:41:09.843259Z"}'
    )
    with embedded.database() as database:
        database.execute("INSERT INTO holds VALUES ('awards', 1, '', ?)", record)
        assert list(chained.flaws(database, "awards")) == []


@pytest.mark.parametrize("kind", RECORDS)
def test_a_stored_record_is_read_and_written_as_it_was(kind):
    text = RECORDS[kind].encode()
    written = msgspec.json.encode(msgspec.json.decode(text, type=kind))
    if kind is Review:  # no hash covers it, so it may gain fields
        assert msgspec.json.decode(written).items() >= msgspec.json.decode(text).items()
    else:
        assert written == text


def test_an_embedded_epochs_history():
    epoch = Epoch(feed="f", number=1, key_fields=("id",), began_at="t")
    assert epoch.history == "554fafa09ba19b2f48d9ad"


@pytest.mark.parametrize(
    ("value", "digest"),
    [
        ("Zoë@example.org", "10ef7502d12ae0408f37c3a06e75c19c92496988d5ced32bf68194363d41025c"),
        (7, "01235b0d2aa4a5daba7243a9228194c8eff913ac5e56e967301210270380bc42"),
        ("7", "01235b0d2aa4a5daba7243a9228194c8eff913ac5e56e967301210270380bc42"),
        (Decimal("1.50"), "0ecb7ed98eed5fe0b929ca08f7e057300b0f09531fc09f7438ac2d0bb094ee86"),
        (
            {"b": True, "a": [None]},
            "dad81c9f84f1a2282e2a626c746d55f7de8895f3fd246414d9a51207114b9c88",
        ),
        ("", ""),
        (None, None),
    ],
)
def test_a_mask(value, digest):
    """Any other would change every masked row, and make each masked key a new one."""
    assert masked(value, b"key") == digest
