"""Which deltas a reader asks for. Sinks, subscribers, commands and the API all use this filter."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import get_args

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.condition import Change, condition
from streams.core.protocol.records import DeltaRecord, Op


class DeltaFilter(msgspec.Struct, frozen=True, kw_only=True):
    """A delta must pass every condition that is set."""

    since: str | None = None
    until: str | None = None
    """Both are `polled_at` times in our own spelling, and both are included."""
    ops: tuple[Op, ...] = ()
    fields: tuple[str, ...] = ()
    """A changed row passes only if one of these changed. New and deleted rows are not judged."""
    when: str | None = None
    """A condition in CEL. One that fails on a delta raises `ConditionFailed`."""
    scope: str | None = None
    key: dict[str, str] = {}
    """Some or all of the key's fields."""

    def __post_init__(self) -> None:
        if not set(self.ops) <= set(get_args(Op)):
            raise SettingsError('`ops` takes "new", "changed" and "deleted"')
        if self.when is not None:
            condition(self.when)  # so that a mistake shows before anything is read

    @property
    def is_set(self) -> bool:
        return self != EVERYTHING

    def passes(self, delta: DeltaRecord) -> bool:
        return self.has_time(delta.polled_at) and self.matches(delta)

    def passing(self, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        return list(filter(self.passes, deltas)) if self.is_set else deltas

    def matches(self, change: Change) -> bool:
        """Whether a change meets every condition but those on time."""
        return (
            (not self.ops or change.op in self.ops)
            and self.scope in (None, change.scope)
            and (not self.key or self.key.items() <= change.key.items())
            and (not self.fields or self.has_field(change.op, change.changed_fields))
            and (self.when is None or condition(self.when).holds(change))
        )

    def has_time(self, polled_at: str) -> bool:
        return (self.since or "") <= polled_at <= (self.until or polled_at)

    def has_field(self, op: str, changed_fields: list[str]) -> bool:
        """A field has also changed if one inside it has, or if one that holds it was replaced."""
        return op != "changed" or _overlap(self.fields, tuple(changed_fields))


EVERYTHING = DeltaFilter()


@lru_cache(maxsize=1024)
def _overlap(wanted: tuple[str, ...], changed: tuple[str, ...]) -> bool:
    is_inside = not set(wanted).isdisjoint(with_parents(changed))
    return is_inside or not set(changed).isdisjoint(with_parents(wanted))


def with_parents(paths: Iterable[str]) -> Iterator[str]:
    """Yield each dotted path, and each path that leads to it."""
    for path in paths:
        yield path
        while path := path.rpartition(".")[0]:
            yield path
