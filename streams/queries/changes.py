"""A feed's deltas, filtered and newest first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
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
"""The most blocks that one page searches for the first time, beyond one for each partition."""
RECENT_ENTRIES = 20_000


class _Mark(NamedTuple):
    """Where an entry stands in the order of time."""

    at: str
    partition: int
    seq: int


_LATEST = _Mark("~", 0, 0)  # it sorts after every time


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
    """A page of deltas, by their polls' times. Any that arrive meanwhile are on no later page."""
    check_limit(limit)
    _check(epoch, only)
    query = f"changes {epoch.number}"
    line = {one.number: one for one in lineage.of(database, epoch)}
    given, before = None, _LATEST  # each partition's head at the first page, and where to go on
    if cursor is not None:
        number, given, before = read_cursor(query, cursor, tuple[int, list[int] | None, _Mark])
        epoch = line[max(min(line), min(number, epoch.number))]
    heads = entries.head_seqs(database, epoch)
    if given is not None:
        heads = [max(0, min(pair)) for pair in zip(heads, given + [0] * len(heads), strict=False)]
    scope = "" if only.scope is None and polls.is_unscoped(database, epoch) else only.scope
    if len(only.key) == len(epoch.key_fields) and scope is not None:
        marks, rest = _of_key(database, epoch, only, scope, heads, limit)
        onward: object = rest and (epoch.number, rest, before)
    else:
        marks, reached = _find(database, epoch, only, heads, before, limit)
        onward = reached and (epoch.number, heads, reached)
    following = onward or (epoch.continues and (epoch.number - 1, None, _LATEST))
    return Page(
        _load(database, epoch, marks), write_cursor(query, following) if following else None
    )


def busiest_fields(database: Database, epoch: Epoch, limit: int = 10) -> list[FieldCount]:
    """The fields that changed most often in the latest `RECENT_ENTRIES` entries, with counts."""
    counts: Counter[str] = Counter()
    for partition in epoch.partition_ids:
        last = entries.head(database, partition).seq
        after = last - RECENT_ENTRIES // epoch.partitions
        counts += blocks.field_counts(database, partition, after, last)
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
    database: Database, epoch: Epoch, only: DeltaFilter, heads: list[int], before: _Mark, limit: int
) -> tuple[list[_Mark], _Mark | None]:
    """Return the entries of a page, and the mark before which the next page begins.

    Blocks are read by their latest time, not in the ledger's order: one scope's past may have been
    loaded after another's present.
    """
    unread = [
        (_Mark(span.last_at, partition.number, span.last + 1), span)
        for partition in epoch.partition_ids
        for span in blocks.spans(database, partition, heads[partition.number], only)
        if (span.first_at, partition.number, span.after + 1) < before
    ]
    best: list[_Mark] = []
    blocks_left = BLOCKS_A_PAGE + epoch.partitions
    for bound, span in sorted(unread, reverse=True):
        if len(best) > limit and best[limit - 1] >= bound:
            break
        if bound < before and (blocks_left := blocks_left - 1) < 0:
            certain = [mark for mark in best if mark >= bound][:limit]
            return certain, certain[-1] if len(certain) == limit else bound
        passing = _marks(database, epoch.partition_id(bound.partition), span, only)
        best = heapq.nlargest(limit + 1, [*best, *(mark for mark in passing if mark < before)])
    return best[:limit], best[limit - 1] if len(best) > limit else None


def _marks(
    database: Database, partition: PartitionId, span: blocks.Span, only: DeltaFilter
) -> list[_Mark]:
    matches: Iterable[blocks.Match | DeltaRecord] = blocks.search(database, partition, span, only)
    if only.when is not None:
        seqs = sorted(one.seq for one in matches)
        matches = only.passing(list(entries.deltas_at(database, partition, seqs)))
    return [_Mark(one.polled_at, partition.number, one.seq) for one in matches]


def _load(database: Database, epoch: Epoch, marks: list[_Mark]) -> list[DeltaRecord]:
    seqs = defaultdict(list)
    for mark in marks:
        seqs[mark.partition].append(mark.seq)
    deltas = {
        (partition, delta.seq): delta
        for partition, listed in seqs.items()
        for delta in entries.deltas_at(database, epoch.partition_id(partition), sorted(listed))
    }
    return [deltas[mark.partition, mark.seq] for mark in marks]


def _of_key(
    database: Database, epoch: Epoch, only: DeltaFilter, scope: str, heads: list[int], limit: int
) -> tuple[list[_Mark], list[int] | None]:
    """As `_find`, for a whole key, whose entries have an index and are on one partition."""
    key = {name: only.key[name] for name in epoch.key_fields}
    partition, seqs = timeline.seqs_of_key(database, epoch, scope, key)
    seqs = [seq for seq in seqs if seq <= heads[partition]]
    batch, older = seqs[-ITEMS_MAX:], seqs[:-ITEMS_MAX]
    marks: list[_Mark] = []
    while batch and len(marks) < limit:
        wanted = limit - len(marks)
        read = list(entries.deltas_at(database, epoch.partition_id(partition), batch[-wanted:]))
        marks += (_Mark(one.polled_at, partition, one.seq) for one in only.passing(read)[::-1])
        del batch[-wanted:]
    rest = [0] * epoch.partitions
    rest[partition] = max(batch or older, default=0)
    return marks, rest if any(rest) else None
