"""PostgreSQL's values that Python's own types would change or refuse. They come as text."""

import re
from datetime import timedelta
from typing import Any

import msgspec
import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format
from psycopg.types.string import TextLoader

from streams.core.rows.canonical import NOT_JSON, decode_exact

_TIMES = ("date", "time", "timetz", "timestamp", "timestamptz")
_RANGES = ("int4", "int8", "num", "date", "ts", "tstz")
_DAYS_AND_TIME = re.compile(r"(?:(-?\d{1,8}) days? ?)?(?:([+-]?)([01]\d|2[0-3]):(\d\d):([\d.]+))?")


class _TimeLoader(Loader):
    """Gives `infinity`, `24:00:00` or a year past 9999 as PostgreSQL writes it."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        usual: Any = psycopg.adapters.get_loader(oid, Format.TEXT)
        self._load = usual(oid, context).load

    def load(self, data: Buffer) -> Any:
        try:
            return self._load(data)
        except psycopg.DataError:
            return bytes(data).decode()


class _IntervalLoader(Loader):
    """Gives PostgreSQL's text where a `timedelta` would make a year 365 days, or 24 hours a day."""

    def load(self, data: Buffer) -> timedelta | str:
        text = bytes(data).decode()
        if match := _DAYS_AND_TIME.fullmatch(text):
            days, sign, hours, minutes, seconds = match.groups("0")
            clock = timedelta(hours=int(hours), minutes=int(minutes), seconds=float(seconds))
            if not (int(days) and clock) or (int(days) < 0) == (sign == "-"):
                return timedelta(int(days)) + (-clock if sign == "-" else clock)
        return text


def register_loaders(connection: Any) -> None:
    adapters = connection.adapters
    adapters.register_loader("interval", _IntervalLoader)
    for name in _TIMES:
        adapters.register_loader(name, _TimeLoader)
    for name in _RANGES:
        adapters.register_loader(f"{name}range", TextLoader)
        adapters.register_loader(f"{name}multirange", TextLoader)


def load_json(text: str | bytes) -> Any:
    """Parse a JSON column. What cannot be parsed is passed on, to fail in its own row."""
    try:
        return decode_exact(text)
    except NOT_JSON:
        raw = text.encode() if isinstance(text, str) else text
        return msgspec.Raw(b" ".join(raw.splitlines()))
