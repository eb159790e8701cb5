"""The digests that prove rows unchanged: packed in segments where they are stored, and in a map.

A digest is the start of a fingerprint. A scope's segments are a log of what happened to its keys,
in which the last word on each counts. They also say which keys are live. Digests are only a cache:
a row that they do not prove unchanged is compared with its key's last row.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, islice, repeat
from operator import and_, not_
from struct import Struct

from streams.core.protocol.checkpoint import Step
from streams.core.rows.policy import POLICY_ID_BYTES

DIGEST_BYTES = 20
GONE, ABSENT, UNPROVEN, SEEN = (bytes([mark]) * DIGEST_BYTES for mark in range(4))
"""In a digest's stead: the key was deleted; it is not in the map; it is live, but was hashed under
another policy; the open poll has had a row with it."""
DICT_KEYS_MAX = 400_000
"""For one feed in one process: about 80 MiB."""
PAGE_KEYS = 5000
SEGMENTS_AT_ONCE = 32
WASTE_MIN = 128
_SEGMENT_WASTE = 32


def pack(policy_id: bytes, keys: Iterable[bytes], digests: Iterable[bytes]) -> bytes:
    """A segment: the policy's id, the keys as lines, a zero byte, and the digests."""
    return b"".join((policy_id, b"\n".join(keys), b"\0", *digests))


def digests_of(fingerprints: Iterable[bytes | None]) -> list[bytes]:
    return [fingerprint[:DIGEST_BYTES] if fingerprint else GONE for fingerprint in fingerprints]


class DigestMap:
    """Each key's digest. A dict takes 200 bytes a key, so beyond a limit the pairs are packed.

    No key may be empty.
    """

    def __init__(self, dict_keys_max: int = DICT_KEYS_MAX) -> None:
        self._dict_keys_max = dict_keys_max
        self._unseen: dict[bytes, bytes] = {}
        self._met: set[bytes] = set()
        """From the first `see` on, every key. One that has left `_unseen` has been seen."""
        self._packed: _Packed | None = None

    def load(self, segments: Iterable[bytes], policy_id: bytes) -> bool:
        """Take in a scope's segments, oldest first. Returns whether there were any."""
        segment = None
        for segment in segments:
            lines, _, packed = segment[POLICY_ID_BYTES:].partition(b"\0")
            keys = lines.split(b"\n") if lines else []
            digests: Sequence[bytes] = Struct(f"{DIGEST_BYTES}s" * len(keys)).unpack(packed)
            if not segment.startswith(policy_id):
                digests = [GONE if digest == GONE else UNPROVEN for digest in digests]
            self.update(keys, digests)
        return segment is not None

    def update(self, keys: Sequence[bytes], digests: Iterable[bytes]) -> None:
        if self._packed:
            return self._packed.add(keys, digests)
        self._unseen.update(zip(keys, digests, strict=True))
        if self._met:
            self._met.update(keys)
        return self._pack_if_large()

    def see(self, keys: Sequence[bytes]) -> list[bytes]:
        """Mark the keys as `SEEN`, one after the other, and give what each had before."""
        if self._packed:
            return self._packed.see(keys)
        met = self._met = self._met or set(self._unseen)
        if not self._unseen and met.isdisjoint(keys):
            size = len(met)
            met.update(keys)
            earlier = [ABSENT] * len(keys)
            if len(met) - size < len(keys):
                _mark_repeats(keys, earlier)
        else:
            earlier = list(map(self._unseen.pop, keys, repeat(b"")))
            for index in () if all(earlier) else compress(count(), map(not_, earlier)):
                earlier[index] = SEEN if keys[index] in met else ABSENT
                met.add(keys[index])
        self._pack_if_large()
        return earlier

    def unseen(self) -> Iterator[dict[bytes, bytes]]:
        """The live keys that were not seen, with their digests, in pages and in no order."""
        every = self._packed.unseen() if self._packed else self._unseen.items()
        pairs = (pair for pair in every if pair[1] != SEEN and pair[1] != GONE)
        while page := dict(islice(pairs, PAGE_KEYS)):
            yield page

    def _pack_if_large(self) -> None:
        if max(len(self._met), len(self._unseen)) > self._dict_keys_max:
            self._packed = _Packed()
            self._packed.add(list(self._met.difference(self._unseen)), None)
            self._packed.add(list(self._unseen), self._unseen.values())
            self._met, self._unseen = set(), {}


class _Packed:
    """A hash table in arrays, which takes a key's length and about 50 bytes.

    Records are numbered from 1. Each is chained to the last one in its slot, and so hides any
    earlier record of its key.
    """

    def __init__(self) -> None:
        self._keys, self._ends = bytearray(), array("I", [0])
        self._digests, self._unseen = bytearray(DIGEST_BYTES), bytearray(1)
        self._hashes, self._chain, self._slots = array("I"), array("I", [0]), array("I", [0])

    def add(self, keys: Sequence[bytes], digests: Iterable[bytes] | None) -> None:
        """Without `digests` the keys are seen. So a first load keeps no room for any."""
        if digests is not None:
            self._digests += bytes(len(self._unseen) * DIGEST_BYTES - len(self._digests))
            self._digests += b"".join(islice(digests, len(keys)))
        self._keys += b"".join(keys)
        if len(self._keys) >> 32 and self._ends.typecode == "I":
            self._ends = array("Q", self._ends)
        self._ends.extend(accumulate(map(len, keys), initial=self._ends.pop()))
        self._unseen += bytes([digests is not None]) * len(keys)
        self._hashes.extend(map(and_, map(hash, keys), repeat(0xFFFFFFFF)))
        if len(self._hashes) > len(self._slots):
            self._slots = array("I", [0]) * (2 << len(self._hashes).bit_length())
            del self._chain[1:]
        slots, link, mask = self._slots, self._chain.append, len(self._slots) - 1
        for number, value in enumerate(self._hashes[len(self._chain) - 1 :], len(self._chain)):
            link(slots[value & mask])
            slots[value & mask] = number

    def see(self, keys: Sequence[bytes]) -> list[bytes]:
        earlier, new, unseen, digests = [], [], self._unseen, self._digests
        for key, number in zip(keys, self._numbers(keys), strict=True):
            if unseen[number]:
                unseen[number], at = 0, number * DIGEST_BYTES
                earlier.append(bytes(digests[at : at + DIGEST_BYTES]))
            elif number:
                earlier.append(SEEN)
            else:
                earlier.append(ABSENT)
                new.append(key)
        if len(set(new)) < len(new):
            _mark_repeats(keys, earlier)
        self.add(new, None)
        return earlier

    def unseen(self) -> Iterator[tuple[bytes, bytes]]:
        numbers, ends = compress(count(), self._unseen), self._ends
        while some := list(islice(numbers, PAGE_KEYS)):
            keys = [bytes(self._keys[ends[number - 1] : ends[number]]) for number in some]
            for key, number, last in zip(keys, some, self._numbers(keys), strict=True):
                if number == last:
                    at = number * DIGEST_BYTES
                    yield key, bytes(self._digests[at : at + DIGEST_BYTES])

    def _numbers(self, keys: Sequence[bytes]) -> list[int]:
        """Give the number of each key's last record, or 0."""
        text, ends, chain, mask = self._keys, self._ends, self._chain, len(self._slots) - 1
        numbers = list(map(self._slots.__getitem__, map(and_, map(hash, keys), repeat(mask))))
        for index, (key, number) in enumerate(zip(keys, numbers, strict=True)):
            while number and text[ends[number - 1] : ends[number]] != key:
                numbers[index] = number = chain[number]
        return numbers


def _mark_repeats(keys: Sequence[bytes], earlier: list[bytes]) -> None:
    """Make `SEEN` what each key had, from its second time on."""
    met = set()
    for index, key in enumerate(keys):
        if key in met:
            earlier[index] = SEEN
        met.add(key)


def live_keys(segments: Iterable[bytes]) -> Iterator[list[bytes]]:
    """A scope's live keys, in pages and in no order."""
    digests = DigestMap()
    digests.load(segments, b"")
    return map(list, digests.unseen())


def compacted(segments: Iterable[bytes], policy_id: bytes) -> Iterator[bytes]:
    """Segments that say the same with one word on each live key. There is at least one."""
    digests = DigestMap()
    digests.load(segments, policy_id)
    pages = digests.unseen()
    first = next(pages, {})
    yield pack(policy_id, first, first.values())
    yield from (pack(policy_id, page, page.values()) for page in pages)


def is_wasteful(live: int, waste: int) -> bool:
    """Whether a scope's segments are worth compacting."""
    return waste > live // 2 + WASTE_MIN


@dataclass
class Growth:
    """What a step adds to one scope's state."""

    segments: list[bytes] = field(default_factory=list)
    entries: int = 0
    """How many keys have their first entry."""
    live: int = 0
    waste: int = 0
    """How much longer the segments take to load than they need, counted in keys."""


def growth_of(step: Step) -> dict[str, Growth]:
    """What the step adds, by scope. Its refreshed digests precede its deltas."""
    growths: defaultdict[str, Growth] = defaultdict(Growth)
    runs: defaultdict[str, list[tuple[str, list[bytes], list[bytes]]]] = defaultdict(list)

    def log(scope: str, policy_id: str, keys: Sequence[bytes], digests: list[bytes]) -> None:
        if not runs[scope] or runs[scope][-1][0] != policy_id:
            runs[scope].append((policy_id, [], []))
        runs[scope][-1][1].extend(keys)
        runs[scope][-1][2].extend(digests)

    for scope, policy_id, keys, fingerprints in step.refreshed:
        log(scope, policy_id, keys, digests_of(fingerprints))
        growths[scope].waste += len(keys)
    for batch in step.inherited or step.batches:
        origin, size = batch.origin, len(batch)
        log(origin.scope, origin.policy_id, batch.keys, digests_of(batch.fingerprints))
        was_live = 0 if step.inherited else size - batch.previous_fingerprints.count(None)
        live, growth = size - batch.fingerprints.count(None) - was_live, growths[origin.scope]
        growth.entries += size if step.inherited else batch.versions.count(1)
        growth.live += live
        growth.waste += size - live
    for scope, growth in growths.items():
        growth.segments = [pack(bytes.fromhex(policy), *run) for policy, *run in runs[scope]]
        growth.waste += _SEGMENT_WASTE * len(growth.segments)
    return growths
