"""What a poll would publish, counted in bounded memory, with examples for a person to judge."""

from collections import Counter
from hashlib import blake2b
from typing import Annotated

import msgspec

from streams.core.protocol.records import DeltaRecord, Quarantined
from streams.core.protocol.storm import SAMPLE_CHARS, SAMPLE_DELTAS, values_at
from streams.core.rows.canonical import parse

FIELDS_MAX = 1000
_KEYS_SHOWN = 10
_EXAMPLES = 3
_VALUE_CHARS = 300


class ChangeLimits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[changes]` table of a feed file."""

    max_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    min_count: Annotated[int, msgspec.Meta(ge=0)] = 0


class Example(msgspec.Struct, frozen=True, kw_only=True):
    """One field of one row that would change. Each value is JSON, cut short; None is absence."""

    key: dict[str, str]
    before: str | None
    after: str | None


class ChangeTally:
    """Counts the new, changed and quarantined rows of a dry run."""

    def __init__(self) -> None:
        self.new = self.changed = self.quarantined = 0
        self.fields: Counter[str] = Counter()
        """In how many rows each field changes, for the first `FIELDS_MAX` fields that do."""
        self.values: dict[str, list[Example]] = {}
        self.new_keys: list[dict[str, str]] = []
        self.changed_keys: list[dict[str, str]] = []
        self.sample: list[DeltaRecord] = []
        self._sample_chars = 0

    @property
    def published(self) -> int:
        return self.new + self.changed + self.quarantined

    def add(self, record: DeltaRecord | Quarantined) -> None:
        if isinstance(record, Quarantined):
            self.quarantined += 1
            return
        keys = self.new_keys if record.op == "new" else self.changed_keys
        if len(keys) < _KEYS_SHOWN:
            keys.append(record.key)
        if record.before is None or record.after is None:
            self.new += 1
            return
        self.changed += 1
        for name in record.changed_fields:
            if name in self.fields or len(self.fields) < FIELDS_MAX:
                self.fields[name] += 1
        self._sample_chars += len(record.before) + len(record.after)
        if len(self.sample) < SAMPLE_DELTAS and self._sample_chars < SAMPLE_CHARS:
            self.sample.append(record)
        if wanted := [name for name in record.changed_fields if 0 < self.fields[name] <= _EXAMPLES]:
            before, after = parse(record.before.encode()), parse(record.after.encode())
            for name in wanted:
                old, new = _excerpts(values_at(before, name), values_at(after, name))
                example = Example(key=record.key, before=old, after=new)
                self.values.setdefault(name, []).append(example)


def row_mark(record: DeltaRecord | Quarantined) -> bytes:
    """Hash a row's key and content, by which an approval knows it again."""
    if isinstance(record, Quarantined):
        text = record.raw
    else:
        text = record.key_bytes + (record.fingerprint or "").encode()
    return blake2b(text, digest_size=12).hexdigest().encode()


def _excerpts(old: bytes, new: bytes) -> list[str | None]:
    """Give two JSON lists' items as text. Long ones begin shortly before they differ."""
    texts = [listed[1:-1].decode() for listed in (old, new)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
    start = same - 40 if same > _VALUE_CHARS - 40 else 0
    end = start + _VALUE_CHARS
    return ["…" * (start > 0) + text[start:end] + "…" * (len(text) > end) or None for text in texts]
