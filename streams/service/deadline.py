"""The one way to wait: until a time, or until the process is told to stop. Threads stop
together.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Generic, Self, TypeVar

from streams.core.errors import StreamsError, Unavailable
from streams.core.rows.instants import time_text

T = TypeVar("T")
_LOOK_SECONDS = 0.1
STOP_SECONDS = 25


def now_text() -> str:
    """Return the time of day, as we store it."""
    return time_text(datetime.now(UTC))


class Expired(Exception):
    """A deadline passed, or a stop came, during a wait. The caller says what that means."""


@dataclass(frozen=True)
class Deadline:
    """When a wait must end: at a time by `time.monotonic()`, or as soon as `stop` is set."""

    at: float = math.inf
    stop: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def after(cls, seconds: float, stop: threading.Event | None = None) -> Self:
        return cls(time.monotonic() + seconds, stop or threading.Event())

    def within(self, seconds: float) -> Self:
        """This deadline, or one `seconds` from now if that is sooner."""
        return type(self)(min(self.at, time.monotonic() + seconds), self.stop)

    @property
    def stopped(self) -> bool:
        return self.stop.is_set()

    @property
    def expired(self) -> bool:
        return self.stopped or time.monotonic() >= self.at

    @property
    def seconds_left(self) -> float:
        """The time left, never zero, which many clients take for "no timeout"."""
        return max(self.at - time.monotonic(), 0.001)

    def sleep(self, seconds: float) -> bool:
        """Wait `seconds`, or until the deadline expires. Returns whether time is left."""
        self.stop.wait(min(seconds, self.seconds_left, threading.TIMEOUT_MAX))
        return not self.expired

    def tries(self, pause: float) -> Iterator[None]:
        """Yield at once, then after each pause, until the deadline expires."""
        yield
        while not self.expired:
            self.sleep(pause)
            if not self.stopped:
                yield

    def until(self, condition: Callable[[], object], pause: float) -> bool:
        """Wait for `condition` to hold. Returns whether it did."""
        return any(condition() for _ in self.tries(pause))

    def result(self, future: "futures.Future[T]") -> T:
        """Wait for a future's result, or raise `Expired`."""
        while not future.done():
            with suppress(TimeoutError):
                future.exception(min(_LOOK_SECONDS, self.seconds_left))
            if self.expired and not future.done():
                raise Expired
        return future.result()

    def call(self, work: Callable[[], T]) -> T:
        """Run what cannot be interrupted in a thread, which is left behind on `Expired`."""
        return self.result(in_thread(work))

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call `interrupt` once, from another thread, if the deadline expires inside the block.

        It must not block, and should make the block's work fail: by shutting a socket, say. It
        is never called after the block has ended.
        """
        watch = _watchdog.add(self, interrupt)
        try:
            yield
        finally:
            _watchdog.remove(watch)


def cut_socket(descriptor: int) -> None:
    """Make every wait on a socket fail, and leave its closing to its owner."""
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def in_thread(work: Callable[[], T]) -> "futures.Future[T]":
    """Start `work` in a thread that does not keep the process alive."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="blocking call", daemon=True).start()
    return future


class SharedAnswer(Generic[T]):
    """A server's answer that all of a process's threads share, and that is asked for again once
    it is `seconds` old."""

    def __init__(self, ask: Callable[[], T], seconds: float) -> None:
        self._ask = ask
        self._seconds = seconds
        self._lock = threading.Lock()
        self._answer: tuple[float, T] | None = None
        self._failure = -math.inf, ""

    def get(self) -> T:
        asked_at = time.monotonic()
        with self._lock:
            if self._failure[0] > asked_at:  # so that the threads do not sit out an outage in turns
                raise Unavailable(self._failure[1])
            if self._answer is None or asked_at > self._answer[0] + self._seconds:
                try:
                    answer = self._ask()
                except Unavailable as error:
                    self._failure = time.monotonic(), str(error)
                    raise
                self._answer = time.monotonic(), answer
            return self._answer[1]


class _Watchdog:
    """The one thread behind `Deadline.interrupting`. It ends when nothing is watched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[object, tuple[Deadline, Callable[[], object]]] = {}
        self._thread: threading.Thread | None = None

    def add(self, deadline: Deadline, interrupt: Callable[[], object]) -> object:
        watch = object()
        with self._lock:
            self._watched[watch] = deadline, interrupt
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="deadlines", daemon=True)
                self._thread.start()
        return watch

    def remove(self, watch: object) -> None:
        with self._lock:
            self._watched.pop(watch, None)

    def _run(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                for watch, (deadline, interrupt) in list(self._watched.items()):
                    if deadline.expired:
                        del self._watched[watch]
                        with suppress(Exception):  # what it interrupts may be closed already
                            interrupt()
                if not self._watched:
                    self._thread = None
                    return


_watchdog = _Watchdog()


class ThreadGroup:
    """Some stages in threads. The first that fails stops the others, and its error is raised."""

    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._run, args=(work,), name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._errors.append(error)
            self.stop.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        late = join_all(self._threads)
        if error := next(iter(self._errors), late):
            raise error


def join_all(threads: list[threading.Thread]) -> StreamsError | None:
    """Wait for threads that were told to stop. Gives the error to raise if some are too late."""
    deadline = Deadline.after(STOP_SECONDS)
    for thread in threads:
        thread.join(deadline.seconds_left)
    late = ", ".join(thread.name for thread in threads if thread.is_alive())
    return StreamsError(f"{late} did not stop within {STOP_SECONDS} s") if late else None


class Background:
    """Runs one job at a time in a thread, so that the caller can prepare the next meanwhile."""

    def __init__(self) -> None:
        self._job: futures.Future[object] | None = None

    def submit(self, job: Callable[[], object]) -> None:
        """Start a job once the one before it has ended. If that one failed, raise its error."""
        self.wait()
        self._job = in_thread(job)

    def wait(self) -> None:
        """Wait for the last job to end, and raise its error."""
        self.drain()
        job, self._job = self._job, None
        if job:
            job.result()

    def drain(self) -> None:
        """Wait for the last job to end, and leave its error for `wait`."""
        futures.wait([self._job] if self._job else [])
