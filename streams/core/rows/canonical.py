"""Canonical JSON: one spelling for each value, with every digit kept.

A parsed number is an `int`, or a `msgspec.Raw` that holds its canonical spelling.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from io import BytesIO
from itertools import repeat
from typing import Any, TypedDict

import msgspec
from msgspec import Raw

from streams.core.errors import BadRow

NESTING_MAX = 100
EXPONENT_DIGITS_MAX = 9
_FIELD_BYTES_MAX = 1 << 20
# Past this many zeros beside its digits, a number is written with an exponent. So the canonical
# form of a row is never much longer than the row.
_ZEROS_MAX = 20
LONG_ZEROS = b"0" * (_ZEROS_MAX + 1)
_NUMBER = re.compile(r"([+-]?)(\d*)\.?(\d*)(?:[eE]([+-]?)0*(\d+))?", re.ASCII)
_OPEN_BRACKET = ord("[")
_STRING = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"')
_AS_BRACES = bytes.maketrans(b"[]", b"{}")
_NO_OPENERS = bytes(set(range(1, 256)) - set(b"[{"))
_NO_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_TOO_DEEP = f"the row is nested more than {NESTING_MAX} levels deep"
SCOPE_FIELD = "_scope"
fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""A row's fields, each spelled as the source spelled it."""
items_of = msgspec.json.Decoder(list[msgspec.Raw]).decode
NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError, ArithmeticError)
"""What a decoder raises for text that is malformed, not UTF-8, too deep, or has a vast exponent."""


def lines_of(text: bytes) -> list[bytes]:
    """Do what `splitlines` does. A file object finds line feeds twice as fast."""
    if b"\r" in text:
        return text.splitlines()
    return list(map(bytes.removesuffix, BytesIO(text), repeat(b"\n")))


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
    if len(text) > _ZEROS_MAX or "e" in text or "E" in text:
        text = number_text(text)
    elif text[-1] == "0" and "." in text:
        text = text.rstrip("0").rstrip(".")
        text = "0" if text == "-0" else text
    return Raw(text)


@lru_cache(maxsize=256)
def block_decoder(kind: Any) -> Callable[[list[bytes]], list[Any]]:
    """Decodes each row of a block as `kind`, or raises `BadRow` if any one may not be a sound row.

    Rows are decoded apart: joined, the halves of two broken ones could pass for a whole.
    """
    decode_one = msgspec.json.Decoder(kind, float_hook=number).decode

    def decode(rows: list[bytes]) -> list[Any]:
        try:
            values = list(map(decode_one, rows))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadRow(str(error)) from None
        if any(map(_nests_too_deep, _maybe_too_deep(rows))):
            raise BadRow(_TOO_DEEP)
        return values

    return decode


decode_value = msgspec.json.Decoder(float_hook=number).decode
"""Any JSON value as `parse` reads it, unchecked."""
_encode = msgspec.json.Encoder(order="sorted").encode

decode_exact = msgspec.json.Decoder(float_hook=Decimal).decode
"""JSON as callers expect it: numbers are `int` and `Decimal`."""
encode_exact = msgspec.json.Encoder(decimal_format="number").encode


def parse(row: bytes) -> dict[str, Any]:
    """A row's fields, or `BadRow`."""
    try:
        value = decode_value(row)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except msgspec.ValidationError:
        raise BadRow("the row holds an integer of more than 4,300 digits") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRow(f"the row is not valid JSON: {error}") from None
    if type(value) is not dict:
        raise BadRow("the row is not a JSON object")
    if (_OPEN_BRACKET in row or row.rfind(b"{") > 0) and _nests_too_deep(row):
        raise BadRow(_TOO_DEEP)
    return value


def parse_only(row: bytes, paths: Sequence[str]) -> dict[str, Any]:
    """Parse only the short fields that `paths` start in, of a row that is too large to parse."""
    try:
        raws = msgspec.json.decode(row, type=some_fields(tuple(paths), msgspec.Raw))
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRow(f"the row is no valid JSON object: {error}") from None
    return parse(_encode({name: raw for name, raw in raws.items() if len(raw) <= _FIELD_BYTES_MAX}))


@lru_cache(maxsize=64)
def some_fields(paths: tuple[str, ...], kind: Any) -> Any:
    """The type of a dict with only the fields that `paths` may start in. Others are skipped."""
    steps = [path.split(".") for path in paths]
    names = {".".join(path[:end]) for path in steps for end in range(1, len(path) + 1)}
    return TypedDict("SomeFields", dict.fromkeys(sorted(names), kind), total=False)  # type: ignore[operator]


def _maybe_too_deep(rows: list[bytes]) -> list[bytes]:
    """The rows, if any of them opens more objects and lists than may be nested."""
    text = b"\0".join(rows)
    braces = len(text) - len(text.replace(b"{", b""))  # `count` is five times as slow
    if _OPEN_BRACKET not in text and braces < len(rows) + NESTING_MAX:
        return []
    return rows if b"{" * (NESTING_MAX + 1) in text.translate(_AS_BRACES, _NO_OPENERS) else []


def _nests_too_deep(row: bytes) -> bool:
    """Say whether a row that is valid JSON is nested too deep."""
    if len(row) <= 2 * NESTING_MAX or row.count(b"{") + row.count(b"[") <= NESTING_MAX:
        return False
    # Without its strings and all else but its brackets, each pass takes the innermost level off.
    brackets = _STRING.sub(b"", row).translate(_AS_BRACES, _NO_BRACKETS)
    for _ in range(NESTING_MAX):
        brackets = brackets.replace(b"{}", b"")
    return bool(brackets)


def encode(value: Any) -> bytes:
    """Compact UTF-8 JSON, with names in code point order."""
    text = _encode(value)
    if text.find(LONG_ZEROS) >= 0:
        return _encode(_respell_integers(value))
    return text


def encode_all(
    values: list[Any],
    quickly: Callable[[Any], bytes] = _encode,
    as_plain: Callable[[Any], Any] = lambda value: value,
) -> list[bytes]:
    """`encode` for each value. For structs, give their encoder and the way to make one a dict."""
    texts = list(map(quickly, values))
    if LONG_ZEROS in b"".join(texts):
        pairs = zip(values, texts, strict=True)
        return [encode(as_plain(value)) if LONG_ZEROS in text else text for value, text in pairs]
    return texts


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
