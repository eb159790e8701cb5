"""Avro's single-object encoding, for the schemas in schemas/."""

from collections.abc import Collection
from importlib.resources import files
from io import BytesIO
from typing import Any

import fastavro
import orjson
from fastavro.schema import fingerprint, to_parsing_canonical_form

HEADER_BYTES = 10


class NotOurs(Exception):
    """A message is not one whole record of the expected schema."""


class Schema:
    def __init__(self, name: str, only: Collection[str] = ()) -> None:
        """With `only`, it is for those fields of a message, which come without a header."""
        self.text = files("streams.schemas").joinpath(f"{name}.avsc").read_text(encoding="utf-8")
        # The canonical form has no logical types, so that times pass through as integers.
        canonical = to_parsing_canonical_form(orjson.loads(self.text))
        self.header = b"\xc3\x01" + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
        schema = orjson.loads(canonical)
        if only:
            self.header = b""
            schema["fields"] = [field for field in schema["fields"] if field["name"] in only]
        self._parsed = fastavro.parse_schema(schema)

    def encode(self, record: dict[str, Any]) -> bytes:
        buffer = BytesIO()
        buffer.write(self.header)
        fastavro.schemaless_writer(buffer, self._parsed, record)
        return buffer.getvalue()

    def decode(self, message: bytes) -> dict[str, Any]:
        buffer = BytesIO(message)
        if buffer.read(len(self.header)) != self.header:
            raise NotOurs
        try:
            record: Any = fastavro.schemaless_reader(buffer, self._parsed, None)
        except (EOFError, ValueError, IndexError, OverflowError, MemoryError):
            raise NotOurs from None
        if buffer.tell() != len(message):
            raise NotOurs
        return record  # type: ignore[no-any-return]


class Versioned:
    """A released schema, NAME.avsc, and NAME_v2.avsc, which adds symbols or optional fields.

    A record that uses none of those is written as the first version. So a feed that uses nothing
    new can still be read by an older stage, during a rolling upgrade.
    """

    def __init__(self, name: str) -> None:
        self.first, self.second = Schema(name), Schema(f"{name}_v2")
        self.headers = (self.first.header, self.second.header)
        released = {
            field["name"]: field["type"] for field in orjson.loads(self.first.text)["fields"]
        }
        self._symbols = {
            name: kind["symbols"]
            for name, kind in released.items()
            if isinstance(kind, dict) and "symbols" in kind
        }
        self._defaults = {
            field["name"]: field["default"]
            for field in orjson.loads(self.second.text)["fields"]
            if field["name"] not in released
        }

    def encode(self, record: dict[str, Any]) -> bytes:
        record = self._defaults | record
        is_old = all(record[name] == default for name, default in self._defaults.items())
        is_old &= all(record[name] in symbols for name, symbols in self._symbols.items())
        return (self.first if is_old else self.second).encode(record)

    def decode(self, message: bytes) -> dict[str, Any]:
        is_old = message.startswith(self.first.header)
        return (self.first if is_old else self.second).decode(message)


def length_prefix(length: int) -> bytes:
    """How Avro says that `length` bytes follow: a zigzag varint."""
    rest = length << 1 ^ length >> 63
    prefix = bytearray()
    while rest > 0x7F:
        prefix.append(rest & 0x7F | 0x80)
        rest >>= 7
    prefix.append(rest)
    return bytes(prefix)
