"""`streams.compare`, and the `Changes` that it and `streams.changes` return."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any, Literal

from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import SCOPE_FIELD, decode_exact
from streams.core.rows.keys import key_label
from streams.core.source_memory import SourceMemory
from streams.queries.field_changes import field_changes, shortened
from streams.queries.net_changes import NetChange
from streams.service.log import log, printable
from streams.sources.given_rows import Rows

SHOWN = 10


def field_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read an argument that names one field, or several."""
    return (given,) if isinstance(given, str) else tuple(given or ())


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """One row that is new, changed or deleted. Its fields are those of a `Delta`."""

    op: Literal["new", "changed", "deleted"]
    scope: str
    key: dict[str, str]
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    changed_fields: list[str]


class Changes:
    """The rows that differ. Iterate for each `Change`, or pass this to a frame's constructor.

    As a frame, a change is its row (`after`, or `before` for a delete), with `_op`,
    `_changed_fields` and `_before`.
    """

    def __init__(
        self,
        changes: Iterable[NetChange | DeltaRecord],
        count_unchanged: Callable[[], int],
        sources: Sequence[SourceMemory],
        reasons: Sequence[str] = (),
    ) -> None:
        self._changes = list(changes)
        self._count_unchanged = count_unchanged
        self._sources = sources
        counts = Counter(change.op for change in self._changes)
        self.new: int = counts["new"]
        self.changed: int = counts["changed"]
        self.deleted: int = counts["deleted"]
        self.reasons = list(reasons)
        """Why `compare` left rows out, or withheld deletes. Empty if all was in order."""

    @cached_property
    def unchanged(self) -> int:
        return self._count_unchanged()

    def __len__(self) -> int:
        return len(self._changes)

    def __iter__(self) -> Iterator[Change]:
        for change in self._changes:
            yield Change(
                op=change.op,
                scope=change.scope,
                key=change.key,
                before=decode_exact(change.before) if change.before else None,
                after=decode_exact(change.after) if change.after else None,
                changed_fields=change.changed_fields,
            )

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        from streams.api import frames

        rows, befores = [], []
        for change in self:
            row = change.after or change.before or {}
            rows.append(row | {SCOPE_FIELD: change.scope} if change.scope else row)
            befores.append(change.before)
        ops = [change.op for change in self._changes]
        fields = [change.changed_fields for change in self._changes]
        table = frames.change_table(rows, befores, ops, fields, self._sources)
        return table.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        lines = (f"{op:8}{key}  {what}" for op, key, what in self._first())
        return "\n".join(map(printable, [self._counts(), *lines, *self._notes()]))

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return html_table(self._counts(), [("op", "key", "change"), *self._first()]) + notes

    def _counts(self) -> str:
        names = ("new", "changed", "unchanged", "deleted")
        return ", ".join(f"{getattr(self, name):,} {name}" for name in names)

    def _notes(self) -> list[str]:
        return [f"and {len(self) - SHOWN:,} more"] * (len(self) > SHOWN) + self.reasons

    def _first(self) -> Iterator[tuple[str, str, str]]:
        for change in self._changes[:SHOWN]:
            yield change.op, key_label(change.scope, change.key), _described(change)


def compare(
    old: Rows,
    new: Rows,
    *,
    key: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    numbers: str | Iterable[str] = (),
    timestamps: str | Iterable[str] = (),
    allow_deletes: bool = False,
) -> Changes:
    """Return what differs between two frames, files, or iterables of dicts. Nothing is stored.

    key: the field or fields that name a row. Without it, the likeliest are taken.
    ignore, only, numbers, timestamps: as under [policy] in a feed file.
    allow_deletes: give the deleted rows although `new` looks damaged.
    """
    from streams.admin.compare import Comparison, named_policy

    policy = named_policy(*map(field_names, (ignore, only, numbers, timestamps)))
    comparison = Comparison([old, new], field_names(key), policy, {}, allow_deletes=allow_deletes)
    reasons = comparison.summary.reasons + comparison.notes
    unchanged = comparison.summary.counts.unchanged
    for reason in reasons:
        log.warning("compare.incomplete", reason=reason)
    return Changes(comparison.differences(), lambda: unchanged, comparison.sources, reasons)


def _described(change: NetChange | DeltaRecord) -> str:
    if not (change.before and change.after):
        return shortened(change.after or change.before or "")
    return "; ".join(
        f"{field.path}: " + " → ".join("".join(side) or "(absent)" for side in field.excerpts())
        for field in field_changes(change.before, change.after, change.changed_fields)
    )


def html_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """Make a table for a notebook. Its first row is the header."""
    body = "".join(
        "<tr>{}</tr>".format(
            "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
        )
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    )
    return f"<p>{escape(caption)}</p><table>{body}</table>"
