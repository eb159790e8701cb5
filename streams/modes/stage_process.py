"""Gives the differ and the ledger writer of a large feed a process each, and no small one's.

A stage that moves stops in its thread and starts in its process, as it would after any restart.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from streams.core.errors import Unavailable
from streams.core.health import Stage
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service import processes
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline, in_thread
from streams.service.log import log
from streams.service.poll_log import listening, tell_listeners
from streams.stages.poller.poll import PollOptions

LARGE_ROWS = 15_000
_LARGE_SECONDS = 2
SIZING_SECONDS = 10
"""How long the stages of a single poll wait to learn whether it is large."""
_TELL_SECONDS = 0.2
_READY = None, True
"""A stage's `cause` and `started` when it has reached its servers."""


class FeedSize:
    """Watches a poller. Its feed is large once it has read `LARGE_ROWS` in two seconds."""

    def __init__(self) -> None:
        self.is_large = False
        self.is_settled = threading.Event()
        """Set when the feed proves large, or when its stages should wait for that no longer."""
        self._rows, self._since = 0, time.monotonic()

    def add(self, rows: int) -> None:
        if time.monotonic() - self._since > _LARGE_SECONDS:
            self._rows, self._since = 0, time.monotonic()
        self._rows += rows
        if self._rows >= LARGE_ROWS:
            self.is_large = True
            self.is_settled.set()

    def watching(self, options: PollOptions) -> PollOptions:
        """The same options, under which a poll's rows are counted here too."""

        def count(rows: int) -> None:
            self.add(rows)
            if options.progress:
                options.progress(rows)

        return replace(options, progress=count)


class MovingStage:
    """A `Service` that runs in its thread until the feed is large and a process is to be had."""

    def __init__(
        self,
        mode: Mode,
        stage: Stage,
        feed: Feed,
        stop: threading.Event,
        size: FeedSize,
        *,
        rebuild: bool = False,
    ) -> None:
        self._stage, self._feed, self._stop = stage, feed, stop
        self._move = _Move(stop, size)
        self._here = mode.service(stage, feed, self._move, rebuild=rebuild)
        self._work = partial(_serve, type(mode), mode.connections, stage, feed)
        self.backoff = self._here.backoff

    def run(self) -> None:
        try:
            self._here.run()
            if self._move.is_due and not self._stop.is_set():
                self.backoff = Backoff(self._feed.name, self._stage, self._stop)
                self.backoff.retry(self._run_in_child)
        finally:
            self._move.end()

    def _run_in_child(self) -> None:
        with processes.Child(self._work) as child:
            for kind, content in child.messages(self._stop):
                if kind == "error":
                    raise content
                if kind == "poll":
                    tell_listeners(content)
                elif content == _READY:
                    self.backoff.end()
                else:
                    self.backoff.cause, self.backoff.started = content
        if not self._stop.is_set():
            raise Unavailable(f"the {self._stage}'s process has ended, and is started again")


@cache
def _free_processes() -> threading.Semaphore:
    cores = processes.cores()
    return threading.Semaphore(cores if cores > 1 else 0)


class _Move(threading.Event):
    """The signal to stop that a stage in a thread sees: the real one, or that it is to move."""

    def __init__(self, stop: threading.Event, size: FeedSize) -> None:
        super().__init__()
        self.is_due = False
        self._stop, self._size, self._deciding = stop, size, threading.Lock()

    def is_set(self) -> bool:
        with self._deciding:
            if self._size.is_large and not (self.is_due or super().is_set()):
                self.is_due = _free_processes().acquire(blocking=False)
        return self.is_due or self._stop.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set() or self._stop.wait(timeout)

    def end(self) -> None:
        """Let another stage have the process."""
        with self._deciding:
            self.set()
            if self.is_due:
                _free_processes().release()


def _serve(
    mode: Callable[[Connections], Mode],
    connections: Connections,
    stage: Stage,
    feed: Feed,
    tell: Callable[[Any], None],
    stop: threading.Event,
) -> None:
    """Run a stage in a child, and tell the parent what its metrics and its errors need."""

    def tell_state(backoff: Backoff) -> None:
        for _ in Deadline(stop=stop).tries(_TELL_SECONDS):
            tell(("state", (backoff.cause, backoff.started)))

    try:
        service = mode(connections).service(stage, feed, stop, rebuild=False)
        log.info("stage.moved", feed=feed.name, stage=stage, pid=os.getpid())
        in_thread(partial(tell_state, service.backoff))
        with listening(lambda reports: tell(("poll", reports))):
            service.run()
    except Exception as error:
        tell(("error", processes.reportable(error)))
