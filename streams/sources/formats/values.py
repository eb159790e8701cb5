"""Rows of Python values, from a query or a function, as exact JSON."""

import math
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any

import msgspec

from streams.core.errors import BadRow
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Item, Items, PageEnd

PAGE_ROWS = 1000
_SHOWN_CHARS_MAX = 1 << 16
_PLAIN = {str, int, bool, type(None)}


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, IPv4Address | IPv6Address | IPv4Network | IPv6Network | PurePath):
        return str(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form: turn it into text at the source")


_encode = msgspec.json.Encoder(
    decimal_format="number", enc_hook=_convert, order="deterministic"
).encode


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
        return _encode(row if nan is None else _spelled(row))
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise BadRow(f"the row cannot be written as JSON: {error}") from None


def as_items(
    rows: Iterable[Any], allowance: Allowance, paged: bool, *, spell_nan: bool = False
) -> Items:
    """With `paged`, the rows are in cursor order, so the cursor may be stored along the way."""
    return in_blocks(_numbered(rows, allowance, paged, spell_nan))


def _numbered(
    rows: Iterable[Any], allowance: Allowance, paged: bool, spell_nan: bool
) -> Iterator[tuple[int, bytes] | Item]:
    for number, row in enumerate(rows, 1):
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
    yield PageEnd()
