"""Running without writing: polls that read the state and the ledger, and are only watched."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from streams.core.errors import Fenced, StreamsError, Unavailable
from streams.core.protocol.checkpoint import (
    Checkpoint,
    Entry,
    Step,
    StoredState,
    packed_entries,
    unpack_entry,
)
from streams.core.protocol.messages import Begin, Rows
from streams.core.protocol.records import Report
from streams.service.disk import DiskMap
from streams.stages.differ.in_process import InProcessPoll
from streams.store.db.database import Column, Database, Row

_FENCED_TRIES = 50
Result = TypeVar("Result")


class DryRun:
    """A `SnapshotLog`, with its polls' store and state, that shows each step to `watch`.

    Each poll starts from the stored `states` of all partitions, and sees its own deltas only.
    """

    takes_fingerprints = True

    def __init__(
        self,
        states: Sequence[StoredState],
        watch: Callable[[Step], None],
        watch_rows: Callable[[Rows], None] = lambda rows: None,
    ) -> None:
        self.state = self
        self.watch_rows = watch_rows
        self._states = states
        self._watch = watch
        self._checkpoint = Checkpoint()
        self._emitted = DiskMap()

    def open(self, begin: Begin) -> AbstractContextManager[InProcessPoll]:
        return nullcontext(_WatchedPoll(begin, DryRun(self._states, self._watch, self.watch_rows)))

    def close(self) -> None:
        """Do nothing: the caller owns the states."""

    def dry_run(self, watch: Callable[[Step], None]) -> "DryRun":
        return DryRun(self._states, watch)

    def transaction(self) -> AbstractContextManager[Checkpoint]:
        return nullcontext(self._checkpoint)

    def write(self, step: Step, unfinished: Report | None) -> None:
        self._checkpoint = step.checkpoint
        for batch in step.batches:
            self._emitted.update(packed_entries(batch))
        self._watch(step)

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        """Each key's own last delta, or else its entry in the one partition that has it."""
        ours = {key: unpack_entry(packed) for key, packed in self._emitted.get(keys).items()}
        stored = (
            read_beside_differ(state, partial(state.entries, scope, keys)) for state in self._states
        )
        answers = zip(map(ours.get, keys), *stored, strict=True)
        return [next(filter(None, each), None) for each in answers]

    def segments(self, scope: str) -> Iterator[bytes]:
        for state in self._states:
            yield from segments_beside_differ(state, scope)


class _WatchedPoll(InProcessPoll):
    def __init__(self, begin: Begin, run: DryRun) -> None:
        super().__init__(begin, run)
        self._watch_rows = run.watch_rows

    def send(self, rows: Rows) -> None:
        self._watch_rows(rows)
        super().send(rows)


class ReadOnlyDatabase(Database):
    """Reads from a ledger, or from none, and drops every write."""

    def __init__(self, database: Database | None) -> None:
        self.dialect = database.dialect if database else "sqlite"
        self._database = database

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        if not sql.lstrip().startswith("SELECT"):
            raise StreamsError("a dry run may only read the ledger")
        return self._database.query(sql, *parameters) if self._database else []

    def execute(self, sql: str, *parameters: Any) -> int:
        return 1

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Write nothing."""

    def append(self, table: str, columns: Mapping[str, Column]) -> None:
        """Write nothing."""

    def transaction(self, lock: str) -> AbstractContextManager[None]:
        return nullcontext()

    def lease(self, name: str, seconds: float) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def version(self) -> int:
        raise StreamsError("a dry run migrates nothing")

    def apply_migration(self, script: str, version: int) -> None:
        raise StreamsError("a dry run migrates nothing")


def read_beside_differ(state: StoredState, read: Callable[[], Result]) -> Result:
    """Read a state at whatever checkpoint a running differ has brought it to."""
    for _ in range(_FENCED_TRIES):
        with suppress(Fenced):
            state.load()
            return read()
    raise Unavailable("a differ is too busy with this feed: try again between two polls")


def segments_beside_differ(state: StoredState, scope: str) -> Iterator[bytes]:
    """A scope's segments. All are read first, and each is let go once it has been given."""
    segments = read_beside_differ(state, lambda: list(state.segments_since(scope, 0)))
    segments.reverse()
    while segments:
        yield segments.pop()
