"""Which records of a snapshot had no key, since any of them may be a known row that broke."""

import re
from hashlib import blake2b

import msgspec

from streams.core.errors import BadRow
from streams.core.protocol.messages import Rows
from streams.core.rows.canonical import encode, parse
from streams.core.rows.keys import KEYLESS, key_parts
from streams.core.rows.policy import CompiledPolicy

RECORDS_MAX = 4096
_FOOTER_RECORDS_MAX = 8
_NOT_LETTERS = re.compile(rb"[^A-Za-z\x80-\xff]+")
_TOTAL = re.compile(rb'(?i): ?"(?:grand |sub)?(?:totaa?l|sum|gesamt)[^"]{0,12}"(?! ?:)')
_NEW = (
    "a record that is unreadable or has no key was not in the last accepted poll, so it may be a "
    "known row ({})"
)


class Damage(msgspec.Struct):
    """The hashes of a snapshot's keyless records. Past `RECORDS_MAX`, only their sum is kept."""

    hashes: set[int] = msgspec.field(default_factory=set)
    total: int = 0

    def add(self, value: int) -> None:
        self.total = (self.total + value) % (1 << 63)
        if len(self.hashes) < RECORDS_MAX:
            self.hashes.add(value)


class DamageWatch:
    """Holds one snapshot's keyless records against those of the last accepted poll.

    A record that parses is known by what the policy compares. If it is below the last row and
    unlike it, it is a footer, and is known by its words alone, since its totals change.
    """

    def __init__(self, before: Damage | None, policy: CompiledPolicy) -> None:
        self.damage = Damage()
        self._before = before
        self._policy = policy
        self._first_new: str | None = None
        self._maybe_footer: list[tuple[bytes, bytes, str]] = []
        self._last_row: tuple[bytes, bytes] | None = None

    def watch(self, rows: Rows) -> None:
        start = 0
        for index, stamp in sorted(rows.stamps.items()):
            if rows.keys[index] != KEYLESS:
                continue
            if index > start:
                self._pass_row(rows, index - 1)
            start = index + 1
            where = f"line {stamp.line}: " if stamp.line else ""
            record, reason = rows.contents[index], _NEW.format(f"{where}{stamp.reason}")
            try:
                view = encode(self._policy.view_of(record))
            except BadRow:
                self.note(record, reason)
                continue
            if self._policy.policy.only:  # which may leave nothing to tell two records apart
                view += _NOT_LETTERS.sub(b"", record)
            self._maybe_footer.append((record, view, reason))
            if len(self._maybe_footer) > _FOOTER_RECORDS_MAX:
                self.note(*self._maybe_footer.pop(0)[1:])
        if len(rows.keys) > start:
            self._pass_row(rows, len(rows.keys) - 1)

    def finish(self) -> str | None:
        """Say why deletes must be withheld, if they must."""
        for record, view, reason in self._maybe_footer:
            self.note(view if self._is_like_row(record) else _NOT_LETTERS.sub(b"", view), reason)
        self._maybe_footer.clear()
        is_same = self._before is None or self._before.total == self.damage.total
        return None if is_same else self._first_new

    def _pass_row(self, rows: Rows, index: int) -> None:
        """Take a row that has a key. No record above it is a footer."""
        self._last_row = rows.keys[index], rows.contents[index]
        for _, view, reason in self._maybe_footer:
            self.note(view, reason)
        self._maybe_footer.clear()

    def _is_like_row(self, record: bytes) -> bool:
        """Whether a record is no total, and fills the last row's fields but for those of a key."""
        if self._last_row is None or _TOTAL.search(record):
            return False
        key, row = self._last_row
        try:
            own, usual = _filled(record), _filled(row)
        except BadRow:
            return True
        return bool(own & usual) and len(usual - own) < len(key_parts(key))

    def note(self, text: bytes, reason: str) -> None:
        """Take a fault that is known by `text`, and that matters only if it is new."""
        value = int.from_bytes(blake2b(text, digest_size=7).digest())
        self.damage.add(value)
        if self._before and value not in self._before.hashes:
            self._first_new = self._first_new or reason


def is_start_of(row: str | None, whole: str | None) -> bool:
    """Say whether a table's row is what is left of `whole` when its line is cut short."""
    if row is None or whole is None:
        return False
    cells, had = list(parse(row.encode()).items()), parse(whole.encode())
    while cells and cells[-1][1] in (None, ""):
        cells.pop()
    if not cells:
        return False
    *earlier, (name, last) = cells
    was = had.get(name)
    is_start = type(last) is str and type(was) is str and was.startswith(last)
    return is_start and all(had.get(other) == value for other, value in earlier)


def _filled(record: bytes) -> set[str]:
    return {name for name, value in parse(record).items() if value not in (None, "")}
