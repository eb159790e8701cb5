"""Several feeds watched at once, so that a dead server's wait is not paid for each in turn."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from streams.connections import Connections
from streams.feed import Feed
from streams.monitor.facts import Status
from streams.monitor.watcher import Watcher

_THREADS_MAX = 8


def examine(feeds: Sequence[Feed], connections: Connections, stop: threading.Event) -> list[Status]:
    with ThreadPoolExecutor(_THREADS_MAX) as pool:
        return list(pool.map(lambda feed: Watcher(feed, connections).examine(stop), feeds))


def rounds(
    feeds: Sequence[Feed], connections: Connections, pause: float, stop: threading.Event
) -> Iterator[list[Status]]:
    watchers = [Watcher(feed, connections) for feed in feeds]
    with ThreadPoolExecutor(_THREADS_MAX) as pool:
        while not stop.is_set():
            yield list(pool.map(Watcher.look, watchers))
            stop.wait(pause)
