"""Polls whose deltas are only looked at. The stored state is read, and nothing is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

import msgspec

from streams.core.errors import Fenced, Unavailable
from streams.core.protocol.checkpoint import Checkpoint, Entry, Step, StoredState
from streams.core.protocol.messages import Begin, Rows
from streams.core.protocol.records import DeltaRecord, Report
from streams.service.disk_map import DiskMap
from streams.stages.differ.in_process import InProcessPoll

_FENCED_TRIES = 50
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(tuple[bytes | None, Entry]).decode
Result = TypeVar("Result")


class DryRunLog:
    """A `SnapshotLog` that shows each step to `watch`. With no `states`, it starts from nothing.

    A poll sees the deltas of the earlier ones, which are kept until `state.forget()`.
    """

    def __init__(
        self,
        states: Sequence[StoredState],
        watch: Callable[[Step], None],
        watch_rows: Callable[[Rows], None] | None = None,
    ) -> None:
        self.state = Overlay(states)
        self._watch = watch
        self._watch_rows = watch_rows
        self._checkpoint = Checkpoint()

    @contextmanager
    def open(self, begin: Begin) -> Iterator[InProcessPoll]:
        yield InProcessPoll(begin, self, cached_keys=0, watch_rows=self._watch_rows)

    def transaction(self) -> AbstractContextManager[Checkpoint]:
        return nullcontext(self._checkpoint)

    def write(self, step: Step, unfinished: Report | None) -> None:
        self._checkpoint = step.checkpoint
        self.state.add(step.deltas)
        self._watch(step)

    def close(self) -> None:
        """Do nothing: the caller owns the states."""


class Overlay:
    """Every partition's stored state as one `State`, under a dry run's own deltas."""

    def __init__(self, states: Sequence[StoredState]) -> None:
        self._states = states
        self._emitted = DiskMap()

    def add(self, deltas: Sequence[DeltaRecord]) -> None:
        self._emitted.update((it.key_bytes, _pack((it.digest, Entry.after(it)))) for it in deltas)

    def forget(self) -> None:
        self._emitted = DiskMap()

    def digests(self, scope: str, keys: Sequence[bytes]) -> list[bytes | None]:
        stored, ours = self._first(keys, lambda state: state.digests(scope, keys)), self._ours(keys)
        return [ours[k][0] if k in ours else one for k, one in zip(keys, stored, strict=True)]

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        stored, ours = self._first(keys, lambda state: state.entries(scope, keys)), self._ours(keys)
        return [ours[k][1] if k in ours else one for k, one in zip(keys, stored, strict=True)]

    def live_keys(self, scope: str) -> Iterator[list[bytes]]:
        for state in self._states:
            state.load()
            for keys in state.keys_since(scope, 0):
                ours = self._emitted.get(keys)
                yield [key for key in keys if key not in ours]
        for page in self._emitted.pages(scope):
            yield [key for key, packed in page.items() if _unpack(packed)[0]]

    def live_digests(self, scope: str) -> Iterator[list[tuple[bytes, bytes]]]:
        for keys in filter(None, self.live_keys(scope)):
            pairs = zip(keys, self.digests(scope, keys), strict=True)
            yield [(key, digest) for key, digest in pairs if digest]

    def holds_more_than(self, scope: str, keys: int) -> bool:
        """Say yes, so that nothing is cached from a state that a running differ may move."""
        return True

    def _ours(self, keys: Sequence[bytes]) -> dict[bytes, tuple[bytes | None, Entry]]:
        return {key: _unpack(packed) for key, packed in self._emitted.get(keys).items()}

    def _first(
        self, keys: Sequence[bytes], read: Callable[[StoredState], list[Result | None]]
    ) -> list[Result | None]:
        """Each key's answer from the one partition that has it."""
        answers = [read_beside_differ(state, read) for state in self._states]
        return [next(filter(None, each), None) for _, *each in zip(keys, *answers, strict=True)]


def read_beside_differ(state: StoredState, read: Callable[[StoredState], Result]) -> Result:
    """Read a state at whatever checkpoint a running differ has brought it to."""
    for _ in range(_FENCED_TRIES):
        with suppress(Fenced):
            state.load()
            return read(state)
    raise Unavailable("a differ is too busy with this feed: try again between two polls")
