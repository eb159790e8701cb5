"""Producers that a process's feeds share: each has several threads, and is mostly idle."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.producer import Outgoing, Sender

_USUAL_MAX = 6
_WAIT_SECONDS = 1
_REST_SECONDS = 60


class SenderPool:
    """Grows beyond a few only when none comes free for a second, so no feed waits long."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._changed = threading.Condition()
        self._idle: list[tuple[float, Sender]] = []
        self._lent = 0
        self._users = 0

    def join(self) -> None:
        with self._changed:
            self._users += 1

    def leave(self) -> None:
        """The last user to leave closes the producers."""
        with self._changed:
            self._users -= 1
        self._close_surplus()

    def borrow(self) -> Sender:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._lent < _USUAL_MAX, _WAIT_SECONDS)
            self._lent += 1
            if self._idle:
                return self._idle.pop()[1]
        try:
            return Sender(self._cluster)
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, sender: Sender | None) -> None:
        """Return a producer that has nothing in flight, or None for one that was closed."""
        with self._changed:
            self._lent -= 1
            self._idle += [(time.monotonic(), sender)] if sender else []
            self._changed.notify()
        self._close_surplus()

    def _close_surplus(self) -> None:
        with self._changed:
            since = time.monotonic() - _REST_SECONDS if self._users else float("inf")
            surplus = [sender for at, sender in self._idle if at < since]
            del self._idle[: len(surplus)]
        for sender in surplus:
            sender.close()


class PooledSender:
    """A `Sender` that has a producer to itself only from a `send` to the next `flush`.

    So it waits only for its own messages, and a failure reaches no other feed.
    """

    def __init__(self, pool: SenderPool) -> None:
        self._pool = pool
        self._sender: Sender | None = None
        self._next_offsets: dict[tuple[str, int], int] = {}
        pool.join()

    def send(self, topic: str, messages: Iterable[Outgoing]) -> None:
        self._sender = self._sender or self._pool.borrow()
        self._sender.send(topic, messages)

    def flush(self) -> None:
        if self._sender:
            self._sender.flush()
            self._next_offsets |= self._sender.take_next_offsets()
            sender, self._sender = self._sender, None
            self._pool.give_back(sender)

    def next_offset(self, topic: str, partition: int) -> int:
        return self._next_offsets[topic, partition]

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Only flush at the end: a shared producer has no transactions."""
        yield
        self.flush()

    def close(self) -> None:
        """What was not yet acknowledged is dropped, with its producer."""
        if self._sender:
            self._sender.close()
            self._sender = None
            self._pool.give_back(None)
        self._pool.leave()
