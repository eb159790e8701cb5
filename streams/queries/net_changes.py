"""The net change of each key between two times: what differs between two exports."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, Op, PartitionId
from streams.core.rows.canonical import fields_of
from streams.core.rows.policy import CompiledPolicy, changed_fields
from streams.queries.export import cell, text_cell
from streams.queries.field_changes import FieldChange, field_changes
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import blocks, entries, gates, lineage, pages, timeline
from streams.store.ledger.epochs import Epoch

_KEYS_AT_ONCE = 1000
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
        fields = msgspec.structs.asdict(self)
        fields["before"] = self.before and msgspec.Raw(self.before)
        fields["after"] = self.after and msgspec.Raw(self.after)
        return fields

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
    ends, is_all = iter(spans), not replace(only, since=None, until=None).is_set
    while some := list(islice(ends, _KEYS_AT_ONCE)):
        for first, last in _deltas_of(database, some):
            change = _net(first, last, policy)
            yield change if change and (is_all or only.matches(change)) else None


def _deltas_of(database: Database, spans: list[KeySpan]) -> Iterator[Sequence[DeltaRecord]]:
    """Each span's first and last delta. Spans with long rows are read a few at a time."""
    wanted = defaultdict(set)
    for partition, seq in set(chain(*spans)):
        wanted[partition].add(seq)
    paged = {at: list(pages.holding(database, at, sorted(seqs))) for at, seqs in wanted.items()}
    if len(spans) > 1 and any(len(conditions) > 1 for conditions in paged.values()):
        for half in (spans[: len(spans) // 2], spans[len(spans) // 2 :]):
            yield from _deltas_of(database, half)
        return
    stored = {
        partition: {
            d.seq: d for page in conditions for d in pages.deltas_in(database, partition, page)
        }
        for partition, conditions in paged.items()
    }
    ends = gates.outward_each(
        database, [stored[partition][seq] for partition, seq in chain(*spans)]
    )
    yield from zip(ends, ends, strict=True)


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
    newest_first = [
        (partition, *_seqs_and_crcs(database, partition, span, only))
        for one in reversed(lineage.of(database, epoch))
        for partition in reversed(one.partition_ids)
        for span in blocks.spans(database, partition, entries.head(database, partition).seq, only)
    ]
    uses = Counter(chain.from_iterable(crcs for _, _, crcs in newest_first))
    ends: dict[int, KeySpan] = {}
    for partition, seqs, crcs in newest_first:
        # A CRC that occurs once stands for its key. The other keys are looked up.
        repeated = [seq for seq, crc in zip(seqs, crcs, strict=True) if uses[crc] > 1]
        names = dict(timeline.key_names(database, partition, repeated))
        for seq, name in zip(seqs, map(names.get, seqs, crcs), strict=True):
            at, later = (partition, seq), ends.pop(name, None)
            ends[name] = at, later[1] if later else at
    return list(reversed(ends.values()))


def _seqs_and_crcs(
    database: Database, partition: PartitionId, span: blocks.Span, only: DeltaFilter
) -> tuple[Sequence[int], Sequence[int]]:
    """A span's entries in the filter's time, scope and key, newest first, with their keys' CRCs."""
    conditions = {
        "polled_at >= ?": only.since,
        "polled_at <= ?": only.until,
        "scope = ?": only.scope,
    }
    given = {sql: value for sql, value in conditions.items() if value is not None}
    sql = f"""SELECT seq, key_crc FROM entries WHERE {AT_PARTITION} AND seq > ? AND seq <= ?
        AND {" AND ".join(given) or "TRUE"} ORDER BY seq DESC"""
    rows = database.query(sql, *partition.columns, span.after, span.last, *given.values())
    if only.key:
        matching = {match.seq for match in blocks.search(database, partition, span, only)}
        rows = [row for row in rows if row[0] in matching]
    return array("q", map(itemgetter(0), rows)), array("q", map(itemgetter(1), rows))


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
