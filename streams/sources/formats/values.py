"""Rows of Python values, from a query or a function, as exact JSON."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import repeat
from pathlib import PurePath
from typing import Any

import msgspec

from streams.core.errors import BadRow
from streams.sources.formats.blocks import BLOCK_BYTES, RowBlock, Unreadable, in_blocks
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Item, Items, PageEnd

PAGE_ROWS = 1000
_SHOWN_CHARS_MAX = 1 << 16
_PLAIN = {str, int, bool, type(None), bytes, date, datetime, time, timedelta}
_UNWRITABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, IPv4Address | IPv6Address | IPv4Network | IPv6Network | PurePath):
        return str(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form: turn it into text at the source")


_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=_convert, order="deterministic")


def _is_finite(value: float | Decimal) -> bool:
    return value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)


def _first_nan(values: Iterable[Any]) -> float | Decimal | None:
    """Find a NaN or an infinity, which the encoder would write as null."""
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, float | Decimal):
            if not _is_finite(value):
                return value
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            inner = _first_nan(value.values() if isinstance(value, Mapping) else value)
            if inner is not None:
                return inner
    return None


def _spelled(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _spelled(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    is_nan = isinstance(value, float | Decimal) and not _is_finite(value)
    return str(Decimal(value)).replace("-NaN", "NaN") if is_nan else value


def to_json(row: Any, *, spell_nan: bool = False) -> bytes:
    """Write a mapping as exact JSON, or raise `BadRow`.

    With `spell_nan`, NaN and the infinities become text, as in PostgreSQL's own JSON.
    """
    try:
        if not isinstance(row, Mapping):
            raise TypeError(f"it is a {type(row).__name__}, not a dict")
        if (nan := _first_nan(row.values())) is not None and not spell_nan:
            raise ValueError(f"it holds {nan}, which is not a JSON number")
        return _encoder.encode(row if nan is None else _spelled(row))
    except _UNWRITABLE as error:
        raise BadRow(f"the row cannot be written as JSON: {error}") from None


def as_items(
    rows: Iterable[Any], allowance: Allowance, paged: bool, *, spell_nan: bool = False
) -> Items:
    """With `paged`, the rows are in cursor order, so the cursor may be stored along the way."""
    yield from in_blocks(_numbered(enumerate(rows, 1), allowance, paged, spell_nan))
    yield PageEnd()


def _numbered(
    rows: Iterable[tuple[int, Any]], allowance: Allowance, paged: bool, spell_nan: bool
) -> Iterator[tuple[int, bytes] | Item]:
    for number, row in rows:
        try:
            text = to_json(row, spell_nan=spell_nan)
        except BadRow as error:
            raw = ascii(row)[:_SHOWN_CHARS_MAX].encode()
            allowance.spend(len(raw))
            yield Unreadable(raw, str(error), number)
            continue
        allowance.spend(len(text))
        yield number, text
        if paged and number % PAGE_ROWS == 0:
            yield PageEnd()


def table_items(
    tables: Iterable[tuple[Sequence[str], Sequence[Sequence[Any]]]],
    allowance: Allowance,
    *,
    paged: bool,
) -> Items:
    """Give the rows of some small tables, each as its names and its columns. NaN becomes text.

    With `paged`, the rows are in cursor order, and each table is a page.
    """
    first = 1
    for names, columns in tables:
        rows: list[dict[str, Any]] = []
        try:
            values = zip(*map(_without_nan, columns), strict=True)
            rows += map(dict, map(zip, repeat(names), values))
            text = _encoder.encode_lines(rows)
        except _UNWRITABLE:  # each row that is at fault gets its own reason
            rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
            yield from in_blocks(_numbered(enumerate(rows, first), allowance, False, True))
        else:
            allowance.spend(len(text) - len(rows))
            block = RowBlock(text.split(b"\n")[:-1], range(first, first + len(rows)))
            yield from block.split(max(len(rows) * BLOCK_BYTES // max(len(text), 1), 1))
        first += len(rows)
        if paged and len(rows) >= PAGE_ROWS:
            yield PageEnd()
    yield PageEnd()


def _without_nan(column: Sequence[Any]) -> Sequence[Any]:
    kinds = set(map(type, column)) - _PLAIN
    if not kinds or (kinds == {float} and _sums_up(column)) or _first_nan(column) is None:
        return column
    return list(map(_spelled, column))


def _sums_up(column: Sequence[Any]) -> bool:
    """Say whether a column is all finite numbers and nulls, without a step for each value."""
    try:
        return math.isfinite(sum(filter(None, column)))
    except (TypeError, OverflowError):
        return False
