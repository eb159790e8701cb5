"""The breaker's judgement: whether a snapshot would change too many of the known rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from streams.core.protocol.records import DeltaRecord

FIELDS_MAX = 1000
_SAMPLE_DELTAS = 100
_SAMPLE_CHARS = 8 << 20


class ChangeLimits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[changes]` table of a feed file."""

    max_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    min_count: Annotated[int, msgspec.Meta(ge=0)] = 0


class ChangeTally:
    """Counts the changes that a snapshot would make, in bounded memory."""

    def __init__(self) -> None:
        self.rows = 0
        self.fields: Counter[str] = Counter()
        """In how many rows each field changes, for the first `FIELDS_MAX` fields that do."""
        self.sample: list[DeltaRecord] = []
        self._sample_chars = 0

    def add(self, deltas: Iterable[DeltaRecord]) -> None:
        fields = self.fields
        for delta in deltas:
            if delta.op != "changed":
                continue
            self.rows += 1
            for name in delta.changed_fields:
                if name in fields or len(fields) < FIELDS_MAX:
                    fields[name] += 1
            if len(self.sample) < _SAMPLE_DELTAS and self._sample_chars < _SAMPLE_CHARS:
                self.sample.append(delta)
                self._sample_chars += len(delta.before or "") + len(delta.after or "")

    def exceeds(
        self, limits: ChangeLimits, known: int, approved_rows: int, approved: Mapping[str, int]
    ) -> bool:
        """Whether what goes beyond an approval is too much, in all or in any one field."""
        beyond = [count - approved.get(name, 0) for name, count in self.fields.items()]
        most = max([self.rows - approved_rows, *beyond])
        return most > limits.min_count and most / max(known, 1) > limits.max_fraction
