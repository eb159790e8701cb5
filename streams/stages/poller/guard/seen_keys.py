"""The keys that one snapshot has, and how they differ from the keys that the differ knows."""

from collections.abc import Collection, Iterator
from itertools import chain, filterfalse
from typing import NamedTuple

from streams.core.guard.window import KeyWindow
from streams.service.disk_queue import DiskQueue
from streams.stages.poller.snapshot_log import KnownKeys


class KeyDifference(NamedTuple):
    known: int
    missing: list[bytes]
    """In key order."""
    new: list[bytes]


def known_keys(state: KnownKeys, window: KeyWindow | None) -> Iterator[bytes]:
    """Give the live keys that a snapshot should have."""
    keys = chain.from_iterable(state.live_keys())
    return filter(window.covers, keys) if window else keys


class PageKeys:
    """Notices a key that is on two pages, as when rows shift while a source is read."""

    def __init__(self, *, paged: bool) -> None:
        self.has_repeat = False
        self._paged = paged
        self._earlier: set[int] = set()
        self._latest: set[int] = set()

    def add(self, keys: list[bytes]) -> None:
        if self._paged:
            self._latest.update(map(hash, filter(None, keys)))

    def turn(self) -> None:
        self.has_repeat = self.has_repeat or not self._earlier.isdisjoint(self._latest)
        self._earlier |= self._latest
        self._latest = set()


class SeenKeys:
    """Keeps the keys as text that spills to disk. Most polls never read them again."""

    def __init__(self, spared: Collection[bytes], window: KeyWindow | None) -> None:
        """The `spared` keys are never missing."""
        self.latest_new: list[bytes] = []
        """Those of the keys last added that are not known, after `compare_with`."""
        self._spared = spared
        self._window = window
        self._lines = DiskQueue[bytes]()
        self._known: int | None = None
        self._unseen: set[bytes] = set()
        self._new: list[bytes] = []

    def add(self, keys: list[bytes]) -> bytes:
        """Add some keys, and give them joined by line ends."""
        lines = b"\n".join(keys)
        self._lines.add(lines, len(lines))
        self._tick_off(keys)
        return lines

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, chain.from_iterable(lines.split(b"\n") for lines in self._lines))

    def hashes(self) -> set[int]:
        """Hash the keys. If two share a hash, one is taken for seen, and so is kept."""
        return set(map(hash, chain(self, self._spared)))

    def compare_with(self, state: KnownKeys) -> int:
        """Read the known keys, once in a poll, and count them. Raises `Unavailable`."""
        if self._known is None:
            self._unseen = set(known_keys(state, self._window))
            self._known = len(self._unseen)
            for lines in self._lines:
                self._tick_off(lines.split(b"\n"))
        return self._known

    def difference(self, state: KnownKeys) -> KeyDifference:
        known = self.compare_with(state)
        return KeyDifference(known, sorted(self._unseen.difference(self._spared)), self._new)

    def close(self) -> None:
        self._lines.close()

    def _tick_off(self, keys: list[bytes]) -> None:
        if self._known:
            self.latest_new = list(filter(None, filterfalse(self._unseen.__contains__, keys)))
            self._new += self.latest_new
            self._unseen.difference_update(keys)
