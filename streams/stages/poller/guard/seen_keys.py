"""The keys that one snapshot has, and how they differ from the keys that the differ knows."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

from streams.core.guard.window import KeyWindow
from streams.service.disk_queue import DiskQueue
from streams.stages.poller.snapshot_log import KnownKeys


class KeyDifference(NamedTuple):
    known: int
    missing: list[bytes]
    """In key order."""
    new: list[bytes]


def known_keys(state: KnownKeys, window: KeyWindow | None) -> Iterator[list[bytes]]:
    """Yield the live keys that this snapshot should have."""
    for keys in state.live_keys():
        yield list(filter(window.covers, keys)) if window else keys


class SeenKeys:
    """Keeps the keys as text that spills to disk. A sound poll never reads them again."""

    def __init__(self, spared: Collection[bytes], window: KeyWindow | None) -> None:
        """The `spared` keys are never missing."""
        self._spared = spared
        self._window = window
        self._lines = DiskQueue[bytes]()

    def add(self, keys: list[bytes]) -> bytes:
        """Add some keys, and give them joined by line ends."""
        lines = b"\n".join(keys)
        self._lines.add(lines, len(lines))
        return lines

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, chain.from_iterable(lines.split(b"\n") for lines in self._lines))

    def hashes(self) -> set[int]:
        """Hash the keys. If two share a hash, one is taken for seen, and so is kept."""
        return set(map(hash, chain(self, self._spared)))

    def missing(self, state: KnownKeys) -> list[bytes]:
        """List the known keys that the snapshot lacks, in order. Raises `Unavailable`."""
        seen, known = self.hashes(), chain.from_iterable(known_keys(state, self._window))
        return sorted({key for key in known if hash(key) not in seen})

    def difference(self, state: KnownKeys) -> KeyDifference:
        known = set(map(hash, chain.from_iterable(known_keys(state, self._window))))
        new = [key for key in self if hash(key) not in known] if known else []
        return KeyDifference(len(known), self.missing(state), new)

    def close(self) -> None:
        self._lines.close()
