"""A feed's deltas, filtered and newest first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import EVERYTHING, DeltaFilter
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.queries.page import ITEMS_MAX, Page, check_limit, read_cursor, write_cursor
from streams.store.db.database import Database
from streams.store.ledger import blocks, entries, lineage, polls, timeline
from streams.store.ledger.epochs import Epoch

BLOCKS_A_PAGE = 64
"""The most blocks that one page searches, beyond one for each partition."""
RECENT_ENTRIES = 20_000
_LATEST = "~"  # sorts after every time


class _Mark(NamedTuple):
    """A point in the search of one partition: an entry that passes, or a block about to be read."""

    at: str
    partition: int
    seq: int
    is_entry: bool


class FieldCount(msgspec.Struct, frozen=True):
    field: str
    changes: int


def changes(
    database: Database,
    epoch: Epoch,
    only: DeltaFilter = EVERYTHING,
    *,
    cursor: str | None = None,
    limit: int = 50,
) -> Page[DeltaRecord]:
    """A page of deltas. Those that arrive after the first page was read are on no later one."""
    check_limit(limit)
    _check(epoch, only)
    query = f"changes {epoch.number}"
    line = {one.number: one for one in lineage.of(database, epoch)}
    given: list[int] | None = None  # each partition's last `seq` that is still to be searched
    if cursor is not None:
        number, given = read_cursor(query, cursor, tuple[int, list[int] | None])
        epoch = line[max(min(line), min(number, epoch.number))]
    heads = [entries.head(database, place).seq for place in epoch.places]
    if given is not None:
        heads = [max(0, min(pair)) for pair in zip(heads, given + [0] * len(heads), strict=False)]
    scope = "" if only.scope is None and polls.is_unscoped(database, epoch) else only.scope
    if len(only.key) == len(epoch.key_fields) and scope is not None:
        found, rest = _of_key(database, epoch, only, scope, heads, limit)
    else:
        found, rest = _find(database, epoch, only, heads, limit)
    place = (epoch.number, rest) if rest else (epoch.number - 1, None)
    more = rest or epoch.continues
    return Page(_load(database, epoch, found), write_cursor(query, place) if more else None)


def busiest_fields(database: Database, epoch: Epoch, limit: int = 10) -> list[FieldCount]:
    """The fields that changed most often in the latest `RECENT_ENTRIES` entries, with counts."""
    counts: Counter[str] = Counter()
    for place in epoch.places:
        last = entries.head(database, place).seq
        after = last - RECENT_ENTRIES // epoch.partitions
        counts += blocks.field_counts(database, place, after, last)
    return ranked(counts, limit)


def ranked(counts: Counter[str], limit: int) -> list[FieldCount]:
    most_first = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return [FieldCount(*item) for item in most_first[:limit]]


def _check(epoch: Epoch, only: DeltaFilter) -> None:
    for name in only.key.keys() - set(epoch.key_fields):
        raise SettingsError(f"{name!r} is not in the key: {', '.join(epoch.key_fields)}")
    if "\0" in (only.scope or ""):
        raise SettingsError("a scope holds no control character")


def _find(
    database: Database, epoch: Epoch, only: DeltaFilter, heads: list[int], limit: int
) -> tuple[list[_Mark], list[int] | None]:
    """The entries of a page, and each partition's last `seq` that is still to be searched."""
    rest = list(heads)

    def marks(place: PartitionId) -> Iterator[_Mark]:
        for mark in _marks(database, place, heads[place.partition], only):
            rest[place.partition] = mark.seq
            yield mark
        rest[place.partition] = 0

    found: list[_Mark] = []
    blocks_left = BLOCKS_A_PAGE + epoch.partitions
    for mark in heapq.merge(*map(marks, epoch.places), key=itemgetter(0), reverse=True):
        if len(found) == limit or not (mark.is_entry or blocks_left):
            return found, rest
        if mark.is_entry:
            found.append(mark)
        else:
            blocks_left -= 1
    return found, None


def _marks(database: Database, place: PartitionId, last: int, only: DeltaFilter) -> Iterator[_Mark]:
    """A block is announced first, so that it is read only when the merge has come to its time."""
    for span in blocks.spans(database, place, last, only):
        yield _Mark(span.last_at or _LATEST, place.partition, span.last, False)
        matches = blocks.search(database, place, span, only)
        if only.when is None:
            yield from (_Mark(one.polled_at, place.partition, one.seq, True) for one in matches)
        else:
            read = timeline.at_seqs(database, place, sorted(one.seq for one in matches))
            for delta in reversed(only.passing([entry.delta for entry in read])):
                yield _Mark(delta.polled_at, place.partition, delta.seq, True)


def _load(database: Database, epoch: Epoch, found: list[_Mark]) -> list[DeltaRecord]:
    seqs = defaultdict(list)
    for mark in found:
        seqs[mark.partition].append(mark.seq)
    deltas = {
        (partition, entry.delta.seq): entry.delta
        for partition, listed in seqs.items()
        for entry in timeline.at_seqs(database, epoch.place(partition), listed)
    }
    return [deltas[mark.partition, mark.seq] for mark in found]


def _of_key(
    database: Database, epoch: Epoch, only: DeltaFilter, scope: str, heads: list[int], limit: int
) -> tuple[list[_Mark], list[int] | None]:
    """As `_find`, for a whole key, whose entries have an index and are on one partition."""
    key = {name: only.key[name] for name in epoch.key_fields}
    partition, seqs = timeline.seqs_of_key(database, epoch, scope, key)
    seqs = [seq for seq in seqs if seq <= heads[partition]]
    batch, older = seqs[-ITEMS_MAX:], seqs[:-ITEMS_MAX]
    found: list[_Mark] = []
    while batch and len(found) < limit:
        wanted = limit - len(found)
        found += reversed(
            [
                _Mark(entry.delta.polled_at, partition, entry.delta.seq, True)
                for entry in timeline.at_seqs(database, epoch.place(partition), batch[-wanted:])
                if only.passes(entry.delta)
            ]
        )
        del batch[-wanted:]
    rest = [0] * epoch.partitions
    rest[partition] = max(batch or older, default=0)
    return found, rest if any(rest) else None
