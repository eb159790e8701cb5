"""The last that is known of a key: its entry, when the source listed it, and whether it lives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from streams.core.guard.window import KeyWindow
from streams.core.protocol.records import DeltaRecord, PartitionId, Report
from streams.core.rows.keys import encode_key
from streams.core.rows.policy import compiled_policy
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import holds, lineage, pages, polls
from streams.store.ledger.epochs import Epoch

_decode_key = msgspec.json.Decoder(dict[str, str]).decode
_PAGE_REPORTS = 100
_NO_END = 2**62
_PAGE_ENTRIES = 10_000


class LastRow(NamedTuple):
    row: str | None
    version: int
    polled_at: str


def last_rows(database: Database, epoch: Epoch, keys: Sequence[bytes]) -> dict[bytes, LastRow]:
    """Look up a page of keys. The answer may also hold others that share a CRC with one."""
    by_key: dict[bytes, LastRow] = {}
    for one_epoch in reversed(lineage.of(database, epoch)):
        if wanted := [key for key in keys if key not in by_key]:
            by_key = _in_epoch(database, one_epoch, wanted) | by_key
    return by_key


def _in_epoch(database: Database, epoch: Epoch, keys: Sequence[bytes]) -> dict[bytes, LastRow]:
    crcs = pages.listed(map(crc32, keys))
    # The sums keep the planner off the primary key, which would have it read the whole feed.
    sql = f"""SELECT partition, max(seq) FROM stored_entries
        WHERE key_crc IN ({crcs}) AND feed || '' = ? AND epoch + 0 = ?
        GROUP BY key_crc, partition, scope, key"""
    seqs, by_key = defaultdict(list), {}
    for partition, seq in database.query(sql, epoch.feed, epoch.number):
        seqs[partition].append(seq)
    for partition, last_seqs in seqs.items():
        sql = f"""SELECT scope, key, after, version, polled_at FROM entries
            WHERE {AT_PARTITION} AND seq IN ({pages.listed(last_seqs)}) ORDER BY seq"""
        for scope, key, *last in database.query(sql, *epoch.partition_id(partition).columns):
            by_key[encode_key(scope, _decode_key(key).values())] = LastRow(*last)
    return by_key


def last_seen(database: Database, epoch: Epoch, deltas: list[DeltaRecord]) -> str:
    """When the last poll began that provably listed a key, given its last two deltas or its one.

    A finished snapshot that missed no known key had it, unless it lay outside the window.
    """
    live, deletion = (deltas[0], deltas[-1]) if deltas[-1].op == "deleted" else (deltas[-1], None)
    if live.order is not None:  # a cursor poll lists only what is new
        return live.polled_at
    events = holds.events(database, live.feed, live.scope)
    ever_held = any(event.key_bytes == live.key_bytes for event in events)
    for one_epoch in reversed(lineage.of(database, epoch)):
        if not live.epoch <= one_epoch.number <= (deletion.epoch if deletion else epoch.number):
            continue
        is_first = one_epoch.number == live.epoch
        partition = one_epoch.partition_id(
            live.partition if is_first else lineage.partition_in(one_epoch, live)
        )
        end = deletion.seq if deletion and deletion.epoch == one_epoch.number else _NO_END
        span = database, partition, live.scope, live.seq if is_first else 0, end
        for newer, report in enumerate(_reports(*span, "finished")):
            doubtful = report.counts.missing or (ever_held and report.counts.deletes_held)
            if not doubtful and _covers(report, live):
                same = report if newer else next(_reports(*span, "not_modified"), report)
                return max(live.polled_at, report.polled_at, same.polled_at)
    return live.polled_at


def _reports(
    database: Database, partition: PartitionId, scope: str, start: int, end: int, outcome: str
) -> Iterator[Report]:
    """Yield the reports whose `seq` is from `start` and below `end`, the latest first."""
    # The sums keep the planner on the index by scope and time.
    condition = f"""feed = ? AND epoch = ? AND partition + 0 = ? AND scope = ? AND outcome = ?
        AND seq + 0 >= ? AND seq + 0 < ? AND finished_at < ?
        ORDER BY finished_at DESC LIMIT {_PAGE_REPORTS}"""
    at, before = (*partition.columns, scope, outcome, start, end), "9999"
    while page := polls.where(database, condition, *at, before):
        yield from page
        before = page[-1].finished_at


def _covers(report: Report, live: DeltaRecord) -> bool:
    if report.window is None:
        return True
    date_order = compiled_policy(report.policy).policy.date_order
    return KeyWindow(report.window, list(live.key), date_order).covers(live.key_bytes)


class LiveKeys:
    """Each `refresh` reads only the entries that are new, and none of their rows."""

    def __init__(self, database: Database, epoch: Epoch) -> None:
        self.epoch = epoch
        self._seqs = {
            partition: 0 for one in lineage.of(database, epoch) for partition in one.partition_ids
        }
        self._is_live: dict[tuple[Any, ...], bool] = {}

    def __len__(self) -> int:
        return len(self._is_live)

    def refresh(self, database: Database, keys_max: int) -> bool:
        """Whether anything came or went. It stops early once it knows over `keys_max` keys."""
        sql = f"""SELECT scope, key, op FROM entries
            WHERE {AT_PARTITION} AND seq > ? AND seq <= ? AND op <> 'changed' ORDER BY seq"""
        # Not `entries.head`: the poller's role may read only some columns of the view.
        last_seq = f"SELECT max(seq) FROM entries WHERE {AT_PARTITION}"
        moved = False
        for partition in self._seqs:
            last = database.value(last_seq, *partition.columns) or 0
            while (after := self._seqs[partition]) < last and len(self) <= keys_max:
                until = min(after + _PAGE_ENTRIES, last)
                for scope, key, op in database.query(sql, *partition.columns, after, until):
                    self._is_live[scope, key], moved = op == "new", True
                self._seqs[partition] = until
        return moved

    def values_of(self, field: str) -> dict[str, bool]:
        """Each value that this key field has had, and whether some live key has it now."""
        values: dict[str, bool] = {}
        for (_, key), is_live in self._is_live.items():
            value = msgspec.json.decode(key)[field]
            values[value] = is_live or values.get(value, False)
        return values
