"""Which known keys a snapshot lacks, as far as a sample of them tells.

The guard judges a snapshot by a sample of the known keys, which is kept in the ledger's database.
After a restore, that sample may be of an older state. So the end marker says which sampled keys
the guard saw go, and the differ deletes only if its own state bears that out.
"""

import re
import struct
from collections import deque
from collections.abc import Iterable
from copy import copy
from hashlib import blake2b
from itertools import compress, islice
from typing import Annotated
from zlib import crc32

import msgspec

from streams.core.errors import BadRow
from streams.core.protocol.messages import Forecast, Rows
from streams.core.rows.canonical import encode, parse
from streams.core.rows.keys import KEYLESS, key_parts
from streams.core.rows.policy import CompiledPolicy

RECORDS_MAX = 4096
_FOOTER_RECORDS_MAX = 8
_NOT_LETTERS = re.compile(rb"[^A-Za-z\x80-\xff]+")
_TOTAL = re.compile(rb'(?i): ?"(?:grand |sub)?(?:totaa?l|sum|gesamt)[^"]{0,12}"(?! ?:)')
_NEW = (
    "a record that is unreadable or has no key was not in the last accepted poll, so it may be a "
    "known row ({})"
)
SAMPLE_KEYS_MAX = 4096
EVERY_KEY = 1 << 32
_LAST_KEYS_MAX = 1000
_LATEST_KEYS = 2000
"""Where a few rows were appended, a file's earlier ending is among so many last keys."""
_SCRAMBLER = 0x9E3779B1
UNFORESEEN = (
    "more known keys are missing than the delete guard knew of, as after a restore of the ledger. "
    "The next poll is judged by the differ's state"
)
_HASH_BYTES = 8


class Damage(msgspec.Struct):
    """The hashes of a snapshot's keyless records. Past `RECORDS_MAX`, only their sum is kept."""

    hashes: set[int] = msgspec.field(default_factory=set)
    total: int = 0

    def add(self, value: int) -> None:
        self.total = (self.total + value) % (1 << 63)
        if len(self.hashes) < RECORDS_MAX:
            self.hashes.add(value)


class DamageWatch:
    """Holds one snapshot's keyless records against those of the last accepted poll.

    Any of them may be a known row that broke. One that parses is known by what the policy compares.
    If it is below the last row and unlike it, it is a footer, and is known by its words alone,
    since its totals change.
    """

    def __init__(self, before: Damage | None, policy: CompiledPolicy) -> None:
        self.damage = Damage()
        self._before = before
        self._policy = policy
        self._first_new: str | None = None
        self._maybe_footer: list[tuple[bytes, bytes, str]] = []
        self._last_row: tuple[bytes, bytes] | None = None

    def watch(self, rows: Rows) -> None:
        start = 0
        for index, stamp in sorted(rows.stamps.items()):
            if rows.keys[index] != KEYLESS:
                continue
            if index > start:
                self._pass_row(rows, index - 1)
            start = index + 1
            where = f"line {stamp.line}: " if stamp.line else ""
            record, reason = rows.contents[index], _NEW.format(f"{where}{stamp.reason}")
            try:
                view = encode(self._policy.view_of(record))
            except BadRow:
                self.note(record, reason)
                continue
            if self._policy.policy.only:  # which may leave nothing to tell two records apart
                view += _NOT_LETTERS.sub(b"", record)
            self._maybe_footer.append((record, view, reason))
            if len(self._maybe_footer) > _FOOTER_RECORDS_MAX:
                self.note(*self._maybe_footer.pop(0)[1:])
        if len(rows.keys) > start:
            self._pass_row(rows, len(rows.keys) - 1)

    def finish(self) -> str | None:
        """Say why deletes must be withheld, if they must."""
        for record, view, reason in self._maybe_footer:
            self.note(view if self._is_like_row(record) else _NOT_LETTERS.sub(b"", view), reason)
        self._maybe_footer.clear()
        is_same = self._before is None or self._before.total == self.damage.total
        return None if is_same else self._first_new

    def _pass_row(self, rows: Rows, index: int) -> None:
        """Take a row that has a key. No record above it is a footer."""
        self._last_row = rows.keys[index], rows.contents[index]
        for _, view, reason in self._maybe_footer:
            self.note(view, reason)
        self._maybe_footer.clear()

    def _is_like_row(self, record: bytes) -> bool:
        """Whether a record is no total, and fills the last row's fields but for those of a key."""
        if self._last_row is None or _TOTAL.search(record):
            return False
        key, row = self._last_row
        try:
            own, usual = _filled(record), _filled(row)
        except BadRow:
            return True
        return bool(own & usual) and len(usual - own) < len(key_parts(key))

    def note(self, text: bytes, reason: str) -> None:
        """Take a fault that is known by `text`, and that matters only if it is new."""
        value = int.from_bytes(blake2b(text, digest_size=7).digest())
        self.damage.add(value)
        if self._before and value not in self._before.hashes:
            self._first_new = self._first_new or reason


def is_start_of(row: str | None, whole: str | None) -> bool:
    """Say whether a table's row is what is left of `whole` when its line is cut short."""
    if row is None or whole is None:
        return False
    cells, had = list(parse(row.encode()).items()), parse(whole.encode())
    while cells and cells[-1][1] in (None, ""):
        cells.pop()
    if not cells:
        return False
    *earlier, (name, last) = cells
    was = had.get(name)
    is_start = type(last) is str and type(was) is str and was.startswith(last)
    return is_start and all(had.get(other) == value for other, value in earlier)


def _filled(record: bytes) -> set[str]:
    return {name for name, value in parse(record).items() if value not in (None, "")}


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

    @property
    def scale(self) -> int:
        """How many keys each sampled one stands for."""
        return EVERY_KEY // self.bound

    def add_keys(self, keys: Iterable[bytes]) -> None:
        remaining = iter(keys)
        while some := list(islice(remaining, SAMPLE_KEYS_MAX)):
            self.add(key_hashes(some, self.bound))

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
        for key in (keys if bound == EVERY_KEY else _shortlisted(list(keys), bound))
        if crc32(key) * _SCRAMBLER & 0xFFFFFFFF < bound
    ]


def _shortlisted(keys: list[bytes], bound: int) -> Iterable[bytes]:
    """Pass over the keys whose scrambled CRC is too high by its first byte.

    One multiplication scrambles all the CRCs, since each has eight bytes of one long number.
    """
    crcs = int.from_bytes(struct.pack(f">{len(keys)}Q", *map(crc32, keys)))
    first_bytes = (crcs * _SCRAMBLER).to_bytes(8 * len(keys))[4::8]
    is_low = (b"\1" * ((bound - 1 >> 24) + 1)).ljust(256, b"\0")
    return compress(keys, first_bytes.translate(is_low))


def _below(bound: int, hashes: Iterable[int]) -> list[int]:
    return [value for value in hashes if (value >> 32) * _SCRAMBLER & 0xFFFFFFFF < bound]


class Census:
    """One snapshot, held against a sample of the keys that were live before it."""

    def __init__(self, known: Sample | None, min_count: int = 10) -> None:
        self.known = known
        self.sample = Sample()
        """The keys that are live if this snapshot is accepted."""
        self.missing = set(known.hashes) if known else set()
        self.is_empty = True
        self._min_count = min_count
        self._ending_keys = min(min_count + 1, _LAST_KEYS_MAX)
        self._last = deque[bytes](maxlen=self._ending_keys)
        self._endings: list[int] = []
        self._latest = deque[bytes](maxlen=_LATEST_KEYS)

    @property
    def new(self) -> int:
        """About how many of the snapshot's keys are not known."""
        known = self.known or Sample()
        bound = min(known.bound, self.sample.bound)
        return len(_below(bound, self.sample.hashes - known.hashes)) * (EVERY_KEY // bound)

    @property
    def has_new_key(self) -> bool:
        """Whether the snapshot has an unknown key, where every known key is in the sample."""
        if not (self.known and self.known.is_exact):
            return False
        met = len(self.known.hashes) - len(self.missing)
        return not self.sample.is_exact or len(self.sample.hashes) > met

    def admit(self, keys: list[bytes]) -> None:
        self.is_empty = self.is_empty and not keys
        bound = self.known.bound if self.known and self.missing else 0
        hashes = key_hashes(keys, max(bound, self.sample.bound))
        self.missing.difference_update(hashes)
        self.sample.add(hashes)
        self._last.extend(keys[-self._ending_keys :])
        self._latest.extend(keys[-_LATEST_KEYS:])

    def set_aside(self, key: bytes) -> None:
        """Count a quarantined or held row, which is seen, but brings no key in."""
        self.is_empty = False
        self.spare(key)

    def spare(self, key: bytes) -> None:
        """Let this key stay as it is, whether the snapshot has it or not."""
        hashes = key_hashes([key], EVERY_KEY)
        self.missing.difference_update(hashes)
        self.sample.add(self.known.hashes.intersection(hashes) if self.known else hashes)

    def without(self, keys: Iterable[bytes]) -> "Census":
        """Give the census as it is once those of these keys that it lacks are deleted."""
        gone = self.missing.intersection(key_hashes(keys, self.known.bound) if self.known else ())
        if not (gone and self.known):
            return self
        rest = copy(self)
        rest.missing, rest.known = (
            self.missing - gone,
            Sample(self.known.bound, self.known.hashes - gone),
        )
        return rest

    def end_file(self) -> None:
        """Note the last keys of a file, or of one part of an export."""
        if len(self._last) == self._ending_keys:
            self._endings += map(crc32, self._last)
        self._last.clear()

    def has_lately(self, key_crc: int) -> bool:
        """Say whether one of the snapshot's latest keys has this CRC."""
        return key_crc in map(crc32, self._latest)

    def ending(self) -> list[int]:
        """Give the CRCs of each file's last `min_count` + 1 keys, by which a later cut shows."""
        return self._endings

    def lacks(self, ending: list[int], keys: Iterable[bytes]) -> bool:
        """Say whether one file's earlier `ending` is all missing. `keys` are seldom read."""
        size = self._ending_keys
        if len(ending) % size or self.known is None:
            return False
        if self.known.is_exact and len(self.missing) <= self._min_count:
            return False
        files = [set(ending[start : start + size]) for start in range(0, len(ending), size)]
        for present in (self._endings, map(crc32, self._latest), map(crc32, keys)):
            if files:
                met = set(ending).intersection(present)
                files = [last for last in files if last.isdisjoint(met)]
        return bool(files)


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
