"""Canonical JSON: one spelling for each value, with every digit kept.

A parsed number is an `int`, or a `msgspec.Raw` that holds its canonical spelling.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from streams.core.errors import BadRow

NESTING_MAX = 100
EXPONENT_DIGITS_MAX = 9
SHORT_ROW_BYTES = 1024
_FIELD_BYTES_MAX = 1 << 20
# Past this many zeros beside its digits, a number is written with an exponent. So the canonical
# form of a row is never much longer than the row.
_ZEROS_MAX = 20
LONG_ZEROS = b"0" * (_ZEROS_MAX + 1)
_NUMBER = re.compile(r"([+-]?)(\d*)\.?(\d*)(?:[eE]([+-]?)0*(\d+))?", re.ASCII)
_OPEN_BRACKET = ord("[")
_TOO_DEEP = f"the row is nested more than {NESTING_MAX} levels deep"
SCOPE_FIELD = "_scope"
fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""A row's fields, each spelled as the source spelled it."""


def number_text(text: str) -> str:
    """The canonical spelling of a decimal number: `1.50` is `1.5`, and `1e2` is `100`."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise BadRow(f"{text[:40]!r} is not a number")
    sign, whole, fraction, exponent_sign, exponent_digits = match.groups("")
    if len(exponent_digits) > EXPONENT_DIGITS_MAX:
        raise BadRow(f"a number's exponent has more than {EXPONENT_DIGITS_MAX} digits")
    padded = (whole + fraction).lstrip("0")
    digits = padded.rstrip("0")
    if not digits:
        return "0"
    exponent = int(exponent_sign + (exponent_digits or "0"))
    exponent += len(padded) - len(digits) - len(fraction)
    point = len(digits) + exponent
    if exponent > _ZEROS_MAX or point < -_ZEROS_MAX:
        body = f"{digits}e{exponent}"
    elif exponent >= 0:
        body = digits + "0" * exponent
    elif point > 0:
        body = f"{digits[:point]}.{digits[point:]}"
    else:
        body = f"0.{'0' * -point}{digits}"
    return "-" + body if sign == "-" else body


def number(text: str) -> msgspec.Raw:
    """A number as JSON spells it, in its canonical spelling."""
    if len(text) > _ZEROS_MAX or text[-1] == "0" or "e" in text or "E" in text:
        text = number_text(text)
    return msgspec.Raw(text.encode())


_remembered_number = lru_cache(maxsize=65_536)(number)


def decoders(kind: Any) -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    """For short rows, and for long ones, whose numbers might be too long to keep in a cache."""
    hooks = (_remembered_number, number)
    short, long = (msgspec.json.Decoder(kind, float_hook=hook).decode for hook in hooks)
    return short, long


_decode_short, _decode_long = decoders(Any)
_encode = msgspec.json.Encoder(order="sorted").encode

decode_exact = msgspec.json.Decoder(float_hook=Decimal).decode
"""JSON as callers expect it: numbers are `int` and `Decimal`."""
encode_exact = msgspec.json.Encoder(decimal_format="number").encode


def parse(row: bytes) -> dict[str, Any]:
    """A row's fields, or `BadRow`."""
    try:
        value = _decode_short(row) if len(row) < SHORT_ROW_BYTES else _decode_long(row)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except msgspec.ValidationError:
        raise BadRow("the row holds an integer of more than 4,300 digits") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRow(f"the row is not valid JSON: {error}") from None
    if type(value) is not dict:
        raise BadRow("the row is not a JSON object")
    if _OPEN_BRACKET in row or row.rfind(b"{") > 0:
        _check_nesting(row, value)
    return value


def parse_only(row: bytes, paths: tuple[str, ...]) -> dict[str, Any]:
    """Parse only the short fields that `paths` start in, of a row that is too large to parse."""
    try:
        raws = msgspec.structs.asdict(_some_fields(paths).decode(row))
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRow(f"the row is no valid JSON object: {error}") from None
    named = zip(_roots(paths), raws.values(), strict=True)
    return parse(_encode({name: raw for name, raw in named if 0 < len(raw) <= _FIELD_BYTES_MAX}))


def _roots(paths: tuple[str, ...]) -> list[str]:
    steps = [path.split(".") for path in paths]
    names = {".".join(path[:end]) for path in steps for end in range(1, len(path) + 1)}
    return sorted(name for name in names if not re.search(r'["\\\0-\x1f]', name))


@lru_cache(maxsize=64)
def _some_fields(paths: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    slots = {f"field_{number}": name for number, name in enumerate(_roots(paths))}
    members = [(slot, msgspec.Raw, msgspec.Raw()) for slot in slots]
    return msgspec.json.Decoder(msgspec.defstruct("SomeFields", members, rename=slots))


def may_nest_too_deep(rows: list[bytes]) -> bool:
    """False only if `parse` would refuse none of these objects for its nesting."""
    text = b"".join(rows)
    if _OPEN_BRACKET not in text and text.count(b"{") < len(rows) + NESTING_MAX:
        return False
    return any(row.count(b"{") + row.count(b"[") > NESTING_MAX for row in rows)


def _check_nesting(row: bytes, value: Any) -> None:
    if row.count(b"{") + row.count(b"[") <= NESTING_MAX:
        return
    level = [value]
    for _ in range(NESTING_MAX):
        children = (c for node in level for c in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise BadRow(_TOO_DEEP)


def encode(value: Any) -> bytes:
    """Compact UTF-8 JSON, with names in code point order."""
    text = _encode(value)
    if text.find(LONG_ZEROS) >= 0:
        return _encode(_respell_integers(value))
    return text


def _respell_integers(value: Any) -> Any:
    if type(value) is dict:
        return {name: _respell_integers(item) for name, item in value.items()}
    if type(value) is list:
        return [_respell_integers(item) for item in value]
    return number(str(value)) if type(value) is int else value


def with_scope(scope: str, row: str) -> bytes:
    """For a reader that sees only rows, and must tell one scope's key from another's."""
    if not scope:
        return row.encode()
    fields = fields_of(row)
    fields.pop(SCOPE_FIELD, None)
    return msgspec.json.encode({SCOPE_FIELD: scope, **fields})
