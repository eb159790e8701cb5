"""The delete guard: whether a snapshot is evidence that the keys it lacks are gone.

The guard judges a snapshot by a sample of the known keys, which is kept in the ledger's database.
After a restore, that sample may be of an older state. So the end marker says which sampled keys
the guard saw go, and the differ deletes only if its own state bears that out.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Annotated
from zlib import crc32

import msgspec

from streams.core.protocol.messages import Forecast
from streams.core.protocol.records import identity

SAMPLE_KEYS_MAX = 4096
EVERY_KEY = 1 << 32
_SCRAMBLER = 0x9E3779B1
UNFORESEEN = (
    "more known keys are missing than the delete guard knew of, as after a restore of the ledger. "
    "The next poll is judged by the differ's state"
)
_HASH_BYTES = 8


class Thresholds(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[deletes]` table of a feed file."""

    max_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.2
    min_count: Annotated[int, msgspec.Meta(ge=0)] = 10
    confirm_after: Annotated[int, msgspec.Meta(ge=2)] | None = None


class Sample(msgspec.Struct):
    """The hashes of those keys whose scrambled CRC is below `bound`, which halves as it fills.

    The CRC is a cheap filter; it forms a hash's upper half, and BLAKE2 its lower half. It is
    scrambled because it is linear: among keys of a regular pattern, none may have a low one.
    """

    bound: int = msgspec.field(default=EVERY_KEY, name="scrambled_bound")
    hashes: set[int] = msgspec.field(default_factory=set)
    released_bound: int = msgspec.field(default=EVERY_KEY, name="bound")
    """The first release chose by the bare CRC. Its sample is of no use, unless it is exact."""

    @property
    def is_exact(self) -> bool:
        return self.bound == EVERY_KEY

    def add_keys(self, keys: Iterable[bytes]) -> None:
        self.add(key_hashes(keys, self.bound))

    def add(self, hashes: Iterable[int]) -> None:
        self.hashes.update(_below(self.bound, hashes))
        while len(self.hashes) > SAMPLE_KEYS_MAX:
            self.bound //= 2
            self.hashes = set(_below(self.bound, self.hashes))

    def union(self, other: "Sample") -> "Sample":
        both = Sample(min(self.bound, other.bound))
        both.add(self.hashes | other.hashes)
        return both


def key_hashes(keys: Iterable[bytes], bound: int) -> list[int]:
    return [
        crc32(key) << 32 | int.from_bytes(blake2b(key, digest_size=4).digest())
        for key in keys
        if crc32(key) * _SCRAMBLER & 0xFFFFFFFF < bound
    ]


def _below(bound: int, hashes: Iterable[int]) -> list[int]:
    return [value for value in hashes if (value >> 32) * _SCRAMBLER & 0xFFFFFFFF < bound]


class Doubt(msgspec.Struct, frozen=True):
    """Why a snapshot may not delete."""

    reason: str
    missing: str | None = None
    """A hash of which keys are missing, where their number is the only cause for doubt."""


class Census:
    """One snapshot, held against a sample of the keys that were live before it."""

    def __init__(self, known: Sample | None) -> None:
        self.known = known
        self.sample = Sample()
        """The keys that are live if this snapshot is accepted."""
        self.unreadable = 0
        self.contradiction: str | None = None
        self.missing = set(known.hashes) if known else set()
        self._empty = True

    @property
    def lacks_known_keys(self) -> bool:
        return bool(self.missing)

    def admit(self, keys: list[bytes]) -> None:
        self._empty = self._empty and not keys
        bound = self.known.bound if self.known and self.missing else 0
        hashes = key_hashes(keys, max(bound, self.sample.bound))
        self.missing.difference_update(hashes)
        self.sample.add(hashes)

    def set_aside(self, key: bytes) -> None:
        """A quarantined or held row is seen, but brings no key in."""
        self._empty = False
        self.spare(key)

    def spare(self, key: bytes) -> None:
        """This key stays as it is, whether the snapshot has it or not."""
        hashes = key_hashes([key], EVERY_KEY)
        self.missing.difference_update(hashes)
        self.sample.add(self.known.hashes.intersection(hashes) if self.known else hashes)

    def excuse(self, keys: list[bytes]) -> None:
        """Forget those of these keys that the whole snapshot lacks: their deletes are approved."""
        if self.known:
            gone = self.missing.intersection(key_hashes(keys, self.known.bound))
            self.missing -= gone
            self.known.hashes -= gone

    def doubt(self, thresholds: Thresholds, unreadable_before: int) -> Doubt | None:
        if self.contradiction:
            return Doubt(self.contradiction)
        if self.unreadable > unreadable_before:
            return Doubt(
                f"{self.unreadable} rows were unreadable or had no key, against "
                f"{unreadable_before} in the last accepted poll"
            )
        if self.known is None:
            return Doubt("there is no sample of the known keys to judge this snapshot by")
        missing = identity(sorted(self.missing))
        if self._empty:
            return Doubt("the snapshot is empty", missing)
        share = len(self.missing) / max(len(self.known.hashes), 1)
        count = len(self.missing) * (EVERY_KEY // self.known.bound)
        if share > thresholds.max_fraction and count > thresholds.min_count:
            about = "" if self.known.is_exact else "about "
            return Doubt(
                f"{about}{share:.0%} of the known keys are missing, and `max_fraction` under "
                f"[deletes] is {thresholds.max_fraction}",
                missing,
            )
        return None


def forecast_of(census: Census, thresholds: Thresholds) -> Forecast | None:
    if census.known is None:
        return None
    missing = b"".join(value.to_bytes(_HASH_BYTES) for value in sorted(census.missing))
    return Forecast(bound=census.known.bound, missing=missing, slack=thresholds.min_count)


def holds(forecast: Forecast, unseen: Iterable[bytes], partitions: int) -> bool:
    """Whether the guard foresaw the deletes of one partition's `unseen` keys, or nearly all."""
    packed = forecast.missing
    starts = range(0, len(packed), _HASH_BYTES)
    foreseen = {int.from_bytes(packed[start : start + _HASH_BYTES]) for start in starts}
    surprises = sum(value not in foreseen for value in key_hashes(unseen, forecast.bound))
    return surprises * EVERY_KEY * partitions <= forecast.slack * forecast.bound
