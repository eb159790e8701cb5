"""The delete guard: whether a snapshot is evidence that the keys it lacks are gone."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b
from typing import Annotated
from zlib import crc32

import msgspec

SAMPLE_KEYS_MAX = 4096
_EVERY_KEY = 1 << 32


class Thresholds(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[deletes]` table of a feed file."""

    max_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.2
    min_count: Annotated[int, msgspec.Meta(ge=0)] = 10
    confirm_after: Annotated[int, msgspec.Meta(ge=2)] | None = None


class Sample(msgspec.Struct):
    """The hashes of those keys whose CRC is below `bound`, which halves as the sample fills.

    The CRC is a cheap filter; it forms a hash's upper half, and BLAKE2 its lower half.
    """

    bound: int = _EVERY_KEY
    hashes: set[int] = msgspec.field(default_factory=set)

    @property
    def exact(self) -> bool:
        return self.bound == _EVERY_KEY

    def add(self, keys: Iterable[bytes]) -> None:
        bound = self.bound
        self.hashes.update([_hash(key) for key in keys if crc32(key) < bound])
        while len(self.hashes) > SAMPLE_KEYS_MAX:
            self._narrow(self.bound // 2)

    def may_hold(self, key: bytes) -> bool:
        return crc32(key) >= self.bound or _hash(key) in self.hashes

    def union(self, other: "Sample") -> "Sample":
        both = Sample(hashes=self.hashes | other.hashes)
        both._narrow(min(self.bound, other.bound))
        both.add([])
        return both

    def missing_from(self, other: "Sample") -> tuple[set[int], int, int]:
        """Our hashes that `other` lacks, how many we compared, and how many keys each stands for."""
        known = Sample(hashes=self.hashes)
        known._narrow(min(self.bound, other.bound))
        return known.hashes - other.hashes, len(known.hashes), _EVERY_KEY // known.bound

    def _narrow(self, bound: int) -> None:
        self.bound = bound
        self.hashes = {value for value in self.hashes if value >> 32 < bound}


def _hash(key: bytes) -> int:
    return crc32(key) << 32 | int.from_bytes(blake2b(key, digest_size=4).digest())
