"""One row's life in the ledger."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from streams.core.protocol.chain import LedgerEntry, flaw
from streams.core.protocol.records import DeltaRecord, PartitionId, delta_object
from streams.queries.page import Page, check_limit, every_item, read_cursor, write_cursor
from streams.store.audit.verify import UNCOVERED
from streams.store.db.database import Database
from streams.store.ledger import entries, lineage, polls, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.gates import erasures_of
from streams.store.ledger.last_rows import last_seen


class Version(msgspec.Struct, frozen=True, kw_only=True):
    """One ledger entry of a key."""

    delta: DeltaRecord
    hash: str
    backfilled_at: str | None
    """When it was really loaded, if its `polled_at` is a past time that was given."""
    last_seen_at: str | None
    """When the source last listed the key. Only the key's latest entry has it."""

    flaw: str | None
    """What is wrong with it, by its own hashes and its link to the entry before it."""

    def as_json(self) -> dict[str, Any]:
        times = {
            "backfilled_at": self.backfilled_at,
            "last_seen_at": self.last_seen_at,
            "flaw": self.flaw,
        }
        known = {name: time for name, time in times.items() if time}
        return delta_object(self.delta) | {"hash": self.hash} | known


def history(
    database: Database,
    epoch: Epoch,
    scope: str,
    key: dict[str, str],
    *,
    newest_first: bool = False,
    cursor: str | None = None,
    limit: int = 50,
) -> Page[Version]:
    """A page of the key's entries. `key` has the epoch's key fields, in their order."""
    check_limit(limit)
    query = f"history {epoch.number} {newest_first}"
    every = _entry_ids(database, epoch, scope, key)
    # A key's entries are only added to, so an index among them stays valid.
    wanted = list(range(len(every)))[:: -1 if newest_first else 1]
    if cursor is not None:
        last = read_cursor(query, cursor, int)
        wanted = [index for index in wanted if (index < last if newest_first else index > last)]
    items = _versions(database, epoch, every, sorted(wanted[:limit]))[:: -1 if newest_first else 1]
    return Page(items, write_cursor(query, wanted[limit - 1]) if len(wanted) > limit else None)


def version_at(
    database: Database, epoch: Epoch, scope: str, key: dict[str, str], time: str
) -> Version | None:
    """The key's last entry from a poll that began by `time`, if it had one."""
    every = _entry_ids(database, epoch, scope, key)
    count = bisect_right(every, time, key=lambda at: _load(database, [at])[0].delta.polled_at)
    return _versions(database, epoch, every, [count - 1])[0] if count else None


def _entry_ids(
    database: Database, epoch: Epoch, scope: str, key: dict[str, str]
) -> list[tuple[PartitionId, int]]:
    return [
        (one_epoch.partition_id(partition), seq)
        for one_epoch in lineage.of(database, epoch)
        for partition, seqs in [timeline.seqs_of_key(database, one_epoch, scope, key)]
        for seq in seqs
    ]


def _versions(
    database: Database, epoch: Epoch, every: list[tuple[PartitionId, int]], indexes: list[int]
) -> list[Version]:
    loaded = _load(database, [every[index] for index in indexes])
    seen = {}
    if len(every) - 1 in indexes:
        deltas = [entry.delta for entry in _load(database, every[-2:])]
        seen[deltas[-1].id] = last_seen(database, epoch, deltas)
    reports = polls.of_polls(database, list({entry.delta.poll_id for entry in loaded}))
    backfilled = {report.poll_id: report.backfilled_at for report in reports}
    return [
        Version(
            delta=entry.delta,
            hash=entry.hash,
            flaw=_flaw(database, entry),
            backfilled_at=backfilled.get(entry.delta.poll_id),
            last_seen_at=seen.get(entry.delta.id),
        )
        for entry in loaded
    ]


def _load(database: Database, wanted: list[tuple[PartitionId, int]]) -> list[LedgerEntry]:
    return [
        entry
        for partition, run in groupby(wanted, itemgetter(0))
        for entry in timeline.at_seqs(database, partition, map(itemgetter(1), run))
    ]


def _flaw(database: Database, entry: LedgerEntry) -> str | None:
    partition = PartitionId.of(entry.delta)
    delta = entry.delta
    if delta.content_erased and not erasures_of(database, delta.feed).hides(delta):
        return UNCOVERED
    return flaw(entries.hash_before(database, partition, entry.delta.seq), entry)


def whole_history(
    database: Database, epoch: Epoch, scope: str, key: dict[str, str]
) -> Iterator[Version]:
    """All the key's entries, oldest first."""
    return every_item(lambda cursor: history(database, epoch, scope, key, cursor=cursor, limit=500))
