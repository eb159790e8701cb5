"""Ends a poll on time, though its source is stuck in a call that nothing can interrupt."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import wraps
from queue import SimpleQueue
from typing import TypeVar
from weakref import WeakKeyDictionary

from streams.core.errors import PollFailed
from streams.service.deadline import Expired
from streams.sources.formats.items import Item, Items, ReadRequest, Source

STUCK_MAX = 32
_CLOSE_SECONDS = 2

_Reader = TypeVar("_Reader", bound=Source)
_Requests = SimpleQueue["Future[Item | None] | None"]
_left_behind: WeakKeyDictionary[Source, list[threading.Thread]] = WeakKeyDictionary()


def detached(
    read: Callable[[_Reader, ReadRequest], Items],
) -> Callable[[_Reader, ReadRequest], Items]:
    """Run a source's `read` in a thread of its own, which reads only when asked for an item.

    At the end of `poll_time`, or at a stop, the poll fails and the thread is left behind.
    Nothing that it reads afterwards is used.
    """

    @wraps(read)
    def read_in_thread(source: _Reader, reading: ReadRequest) -> Items:
        if reading.deadline == math.inf:  # no poll, so there is no time to keep
            yield from read(source, reading)
            return
        stuck = _left_behind.setdefault(source, [])
        stuck[:] = filter(threading.Thread.is_alive, stuck)
        if len(stuck) >= STUCK_MAX:
            raise PollFailed(
                f"{len(stuck)} earlier polls are still stuck in the source: give its calls a "
                "timeout, and restart the poller"
            )
        requests: _Requests = SimpleQueue()
        thread = threading.Thread(
            target=_serve, args=(read(source, reading), requests), name="source", daemon=True
        )
        thread.start()
        deadline = reading.as_deadline
        try:
            while True:
                answer: Future[Item | None] = Future()
                requests.put(answer)
                if (item := deadline.result(answer)) is None:
                    return
                yield item
        except Expired:
            reading.check()
            raise PollFailed("the poll ran out of time") from None
        finally:
            requests.put(None)
            thread.join(0 if deadline.expired else _CLOSE_SECONDS)
            if thread.is_alive():
                stuck.append(thread)

    return read_in_thread


def _serve(items: Items, requests: _Requests) -> None:
    """Answer each request with the next item. Some drivers work in one thread only."""
    with suppress(Exception), closing(items):  # the poll is over if closing fails
        while answer := requests.get():
            try:
                answer.set_result(next(items, None))
            except BaseException as error:
                answer.set_exception(error)
