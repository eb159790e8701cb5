"""The last entries of many keys at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import msgspec

from streams.core.rows.keys import encode_key
from streams.store.db.database import Database
from streams.store.ledger import lineage
from streams.store.ledger.entries import AT_PLACE
from streams.store.ledger.epochs import Epoch

_decode_key = msgspec.json.Decoder(dict[str, str]).decode


class LastRow(NamedTuple):
    row: str | None
    version: int
    polled_at: str


def last_rows(database: Database, epoch: Epoch, keys: Sequence[bytes]) -> dict[bytes, LastRow]:
    """Look up a page of keys. The answer may also hold others that share a CRC with one."""
    found: dict[bytes, LastRow] = {}
    for its in reversed(lineage.of(database, epoch)):
        if wanted := [key for key in keys if key not in found]:
            found = _in_epoch(database, its, wanted) | found
    return found


def _in_epoch(database: Database, epoch: Epoch, keys: Sequence[bytes]) -> dict[bytes, LastRow]:
    crcs = ",".join(f"{crc32(key):d}" for key in keys)
    # The sums keep the planner off the primary key, which would have it read the whole feed.
    sql = f"""SELECT partition, max(seq) FROM stored_entries
        WHERE key_crc IN ({crcs}) AND feed || '' = ? AND epoch + 0 = ?
        GROUP BY key_crc, partition, scope, key"""
    seqs, found = defaultdict(list), {}
    for partition, seq in database.query(sql, epoch.feed, epoch.number):
        seqs[partition].append(f"{seq:d}")
    for partition, its in seqs.items():
        sql = f"""SELECT scope, key, after, version, polled_at FROM entries
            WHERE {AT_PLACE} AND seq IN ({",".join(its)}) ORDER BY seq"""
        for scope, key, *last in database.query(sql, *epoch.place(partition).columns):
            found[encode_key(scope, _decode_key(key).values())] = LastRow(*last)
    return found
