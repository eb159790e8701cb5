"""The digests that prove rows unchanged: packed in segments where they are stored, and in a map.

A digest is the start of a fingerprint. A scope's segments are a log of what happened to its keys,
in which the last word on each counts. They also say which keys are live. Digests are only a cache:
a row that they do not prove unchanged is compared with its key's last row.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from operator import itemgetter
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
_BUCKET_KEYS_MAX = 8
_RECORD = re.compile(rb"(?s)([^\0]+)\0(.{%d})" % DIGEST_BYTES)
_each_digest = Struct(f"{DIGEST_BYTES}s").iter_unpack


def pack(policy_id: bytes, keys: Iterable[bytes], digests: Iterable[bytes]) -> bytes:
    """A segment: the policy's id, the keys as lines, a zero byte, and the digests."""
    return b"".join((policy_id, b"\n".join(keys), b"\0", *digests))


def digests_of(fingerprints: Iterable[bytes | None]) -> list[bytes]:
    return [fingerprint[:DIGEST_BYTES] if fingerprint else GONE for fingerprint in fingerprints]


class DigestMap:
    """Each key's digest. A dict takes 200 bytes a key, so beyond a limit the pairs are packed.

    They then lie at their own length in one text for each bucket of hashes, which is slower to
    search, and as exact. No key may be empty.
    """

    def __init__(self, dict_keys_max: int = DICT_KEYS_MAX) -> None:
        self._dict_keys_max = dict_keys_max
        self._dict: dict[bytes, bytes] = {}
        self._buckets: list[bytes] = []
        self._packed = 0

    def load(self, segments: Iterable[bytes], policy_id: bytes) -> bool:
        """Take in a scope's segments, oldest first. Returns whether there were any."""
        segment = None
        for segment in segments:
            lines, _, packed = segment[POLICY_ID_BYTES:].partition(b"\0")
            digests: Iterable[bytes] = map(itemgetter(0), _each_digest(packed))
            if not segment.startswith(policy_id):
                digests = [GONE if digest == GONE else UNPROVEN for digest in digests]
            self.update(lines.split(b"\n") if lines else [], digests)
        return segment is not None

    def update(self, keys: Sequence[bytes], digests: Iterable[bytes]) -> None:
        if self._buckets:
            self._exchange(keys, digests)
        else:
            self._dict.update(zip(keys, digests, strict=True))
        self._make_room()

    def see(self, keys: Sequence[bytes]) -> list[bytes]:
        """Mark the keys as `SEEN`, one after the other, and give what each had before."""
        if self._buckets:
            earlier = self._exchange(keys, repeat(SEEN, len(keys)))
        else:
            earlier = list(map(self._dict.get, keys, repeat(ABSENT)))
            marks = dict.fromkeys(keys, SEEN)
            self._dict.update(marks)
            if len(marks) < len(keys):
                pairs = zip(keys, earlier, strict=True)
                earlier = [digest if marks.pop(key, None) else SEEN for key, digest in pairs]
        self._make_room()
        return earlier

    def unseen(self) -> Iterator[dict[bytes, bytes]]:
        """The live keys that were not seen, with their digests, in pages and in no order."""
        pairs = (pair for pair in self._pairs() if pair[1] != SEEN and pair[1] != GONE)
        while page := dict(islice(pairs, PAGE_KEYS)):
            yield page

    def _pairs(self) -> Iterable[tuple[bytes, bytes]]:
        if not self._buckets:
            return self._dict.items()
        return (pair for bucket in self._buckets for pair in _RECORD.findall(bucket))

    def _exchange(self, keys: Iterable[bytes], digests: Iterable[bytes]) -> list[bytes]:
        buckets, width, earlier = self._buckets, len(self._buckets), []
        for key, digest in zip(keys, digests, strict=True):
            number, lead = hash(key) % width, key + b"\0"
            head, _, tail = buckets[number].partition(lead)
            buckets[number] = b"".join((head, lead, digest, tail[DIGEST_BYTES:]))
            earlier.append(tail[:DIGEST_BYTES] or ABSENT)
        self._packed += earlier.count(ABSENT)
        return earlier

    def _make_room(self) -> None:
        """Move a dict that is too large into buckets, and full buckets into more of them."""
        size = len(self._dict) + self._packed
        if size <= max(self._dict_keys_max, len(self._buckets) * _BUCKET_KEYS_MAX):
            return
        pairs, old, width = self._dict, self._buckets, size
        self._dict, self._packed, self._buckets = {}, size, [b""] * width
        while pairs or old:
            for key, digest in _RECORD.findall(old.pop()) if old else [pairs.popitem()]:
                self._buckets[hash(key) % width] += key + b"\0" + digest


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
