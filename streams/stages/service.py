"""How stages run: each in a thread, through outages, until they are told to stop."""

import random
import threading
from collections.abc import Callable
from typing import Self

from streams.core.errors import StreamsError, Unavailable
from streams.log import log

BACKOFF_SECONDS_MAX = 5.0
_STOP_SECONDS = 25


class Outage:
    """One stage's patience. It speaks once when a server goes away, and once when it is back."""

    def __init__(self, feed: str, stage: str, stop: threading.Event) -> None:
        self.cause: str | None = None
        self.feed, self.stage = feed, stage
        self.started = False
        """Whether the stage has reached its servers at least once."""
        self._names = {"feed": feed, "stage": stage}
        self._stop = stop
        self._backoff = 0.0

    def wait(self, error: Unavailable) -> None:
        if self.cause is None:
            log.warning("stage.waiting", **self._names, reason=str(error))
        self.cause = str(error)
        self._backoff = min(max(self._backoff * 2, 0.1), BACKOFF_SECONDS_MAX)
        self._stop.wait(self._backoff * random.uniform(0.5, 1))

    def end(self) -> None:
        if self.cause is not None:
            log.info("stage.resumed", **self._names)
        self.cause, self._backoff, self.started = None, 0.0, True

    @property
    def ready(self) -> bool:
        return self.started and self.cause is None and not self._stop.is_set()

    def outlast(self, session: Callable[[], None]) -> None:
        """Run `session` until it returns, afresh after each failure that may pass."""
        while not self._stop.is_set():
            try:
                return session()
            except Unavailable as error:
                self.wait(error)


class Crew:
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
        for thread in self._threads:
            thread.join(_STOP_SECONDS)
        if self._errors:
            raise self._errors[0]
        if late := [thread.name for thread in self._threads if thread.is_alive()]:
            raise StreamsError(f"{', '.join(late)} did not stop within {_STOP_SECONDS} s")
