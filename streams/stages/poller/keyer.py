"""The part of a block's way that depends on nothing else, so that any process can do it."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.keys import KeyReader
from streams.core.rows.policy import compiled_policy
from streams.service.processes import Packed
from streams.sources.formats.blocks import RowBlock

_LENT_BYTES_MAX = 2 << 20
"""Or many large rows would be in memory at once."""


class Keyed(NamedTuple):
    """A block's rows, by column. A row that has no key or fingerprint has empty bytes for it."""

    rows: list[bytes]
    """As JSON. Empty if the block's records are JSON themselves."""
    keys: list[bytes]
    fingerprints: list[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return Keyed, tuple(map(Packed, self))


@dataclass(frozen=True)
class Keyer:
    """Reads a block's keys and, given a `policy`, its fingerprints in the same pass."""

    poll_id: str
    """Each poll learns its rows' names afresh."""
    scope: str
    key: tuple[str, ...]
    row_bytes: int
    policy: str | None

    def __call__(self, block: object) -> Keyed:
        if not isinstance(block, RowBlock):
            return Keyed([], [], [])
        rows = block.rows()
        readable, made = self.readable(rows), rows if block.table else []
        if self.policy is None:
            return Keyed(made, KeyReader(self.scope, self.key).keys(readable), [])
        hasher, in_use = _hasher_of(self)
        with in_use:
            return Keyed(made, *hasher.hash(readable))

    def weight(self, block: object) -> int:
        """Give a block's bytes, if it is worth another process. Only fingerprints are."""
        size = sum(map(len, block.records)) if self.policy and isinstance(block, RowBlock) else 0
        return size if size <= _LENT_BYTES_MAX else 0

    def readable(self, rows: list[bytes]) -> list[bytes]:
        """Give the rows with a blank for each that is too large to parse."""
        if max(map(len, rows), default=0) <= self.row_bytes:
            return rows
        return [row if len(row) <= self.row_bytes else b"" for row in rows]


@lru_cache(maxsize=64)
def _hasher_of(keyer: Keyer) -> tuple[BulkHasher, threading.Lock]:
    return BulkHasher(compiled_policy(keyer.policy), keyer.scope, keyer.key), threading.Lock()
