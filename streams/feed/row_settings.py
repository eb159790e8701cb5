"""The tables of a feed file that reshape its rows, and that say which dates they cover."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from streams.core.protocol.messages import Window
from streams.core.rows.paths import EACH
from streams.core.rows.reshaping import folded
from streams.feed.tables import Table, Text
from streams.feed.timetable import known_zone

_RELATIVE = re.compile(r"today(?: ?([-+]) ?(\d{1,5}) ?([dw]))?", re.ASCII)


def flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each path and its value. TOML reads an unquoted `a.b = 1` as a table within a table."""
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _covers(paths: Iterable[str], name: str) -> bool:
    return any(f"{folded(name)}.".startswith(f"{folded(path)}.") for path in paths)


class TransformSettings(Table, frozen=True, kw_only=True):
    rename: dict[str, Any] = msgspec.field(default_factory=dict)
    default: dict[str, Any] = msgspec.field(default_factory=dict)
    where: dict[str, Any] = msgspec.field(default_factory=dict)
    function: str | None = None
    drop: tuple[Text, ...] = ()
    mask: tuple[Text, ...] = ()
    mask_key: Text | None = None

    def __post_init__(self) -> None:
        renames = dict(flattened(self.rename))
        for old, new in renames.items():
            if not (old and new and isinstance(new, str)):
                raise ValueError('write `rename` as { old_name = "new_name" }')
            in_list = EACH in (*old.split("."), *new.split("."))
            if in_list and (old.rpartition(".")[0] != new.rpartition(".")[0] or old[-1] == EACH):
                raise ValueError(f"`rename` cannot move {old!r} into or out of a list's items")
            later = [*self.drop, *self.mask, *dict(flattened(self.where))]
            if old in later and old not in renames.values():
                raise ValueError(f"{old!r} is renamed first, so call it {new!r} after `rename`")
        for path, wanted in flattened(self.where):
            values = wanted if isinstance(wanted, list) else [wanted]
            if not values or any(isinstance(value, list | dict) for value in values):
                raise ValueError(f'`where` needs the values that {path!r} may have, as in ["open"]')
        if self.function is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", self.function):
            raise ValueError('write `function` as "module:function", without ".py"')
        if self.mask and not self.mask_key:
            raise ValueError('`mask` needs a secret, as in mask_key = "${MASK_KEY}"')

    @property
    def hides(self) -> bool:
        """Whether some of the source's values must be stored nowhere."""
        return bool(self.drop or self.mask)

    @property
    def source_names(self) -> list[str]:
        """The fields that it names and that the source may have."""
        tables = (self.rename, self.default, self.where)
        return [*(path for table in tables for path, _ in flattened(table)), *self.drop, *self.mask]

    def origins(self, name: str) -> list[str]:
        """The source's fields that could give this one. It is empty if none is needed."""
        if self.function or name in dict(flattened(self.default)):
            return []
        return [name, *(old for old, new in flattened(self.rename) if _covers([new], name))]

    def masks(self, name: str) -> bool:
        return _covers(self.mask, name)

    def check_keeps(self, key: Iterable[str], read: Iterable[str]) -> None:
        """Refuse to drop a field that the feed needs, or to mask one whose value it reads."""
        for name in (*key, *read):
            if _covers(self.drop, name) or (self.masks(name) and name in read):
                raise ValueError(f"[transform] hides {name!r}, which the feed needs")


class WindowSettings(Table, frozen=True, kw_only=True):
    field: Text
    first: Any = msgspec.field(default=None, name="from")
    last: Any = msgspec.field(default=None, name="to")
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        today = datetime.now(known_zone(self.timezone)).date()
        first, last = _day(self.first, today), _day(self.last, today)
        if not (first or last):
            raise ValueError('set `from`, `to` or both, as in from = "today"')
        if (
            first
            and last
            and first > last
            and ("today" in str(self.first)) == ("today" in str(self.last))
        ):
            raise ValueError("`from` is later than `to`")

    def days(self, moment: datetime) -> dict[str, str]:
        """What {from} and {to} stand for at this moment. Both days are in the window."""
        today = moment.astimezone(ZoneInfo(self.timezone)).date()
        days = {"from": _day(self.first, today), "to": _day(self.last, today)}
        return {name: day.isoformat() for name, day in days.items() if day}

    def at(self, moment: datetime) -> Window:
        """The window at this moment, as it travels in a begin marker."""
        days = self.days(moment)
        return Window(
            self.field, self._midnight(days.get("from"), 0), self._midnight(days.get("to"), 1)
        )

    def _midnight(self, day: str | None, later: int) -> str | None:
        if day is None:
            return None
        midnight = date.fromisoformat(day) + timedelta(later), time(), ZoneInfo(self.timezone)
        return datetime.combine(*midnight).isoformat()


def _day(setting: object, today: date) -> date | None:
    if setting is None:
        return None
    text = str(setting).strip().lower()
    if match := _RELATIVE.fullmatch(text):
        sign, count, unit = match.groups("")
        return today + timedelta(int(sign + count or 0) * (7 if unit == "w" else 1))
    try:
        if re.fullmatch(r"[12]\d{3}-\d\d-\d\d", text):
            return date.fromisoformat(text)
    except ValueError:
        pass
    raise ValueError(f'{text!r} is no day: write "today", "today-7d", "today+52w" or "2026-03-01"')
