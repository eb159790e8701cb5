"""The keys that an open poll has seen."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse

from streams.core.rows.keys import KEYLESS

SET_KEYS_MAX = 1_200_000
"""Just short of the size at which a set's table doubles to 64 MiB."""
_BUCKETS = 1 << 16
_BUCKETS_MIN = 1 << 13


class SeenKeys(set[bytes]):
    """A set, at about 115 bytes a key. Beyond a limit, keys are packed at their own length.

    Those are lines in a text for each bucket of hashes, which is slower to search, and as exact.
    """

    def __init__(self, partitions: int = 1) -> None:
        """Several partitions share half of `SET_KEYS_MAX`: their clients' buffers take the rest."""
        self._keys_max = SET_KEYS_MAX // (2 * partitions if partitions > 1 else 1)
        self._bucket_count = max(_BUCKETS // max(partitions, 1), _BUCKETS_MIN)
        self._buckets: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(b"\n"))

    def see(self, keys: list[bytes]) -> set[int]:
        """Take note of some keys, and give the indexes of those that were seen before."""
        is_full = len(self) >= self._keys_max
        if not is_full and self.isdisjoint(keys):
            expected = len(self) + len(keys)
            self.update(keys)
            if len(self) == expected and KEYLESS not in self:
                return set()
            self.difference_update(keys)
        repeats = set()
        for index, key in enumerate(keys):
            if key in self:
                repeats.add(index)
            elif key == KEYLESS:
                continue
            elif not is_full or b"\n" in key:  # only a damaged message's key has a line feed
                self.add(key)
            elif b"\n%b\n" % key in (bucket := self._buckets[hash(key) % self._bucket_count]):
                repeats.add(index)
            else:
                bucket += key + b"\n"
        return repeats

    def lacking(self, keys: Iterable[bytes]) -> Iterable[bytes]:
        """Those of some sound keys that were not seen."""
        others, buckets = filterfalse(self.__contains__, keys), self._buckets
        if not buckets:
            return others
        count = self._bucket_count
        return [key for key in others if b"\n%b\n" % key not in buckets[hash(key) % count]]
