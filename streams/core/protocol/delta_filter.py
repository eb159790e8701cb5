"""Which deltas a reader asks for."""

from collections.abc import Collection, Iterable, Iterator

import msgspec

from streams.core.protocol.records import DeltaRecord, Op


class DeltaFilter(msgspec.Struct, frozen=True, kw_only=True):
    """A delta must pass every condition that is set."""

    since: str | None = None
    until: str | None = None
    """Both are `polled_at` times in our own spelling, and both are included."""
    ops: tuple[Op, ...] = ()
    fields: tuple[str, ...] = ()
    """One of these changed, or a field inside it. So only a `changed` delta can pass."""
    scope: str | None = None
    key: dict[str, str] = {}
    """Some or all of the key's fields."""

    def passes(self, delta: DeltaRecord) -> bool:
        return (
            self.has_time(delta.polled_at)
            and (not self.ops or delta.op in self.ops)
            and self.scope in (None, delta.scope)
            and self.key.items() <= delta.key.items()
            and self.has_field(delta.changed_fields)
        )

    def has_time(self, polled_at: str) -> bool:
        return (self.since or "") <= polled_at <= (self.until or polled_at)

    def has_field(self, changed_fields: Iterable[str]) -> bool:
        return not self.fields or any(name in self.fields for name in with_parents(changed_fields))


def with_parents(paths: Iterable[str]) -> Iterator[str]:
    """Each dotted path, and each path that leads to it."""
    for path in paths:
        yield path
        while path := path.rpartition(".")[0]:
            yield path


class Selection:
    """`fields` judges only changed rows."""

    def __init__(self, ops: Collection[str] | None, fields: Collection[str] | None) -> None:
        self._ops = frozenset(ops or ())
        self._fields = frozenset(fields or ())
        self._around = frozenset(with_parents(self._fields))

    def passes(self, delta: DeltaRecord) -> bool:
        if self._ops and delta.op not in self._ops:
            return False
        if not self._fields or delta.op != "changed":
            return True
        inside = not self._fields.isdisjoint(with_parents(delta.changed_fields))
        return inside or not self._around.isdisjoint(delta.changed_fields)
