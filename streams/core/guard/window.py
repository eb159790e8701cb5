"""Which keys lie within a snapshot's window of dates."""

import re
from datetime import datetime
from functools import lru_cache

import msgspec

from streams.core.errors import BadRow
from streams.core.protocol.messages import Begin, Window
from streams.core.rows.instants import has_zone, read_instant
from streams.core.rows.keys import key_parts
from streams.core.rows.policy import compiled_policy

_COMPACT_DAY = re.compile(r"^([12]\d{3})(\d\d)(\d\d)$", re.ASCII)


class KeyWindow:
    """A window, made ready to apply to keys. A `ValueError` means that no poller wrote it.

    A time with a zone is compared as an instant. Any other is a local date or time, as written.
    """

    def __init__(self, window: Window, key_fields: list[str], date_order: str | None) -> None:
        self._field = window.field
        self._at = key_fields.index(window.field) + 1
        self._date_order = date_order
        self._start = datetime.fromisoformat(window.start or "0001-01-02T00:00Z")
        self._end = datetime.fromisoformat(window.end or "9999-12-31T00:00Z")
        if not (self._start.tzinfo and self._end.tzinfo):
            raise ValueError("a window's times have an offset")
        self._holds_text = lru_cache(maxsize=8192)(self._judge)

    def holds(self, key: bytes) -> bool:
        """Whether the key is inside. Raises `BadRow` if its field holds no date."""
        return self._holds_text(key_parts(key)[self._at])

    def covers(self, key: bytes) -> bool:
        """Whether a snapshot that lacks this key is evidence of a delete."""
        try:
            return self.holds(key)
        except (BadRow, IndexError, msgspec.DecodeError):
            return False

    def _judge(self, text: str) -> bool:
        instant = read_instant(_COMPACT_DAY.sub(r"\1-\2-\3", text.strip()), self._date_order)
        if instant is None:
            raise BadRow(
                f"{self._field!r} holds {text[:40]!r}: `field` under [window] needs a date"
            )
        moment, start, end = datetime.fromisoformat(instant), self._start, self._end
        if not has_zone(text):
            moment, start, end = (one.replace(tzinfo=None) for one in (moment, start, end))
        return start <= moment < end


def window_of(begin: Begin) -> KeyWindow | None:
    if begin.window is None:
        return None
    return KeyWindow(
        begin.window, begin.key_fields, compiled_policy(begin.policy).policy.date_order
    )
