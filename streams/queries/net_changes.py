"""The net change of each key between two times: what differs between two exports.

For the console, they are counted in the background and read a page at a time.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from streams.core.errors import StreamsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, Op, PartitionId
from streams.core.rows.policy import CompiledPolicy, changed_fields
from streams.queries.changes import FieldCount, ranked
from streams.queries.export import cell, text_cell
from streams.queries.field_changes import FieldChange, field_changes, leaves
from streams.queries.page import check_limit, read_cursor, typed_time, write_cursor
from streams.store.db.database import Database
from streams.store.ledger import blocks, entries, gates, lineage, pages, timeline
from streams.store.ledger.epochs import Epoch

_KEYS_AT_ONCE = 1000
_SEQS = 1 << 48
KeySpan = tuple[int, int]
"""Where a key's first delta between two times is, and its last.

Each is a `seq`, plus `_SEQS` for each partition before its own in the feed's lineage.
"""
VIEWS_MAX = 4
_IDLE_SECONDS = 300
_FIELDS_RANKED = 10
_LOOKS = 4
"""How often a request looks whether its page is full, while it waits for the count."""


class NetChange(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    scope: str
    key: dict[str, str]
    op: Op
    before: str | None
    after: str | None
    changed_fields: list[str]
    first_at: str
    last_at: str
    deltas: int
    """How many deltas it adds up."""

    @classmethod
    def of(cls, delta: DeltaRecord) -> "NetChange":
        """One delta by itself."""
        return cls(
            scope=delta.scope,
            key=delta.key,
            op=delta.op,
            before=delta.before,
            after=delta.after,
            changed_fields=delta.changed_fields,
            first_at=delta.polled_at,
            last_at=delta.polled_at,
            deltas=1,
        )

    def as_json(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        fields["before"] = self.before and msgspec.Raw(self.before)
        fields["after"] = self.after and msgspec.Raw(self.after)
        return fields

    def fields(self) -> list[FieldChange]:
        """Each changed field or, of a row that came or went, each field."""
        if self.before and self.after:
            return field_changes(self.before, self.after, self.changed_fields)
        return [
            FieldChange(name, text, None) if self.before else FieldChange(name, None, text)
            for name, text in leaves(self.before or self.after or "{}")
        ]


def net_changes(
    database: Database, epoch: Epoch, policy: CompiledPolicy, only: DeltaFilter
) -> Iterator[NetChange]:
    """Each key that the deltas in the filter's time and scope leave other than they found it.

    The rest of the filter applies to the result. Memory grows with the keys that had a delta.
    """
    spans = key_spans(database, epoch, only)
    return filter(None, net_of(database, epoch, spans, policy, only))


def key_spans(database: Database, epoch: Epoch, only: DeltaFilter) -> list[KeySpan]:
    """Find each key's first and last delta, in the order of the first."""
    only = DeltaFilter(since=only.since, until=only.until, scope=only.scope, key=only.key)
    firsts: list[int] = []
    lasts: dict[str, int] = {}
    for index, partition in enumerate(_partitions(database, epoch)):
        head, offset = entries.head(database, partition).seq, index * _SEQS
        for page in blocks.keys_in_time(database, partition, head, epoch.key_fields, only):
            for seq, key in page:
                at = offset + seq
                if key not in lasts:
                    firsts.append(at)
                lasts[key] = at
    return list(zip(firsts, lasts.values(), strict=True))


def net_of(
    database: Database,
    epoch: Epoch,
    spans: Iterable[KeySpan],
    policy: CompiledPolicy,
    only: DeltaFilter,
) -> Iterator[NetChange | None]:
    """Give one answer for each span: None if it adds up to nothing that passes the filter."""
    rest, partitions = iter(spans), _partitions(database, epoch)
    is_all = not replace(only, since=None, until=None).is_set
    while some := list(islice(rest, _KEYS_AT_ONCE)):
        deltas = _deltas_of(database, partitions, some)
        for first, last in some:
            delta = next(deltas)
            if first == last and not delta.content_erased:
                change: NetChange | None = NetChange.of(delta)
            else:
                change = _net(delta, delta if first == last else next(deltas), policy)
            yield change if change and (is_all or only.matches(change)) else None


def _partitions(database: Database, epoch: Epoch) -> list[PartitionId]:
    return [partition for one in lineage.of(database, epoch) for partition in one.partition_ids]


def _deltas_of(
    database: Database, partitions: list[PartitionId], spans: list[KeySpan]
) -> Iterator[DeltaRecord]:
    """Give each span's first delta, and its last if that is another. Long rows come in steps."""
    wanted = [at for first, last in spans for at in ((first,) if first == last else (first, last))]
    paged = {
        index: list(pages.holding(database, partitions[index], [at % _SEQS for at in ats]))
        for index, ats in groupby(sorted(wanted), lambda at: at // _SEQS)
    }
    if len(spans) > 1 and any(len(conditions) > 1 for conditions in paged.values()):
        halves = spans[: len(spans) // 2], spans[len(spans) // 2 :]
        return chain.from_iterable(_deltas_of(database, partitions, half) for half in halves)
    stored = {
        index * _SEQS + delta.seq: delta
        for index, conditions in paged.items()
        for page in conditions
        for delta in pages.deltas_in(database, partitions[index], page)
    }
    return gates.outward_each(database, [stored[at] for at in wanted])


def table(epoch: Epoch, changes: Iterator[NetChange], *, scoped: bool) -> Iterator[list[str]]:
    """A header, then a line for each field of each change."""
    scope = ["scope"] if scoped else []
    yield ["op", *scope, *map(text_cell, epoch.key_fields), "field", "before", "after", "at"]
    for change in changes:
        names = [text_cell(text) for text in ([change.scope] * scoped + [*change.key.values()])]
        for path, before, after in change.fields() or [FieldChange("", None, None)]:
            yield [change.op, *names, text_cell(path), cell(before), cell(after), change.last_at]


def _net(first: DeltaRecord, last: DeltaRecord, policy: CompiledPolicy) -> NetChange | None:
    before, after = first.before, last.after
    op: Op = "new" if before is None else "deleted" if after is None else "changed"
    fields = []
    if before and after:
        fields = changed_fields(policy.view_of(before.encode()), policy.view_of(after.encode()))
    if not (before or after) or (op == "changed" and not fields):
        return None
    return NetChange(
        scope=last.scope,
        key=last.key,
        op=op,
        before=before,
        after=after,
        changed_fields=fields,
        first_at=first.polled_at,
        last_at=last.polled_at,
        deltas=last.version - first.version + 1,
    )


class NetPage(msgspec.Struct, frozen=True, kw_only=True):
    since: str
    until: str
    """Ask with these two to get the same answer later."""
    history_begins: str | None
    """The time of the first rows, if the span begins before it: every row then counts as new."""
    progress: float
    """From 0 to 1. Below 1 the counts are still growing: ask again."""
    new: int
    changed: int
    deleted: int
    fields: list[FieldCount]
    """The fields that differ in the most rows."""
    items: list[NetChange]
    first: int
    """How many rows come before this page."""
    next: str | None


class _Count:
    """One pass over the keys of a span. It keeps where their entries are, and no row."""

    def __init__(self) -> None:
        self.spans: list[KeySpan] = []
        self.ops: Counter[str] = Counter()
        self.fields: Counter[str] = Counter()
        self.progress = 0.0
        self.error: Exception | None = None
        self.asked_at = time.monotonic()
        self.lock = threading.Lock()
        self.ended = threading.Event()

    def run(
        self,
        open_database: Callable[[], Database],
        epoch: Epoch,
        policy: CompiledPolicy,
        only: DeltaFilter,
    ) -> None:
        try:
            with open_database() as database:
                spans = key_spans(database, epoch, only)
                for index, change in enumerate(net_of(database, epoch, spans, policy, only)):
                    if self.ended.is_set():
                        return
                    with self.lock:
                        self.progress = index / len(spans)
                        if change:
                            self.spans.append(spans[index])
                            self.ops[change.op] += 1
                            self.fields.update(change.changed_fields)
            self.progress = 1.0
        except Exception as error:  # the next request raises it
            self.error = error
        finally:
            self.ended.set()


class NetViews:
    """The counts that were asked for lately. One more ends that which has waited longest."""

    def __init__(self, open_database: Callable[[], Database]) -> None:
        self._open_database = open_database
        self._counts: dict[bytes, _Count] = {}
        self._lock = threading.Lock()

    def page(
        self,
        database: Database,
        epoch: Epoch,
        policy: CompiledPolicy,
        only: DeltaFilter,
        *,
        cursor: str | None = None,
        limit: int = 50,
        wait: float,
    ) -> NetPage:
        """Give what is known after `wait` seconds at most. The filter must have both its times."""
        check_limit(limit)
        since, until, first, stamp = only.since or "", only.until or "", 0, None
        if cursor is not None:
            since, until, first, stamp = read_cursor("net", cursor, tuple[str, str, int, int])
            since, until = typed_time(since), typed_time(until)
        only, first = msgspec.structs.replace(only, since=since, until=until), max(first, 0)
        runs = timeline.runs_between(database, epoch, since, until)
        if stamp not in (None, runs):
            raise StreamsError("more of these polls has reached the ledger: ask for the first page")
        name = msgspec.json.encode([epoch.feed, epoch.number, policy.text, repr(only), runs])
        count = self._count(name, epoch, policy, only)
        for _ in range(_LOOKS):
            if count.ended.wait(wait / _LOOKS) or len(count.spans) >= first + limit:
                break
        if count.error:
            with self._lock:
                self._counts.pop(name, None)
            raise count.error
        with count.lock:
            progress, spans = count.progress, count.spans[first : first + limit]
            ops, fields, end = count.ops.copy(), count.fields.copy(), first + len(spans)
        more = progress < 1 or end < ops.total()
        oldest = lineage.of(database, epoch)[0]
        has_past = timeline.has_entry_by(database, oldest, since)
        return NetPage(
            since=since,
            until=until,
            history_begins=None if has_past else timeline.first_entry_at(database, oldest),
            progress=progress,
            new=ops["new"],
            changed=ops["changed"],
            deleted=ops["deleted"],
            fields=ranked(fields, _FIELDS_RANKED),
            items=list(filter(None, net_of(database, epoch, spans, policy, only))),
            first=first,
            next=write_cursor("net", (since, until, end, runs)) if more else None,
        )

    def close(self) -> None:
        with self._lock:
            for count in self._counts.values():
                count.ended.set()

    def _count(
        self, name: bytes, epoch: Epoch, policy: CompiledPolicy, only: DeltaFilter
    ) -> _Count:
        with self._lock:
            if (count := self._counts.pop(name, None)) is None:
                count = _Count()
                given = self._open_database, epoch, policy, only
                threading.Thread(target=count.run, args=given, daemon=True).start()
            count.asked_at = now = time.monotonic()
            for other, old in list(self._counts.items()):
                if len(self._counts) >= VIEWS_MAX or now - old.asked_at > _IDLE_SECONDS:
                    self._counts.pop(other).ended.set()
            self._counts[name] = count
        return count
