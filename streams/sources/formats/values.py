"""Rows of Python values, from a query or a function, as exact JSON."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import msgspec

from streams.core.errors import BadRow
from streams.sources.formats.blocks import BLOCK_BYTES, RowBlock, Unreadable, in_blocks, row_maker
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
    if type(value).__module__.partition(".")[0] in ("numpy", "pandas"):
        return _of_frame(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form: turn it into text at the source")


def _of_frame(value: Any) -> Any:
    """Give one of pandas' or NumPy's values as its frame would."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    if type(value).__name__ == "NAType" or value != value:  # NaN and NaT differ from themselves
        return None
    if hasattr(value, "to_numpy"):  # a Timestamp, which it gives in UTC, or a Timedelta
        zone = "Z" if getattr(value, "tzinfo", None) else ""
        return _of_frame(value.to_numpy()) + zone
    kind = value.dtype.kind if hasattr(value, "dtype") else None
    if kind == "f" and math.isinf(value):
        raise ValueError(f"it holds {value}, which is not a JSON number")
    if kind == "f":
        return Decimal(str(value))  # 0.1, rather than 0.10000000149011612
    if kind == "M":
        text = str(value)
        return text.rstrip("0").rstrip(".") if "." in text else text
    if kind == "m":
        seconds = Decimal(int(value.astype("m8[ns]").astype(int))).scaleb(-9).normalize()
        return f"{'-' if seconds < 0 else ''}PT{abs(seconds):f}S"
    return value.item() if kind else str(value)


_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=_convert, order="deterministic")


def _is_finite(value: float | Decimal) -> bool:
    return value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)


def _is_missing(value: float | Decimal) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _first_nan(values: Iterable[Any], *, but_missing: bool = False) -> float | Decimal | None:
    """Find a NaN or an infinity, which the encoder would write as null.

    With `but_missing`, a float's NaN is let pass: it is how pandas says that a value is missing.
    """
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, float | Decimal):
            if not _is_finite(value) and not (but_missing and _is_missing(value)):
                return value
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            items = value.values() if isinstance(value, Mapping) else value
            inner = _first_nan(items, but_missing=but_missing)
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


def to_json(row: Any, *, spell_nan: bool = False, null_nan: bool = True) -> bytes:
    """Write a mapping as exact JSON, or raise `BadRow`.

    With `spell_nan`, NaN and the infinities become text, as in PostgreSQL's own JSON. Else
    they are refused, except that `null_nan` makes a float's NaN null.
    """
    try:
        if not isinstance(row, Mapping):
            raise TypeError(f"it is a {type(row).__name__}, not a dict")
        nan = _first_nan(row.values(), but_missing=null_nan and not spell_nan)
        if nan is not None and not spell_nan:
            raise ValueError(f"it holds {nan}, which is not a JSON number")
        return _encoder.encode(row if nan is None else _spelled(row))
    except _UNWRITABLE as error:
        raise BadRow(f"the row cannot be written as JSON: {error}") from None


def as_items(rows: Iterable[Any], allowance: Allowance, paged: bool) -> Items:
    """Turn rows into blocks. With `paged` they are in cursor order, which is stored on the way."""
    yield from in_blocks(_numbered(enumerate(rows, 1), allowance, paged, False))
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
        by_name = dict(sorted(zip(names, columns, strict=True), key=itemgetter(0)))
        try:
            rows = list(map(row_maker(tuple(by_name)), *map(_without_nan, by_name.values())))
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
