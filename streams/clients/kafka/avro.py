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
        """Load a schema or, with `only`, those of its fields, which come without a header."""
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


class Versions:
    """A record's schemas, oldest first. The last is written, and any of them is read."""

    def __init__(self, *names: str) -> None:
        self.schemas = list(map(Schema, names))
        self.headers = tuple(schema.header for schema in self.schemas)
        fields = orjson.loads(self.schemas[-1].text)["fields"]
        self._defaults = {field["name"]: field["default"] for field in fields if "default" in field}

    def encode(self, record: dict[str, Any]) -> bytes:
        return self.schemas[-1].encode(self._defaults | record)

    def decode(self, message: bytes) -> dict[str, Any]:
        if not message.startswith(self.headers):
            raise NotOurs
        return self.schemas[self.headers.index(message[:HEADER_BYTES])].decode(message)


def length_prefix(length: int) -> bytes:
    """How Avro says that `length` bytes follow: a zigzag varint."""
    rest = length << 1 ^ length >> 63
    prefix = bytearray()
    while rest > 0x7F:
        prefix.append(rest & 0x7F | 0x80)
        rest >>= 7
    prefix.append(rest)
    return bytes(prefix)
