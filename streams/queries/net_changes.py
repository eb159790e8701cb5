"""The net change of each key between two times: what differs between two exports."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, Op, PartitionId
from streams.core.rows.policy import CompiledPolicy, changed_fields
from streams.queries.export import cell, text_cell
from streams.queries.field_changes import FieldChange, field_changes, leaves
from streams.store.db.database import Database
from streams.store.ledger import blocks, entries, gates, lineage, pages
from streams.store.ledger.epochs import Epoch

_KEYS_AT_ONCE = 1000
_SEQS = 1 << 48
KeySpan = tuple[int, int]
"""Where a key's first delta between two times is, and its last.

Each is a `seq`, plus `_SEQS` for each partition before its own in the feed's lineage.
"""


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
