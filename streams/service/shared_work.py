"""Shares a pure function's work with a child process, once there proves to be much of it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from streams.core.errors import StreamsError
from streams.service.deadline import in_thread
from streams.service.processes import Sandbox, cores

SHARED_FROM = 1 << 20
"""How many bytes a process works on alone, before it starts a child."""
_LENT_MAX = 5
_WAITING_MAX = 10
_QUICK_SECONDS = 0.05
_ANSWER_SECONDS = 10
Item = TypeVar("Item")
Result = TypeVar("Result")


class Packed(NamedTuple):
    """Pickles as the list that it holds, several times as fast as that would."""

    texts: list[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (msgspec.msgpack.encode(self.texts),)


def _unpack(packed: bytes) -> Any:
    return msgspec.msgpack.decode(packed)


def shared_map(
    work: Callable[[Item], Result], items: Iterable[Item], weight: Callable[[Item], int]
) -> Iterator[tuple[Item, Result]]:
    """Give each item with its result, in order. What the child does not take is done here.

    An item's `weight` is its bytes, or 0 if it is not to be sent. A few are read ahead, but only
    while they come quickly. If reading them fails, those before the failure still come out.
    """
    waiting: deque[tuple[Item, Future[Result]]] = deque()
    with closing(_Sharing(work)) as sharing:

        def finished(most_left: int) -> Iterator[tuple[Item, Result]]:
            while len(waiting) > most_left or (waiting and waiting[0][1].done()):
                item, answer = waiting.popleft()
                yield item, sharing.result(item, answer)

        try:
            asked_at = time.monotonic()
            for item in items:
                is_quick = time.monotonic() - asked_at < _QUICK_SECONDS
                waiting.append((item, sharing.start(item, weight(item) if is_quick else 0)))
                yield from finished(_WAITING_MAX if is_quick else 0)
                asked_at = time.monotonic()
        except StreamsError:
            yield from finished(0)
            raise
        yield from finished(0)


@cache
def _free_cores() -> threading.Semaphore:
    return threading.Semaphore(cores() - 1)


class _Sharing(Generic[Item, Result]):
    """Decides where each item is done. A child that dies or is silent costs only time."""

    def __init__(self, work: Callable[[Item], Result]) -> None:
        self._work = work
        self._sandbox = Sandbox(forked=True)
        self._weight = 0
        self._started: Future[Result] | None = None
        self._lent: list[Future[Result]] = []
        self._has_failed = False

    def start(self, item: Item, weight: int) -> Future[Result]:
        job = partial(self._work, item)
        self._weight += weight
        self._lent = [answer for answer in self._lent if not answer.done()]
        if weight and self._is_ready and len(self._lent) < _LENT_MAX:
            self._lent.append(self._sandbox.submit(job))
            return self._lent[-1]
        is_due = weight and self._weight > SHARED_FROM and not self._started
        if is_due and _free_cores().acquire(blocking=False):  # this job has it import what it needs
            self._started = in_thread(lambda: self._sandbox.call(job, _ANSWER_SECONDS))
        answer: Future[Result] = Future()
        answer.set_result(job())
        return answer

    def result(self, item: Item, answer: Future[Result]) -> Result:
        try:
            return answer.result(0 if self._has_failed else _ANSWER_SECONDS)
        except (TimeoutError, StreamsError):
            self._has_failed = True
            return self._work(item)

    def close(self) -> None:
        if self._started:
            self._started.add_done_callback(lambda _: self._sandbox.close())
            _free_cores().release()

    @property
    def _is_ready(self) -> bool:
        started = self._started
        return bool(started and started.done() and not (started.exception() or self._has_failed))
