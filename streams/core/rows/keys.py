"""A row's identity: a JSON array of its scope and the text of each key part.

The same bytes are its Kafka key and its name in the state. JSON's quoting keeps composite keys
from colliding.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import msgspec

from streams.core.errors import BadRow
from streams.core.rows.canonical import block_decoder, encode, some_fields
from streams.core.rows.paths import lookup

KEY_BYTES_MAX = 8192
KEYLESS = b""
_PLAIN_INTEGERS = 10**20
"""Below this, an integer's canonical spelling has no exponent."""
_PARTS = 32
"""A block with a keyless row is read again in this many parts."""
# Not orjson: its results keep a far larger allocation than their length, and keys are kept.
_dumps = msgspec.json.Encoder().encode
key_parts = msgspec.json.Decoder(list[str]).decode
"""The scope, then each part."""


def encode_key(scope: str, parts: Iterable[str]) -> bytes:
    return _dumps([scope, *parts])


def decode_key(key: bytes) -> tuple[str, list[str]]:
    scope, *parts = key_parts(key)
    return scope, parts


def key_of(fields: dict[str, Any], scope: str, names: Sequence[str]) -> bytes:
    """The identity of a parsed row, or `BadRow` if it has none."""
    parts = [scope]
    filled = False
    for name in names:
        part = fields.get(name)
        if type(part) is not str:
            part = part_text(lookup(fields, name) if part is None else part, name)
        if part:
            filled = True
        parts.append(part)
    if not filled:
        raise BadRow(f"the key is empty: {', '.join(names)}")
    key = _dumps(parts)
    if len(key) > KEY_BYTES_MAX:
        raise BadRow(f"the key is longer than {KEY_BYTES_MAX} bytes")
    return key


def part_text(value: Any, name: str) -> str:
    """One value as text: `7`, `7.0` and `"7"` are all `7`."""
    if type(value) is str:
        return value
    if value is None:
        raise BadRow(f"the field {name!r} is absent or null")
    if type(value) in (dict, list):
        raise BadRow(f"the field {name!r} holds a list or an object, not a single value")
    return encode(value).decode()


class KeyReader:
    """Reads the keys of a block of rows, and builds nothing else of them."""

    def __init__(self, scope: str, names: Sequence[str]) -> None:
        self._scope = scope
        self._names = names
        self._empty = encode_key(scope, [""] * len(names))
        self._decode = block_decoder(some_fields(tuple(names), Any))

    def keys(self, rows: list[bytes]) -> list[bytes]:
        """Each row's key, which is `KEYLESS` if it has none, or is no JSON object in UTF-8."""
        try:
            if not (text := b"".join(rows)).isascii():
                text.decode()  # msgspec does not check the strings that it skips
            return self.of_fields(self._decode(rows))
        except (BadRow, UnicodeDecodeError):
            if len(rows) == 1:
                return [KEYLESS]
        size = max(len(rows) // _PARTS, 1)
        return [key for at in range(0, len(rows), size) for key in self.keys(rows[at : at + size])]

    def of_fields(self, rows: list[dict[str, Any]]) -> list[bytes]:
        """The keys of parsed rows, or `BadRow` if any has none."""
        finders = ((lookup if "." in name else dict.get, name) for name in self._names)
        return self.join([list(map(find, rows, repeat(name))) for find, name in finders])

    def join(self, columns: list[list[Any]]) -> list[bytes]:
        """The keys from a column for each part, or `BadRow` if any row has none."""
        parts = map(_texts, columns, self._names)
        keys = list(map(_dumps, zip(repeat(self._scope), *parts)))
        if self._empty in keys or max(map(len, keys), default=0) > KEY_BYTES_MAX:
            raise BadRow("a key is empty or too long")
        return keys


def _texts(column: list[Any], name: str) -> Iterable[str]:
    kinds = set(map(type, column))
    if kinds == {str}:
        return column
    if kinds == {int} and max(map(abs, column)) < _PLAIN_INTEGERS:
        return map(str, column)
    return [part_text(None if value is msgspec.UNSET else value, name) for value in column]


def key_label(scope: str, key: dict[str, str] | None) -> str:
    parts = [f"[{scope}]"] if scope else []
    return " ".join(parts + [f"{name}={text}" for name, text in (key or {}).items()])
