"""A differ in the poller's own process: embedded mode's, and that of every dry run."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from streams.core.protocol.checkpoint import Checkpoint, State, Step
from streams.core.protocol.digests import DICT_KEYS_MAX, live_keys
from streams.core.protocol.messages import (
    Approved,
    Begin,
    End,
    Ending,
    Forecast,
    Input,
    Marker,
    Rows,
)
from streams.core.protocol.records import PartitionId, Report
from streams.service.deadline import Background, Deadline
from streams.stages.differ.differ import Differ

_PAGE_ROWS = 200

_THREAD_ROWS_MIN = 500
"""A smaller poll is not worth a thread."""
_GATHERED_ROWS, _GATHERED_BYTES = 40_000, 16 << 20
_LINGER_SECONDS = 0.08


class PollStore(Protocol):
    """Where the steps of one poll go."""

    @property
    def state(self) -> State: ...

    def transaction(self) -> AbstractContextManager[Checkpoint]:
        """Hold the state still for one step, and give its checkpoint."""

    def write(self, step: Step, unfinished: Report | None) -> None:
        """Make the step's effects. `unfinished` is the poll's report if it gets no further."""

    def dry_run(self, watch: Callable[[Step], None]) -> "PollStore":
        """A store over the same state, whose steps are only watched."""


class _Gatherer:
    """Joins the blocks that arrive while a step is written, or within a moment, into the next.

    Each commit rewrites much of the ledger's index of keys, so a long poll should make few.
    """

    def __init__(self, handle: Callable[[Rows], None]) -> None:
        self._handle = handle
        self._changed = threading.Condition()
        self._rows: Rows | None = None
        self._bytes = 0
        self._is_working = self._is_flushing = False

    def add(self, rows: Rows, background: Background) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_working and self._is_full()))
            if not self._is_working:
                background.submit(self._work)  # which raises the last job's error
                self._is_working = True
            self._rows = self._rows or rows.only([])
            self._rows.extend(rows)
            self._bytes += sum(map(len, rows.contents))
            if self._is_full():
                self._changed.notify_all()

    def flush(self, background: Background) -> None:
        with self._changed:
            self._is_flushing = True
            self._changed.notify_all()
        background.wait()
        self._is_flushing = False

    def _is_full(self) -> bool:
        count = len(self._rows.keys) if self._rows else 0
        return count >= _GATHERED_ROWS or self._bytes >= _GATHERED_BYTES

    def _work(self) -> None:
        try:
            while rows := self._take():
                self._handle(rows)
        except BaseException:
            with self._changed:
                self._rows, self._bytes, self._is_working = None, 0, False
                self._changed.notify_all()
            raise

    def _take(self) -> Rows | None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_flushing or self._is_full(), _LINGER_SECONDS)
            rows, self._rows, self._bytes = self._rows, None, 0
            self._is_working = rows is not None
            self._changed.notify_all()
            return rows


class InProcessPoll:
    """A `PollWriter` that hands one poll straight to a differ, on a single partition.

    Each step is a transaction of its own, so a long run of deletes holds up no other writer.
    Polls of other scopes may take their steps in between.
    """

    def __init__(
        self,
        begin: Begin,
        store: PollStore,
        dict_keys_max: int = DICT_KEYS_MAX,
        background: Background | None = None,
    ) -> None:
        """With `background`, blocks are compared and written there while the next ones are read."""
        self._background = background
        self._begin = begin
        self._store = store
        partition = PartitionId(begin.feed, begin.epoch, 0)
        self._differ = Differ(partition, store.state, Checkpoint(), dict_keys_max)
        self._rows = 0
        self._gatherer = _Gatherer(self._handle_rows)
        self._clock_offset = time.time() - time.monotonic()
        self._mark(begin)

    def send(self, rows: Rows) -> None:
        self._rows += len(rows.keys)
        if self._background and self._rows >= _THREAD_ROWS_MIN:
            self._gatherer.add(rows, self._background)
        elif rows.keys:
            self._handle_rows(rows)

    def flush(self) -> None:
        if self._background:
            self._gatherer.flush(self._background)

    def approve(self, keys: list[bytes]) -> None:
        self.flush()
        self._handle(lambda offset: Approved(self._begin.poll_id, keys, offset))

    def dry_run(
        self, watch: Callable[[Step], None], deadline: Deadline
    ) -> AbstractContextManager["InProcessPoll"]:
        self.flush()
        return nullcontext(InProcessPoll(self._begin, self._store.dry_run(watch)))

    def end(
        self,
        outcome: Ending,
        deletes_allowed: bool,
        reason: str | None,
        unchanged: int = 0,
        forecast: Forecast | None = None,
    ) -> None:
        self._mark(
            End(
                poll_id=self._begin.poll_id,
                rows=self._rows + unchanged,
                outcome=outcome,
                deletes_allowed=deletes_allowed,
                reason=reason,
                forecast=forecast,
            )
        )

    def live_keys(self) -> Iterator[list[bytes]]:
        self.flush()
        return live_keys(self._store.state.segments(self._begin.scope))

    def known_rows(self, keys: Iterable[bytes]) -> Iterator[dict[bytes, bytes]]:
        keys = iter(keys)
        while page := list(islice(keys, _PAGE_ROWS)):
            entries = zip(page, self._store.state.entries(self._begin.scope, page), strict=True)
            yield {key: entry.row for key, entry in entries if entry and entry.row}

    def _handle_rows(self, rows: Rows) -> None:
        self._handle(lambda offset: dataclasses.replace(rows, offset=offset))

    def _mark(self, message: Begin | End) -> None:
        self.flush()
        self._handle(lambda offset: Marker(message, offset, self._now_ms()))

    def _now_ms(self) -> int:
        """The time, unaffected by a clock that is set while the poll runs."""
        return round((self._clock_offset + time.monotonic()) * 1000)

    def _handle(self, placed_at: Callable[[int], Input]) -> None:
        """Give the input the next free offset, and write its steps."""
        with self._store.transaction() as stored:
            self._differ.continue_from(stored)
            steps = self._differ.steps([placed_at(stored.offset)])
            more = self._write(next(steps), stored.offset + 1)
        while more:
            with self._store.transaction() as stored:
                self._differ.continue_from(replace(self._differ.checkpoint, seq=stored.seq))
                more = self._write(next(steps), stored.offset)

    def _write(self, step: Step, free_offset: int) -> bool:
        """Write a step. Returns whether more follow, as among the deletes of an end marker."""
        more = step.checkpoint.offset < free_offset and not step.report
        step.checkpoint = replace(step.checkpoint, offset=max(step.checkpoint.offset, free_offset))
        self._store.write(step, self._differ.unfinished(self._begin.poll_id, self._now_ms()))
        return more
