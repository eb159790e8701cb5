"""The net change of each key between two times: what differs between two exports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, Op, PartitionId
from streams.core.rows.canonical import fields_of
from streams.core.rows.policy import CompiledPolicy, changed_fields
from streams.queries.export import cell, text_cell
from streams.queries.field_changes import FieldChange, field_changes
from streams.store.db.database import Database
from streams.store.ledger import blocks, entries, lineage, timeline
from streams.store.ledger.epochs import Epoch

_KEYS_AT_ONCE = 32
_At = tuple[PartitionId, int]
KeySpan = tuple[_At, _At]
"""The partition and `seq` of a key's first delta between two times, and of its last."""


class NetChange(msgspec.Struct, frozen=True, kw_only=True):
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
        rows = {name: getattr(self, name) for name in ("before", "after")}
        raw = {name: row and msgspec.Raw(row.encode()) for name, row in rows.items()}
        return msgspec.structs.asdict(self) | raw

    def fields(self) -> list[FieldChange]:
        """Each changed field or, of a row that came or went, each field."""
        if self.before and self.after:
            return field_changes(self.before, self.after, self.changed_fields)
        row = fields_of(self.before or self.after or "{}")
        texts = ((name, bytes(value).decode()) for name, value in row.items())
        return [
            FieldChange(name, text, None) if self.before else FieldChange(name, None, text)
            for name, text in texts
        ]


def net_changes(
    database: Database, epoch: Epoch, policy: CompiledPolicy, only: DeltaFilter
) -> Iterator[NetChange]:
    """Each key that the deltas in the filter's time and scope leave other than they found it.

    The rest of the filter applies to the result. Memory grows with the keys that had a delta.
    """
    spans = key_spans(database, epoch, only)
    return (change for change in net_of(database, spans, policy, only) if change)


def net_of(
    database: Database, spans: Iterable[KeySpan], policy: CompiledPolicy, only: DeltaFilter
) -> Iterator[NetChange | None]:
    """Give one answer for each span: None if it adds up to nothing that passes the filter."""
    ends = iter(spans)
    while some := list(islice(ends, _KEYS_AT_ONCE)):
        wanted = defaultdict(set)
        for place, seq in chain(*some):
            wanted[place].add(seq)
        deltas = {
            (place, entry.delta.seq): entry.delta
            for place, seqs in wanted.items()
            for entry in timeline.at_seqs(database, place, seqs)
        }
        for first, last in some:
            change = _net(deltas[first], deltas[last], policy)
            yield change if change and only.matches(change) else None


def table(epoch: Epoch, changes: Iterator[NetChange], *, scoped: bool) -> Iterator[list[str]]:
    """A header, then a line for each field of each change."""
    scope = ["scope"] if scoped else []
    yield ["op", *scope, *map(text_cell, epoch.key_fields), "field", "before", "after", "at"]
    for change in changes:
        names = [text_cell(text) for text in ([change.scope] * scoped + [*change.key.values()])]
        for path, before, after in change.fields() or [FieldChange("", None, None)]:
            yield [change.op, *names, text_cell(path), cell(before), cell(after), change.last_at]


def key_spans(database: Database, epoch: Epoch, only: DeltaFilter) -> list[KeySpan]:
    """Where each key's first and last delta are, in the order of the first."""
    only = DeltaFilter(since=only.since, until=only.until, scope=only.scope, key=only.key)
    ends: dict[tuple[str, str], KeySpan] = {}
    places = [place for one in lineage.of(database, epoch) for place in one.places]
    for place in reversed(places):
        for span in blocks.spans(database, place, entries.head(database, place).seq, only):
            for match in blocks.search(database, place, span, only, with_keys=True):
                at, later = (place, match.seq), ends.pop((match.scope, match.key), None)
                ends[match.scope, match.key] = at, later[1] if later else at
    return list(reversed(ends.values()))


def _net(first: DeltaRecord, last: DeltaRecord, policy: CompiledPolicy) -> NetChange | None:
    before, after = first.before, last.after
    op: Op = "new" if before is None else "deleted" if after is None else "changed"
    fields = last.changed_fields if op == "changed" else []
    if before and after and first is not last:
        fields = changed_fields(policy.view_of(before.encode()), policy.view_of(after.encode()))
    if not (before or after) or (op == "changed" and not fields and first is not last):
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
