"""Waiting and trying again: pauses that grow, and a stage's retries while a server is away."""

import random
import threading
from collections.abc import Callable

from streams.core.errors import Unavailable
from streams.service.log import log


class Pauses:
    """The waits after failures in a row. Each is twice the last, less a random part."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._last = 0.0

    def next(self) -> float:
        self._last = min(max(self._last * 2, self._first), self._longest)
        return self._last * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._last = 0.0


class Backoff:
    """Waits between a stage's retries. It logs when a server goes away, and when it is back."""

    def __init__(self, feed: str, stage: str, stop: threading.Event) -> None:
        self.cause: str | None = None
        self.feed, self.stage = feed, stage
        self.started = False
        """Whether the stage has reached its servers at least once."""
        self._names = {"feed": feed, "stage": stage}
        self._stop = stop
        self._pauses = Pauses(0.1, 5.0)

    def wait(self, error: Unavailable) -> None:
        if self.cause is None:
            log.warning("stage.waiting", **self._names, reason=str(error))
        self.cause = str(error)
        self._stop.wait(self._pauses.next())

    def end(self) -> None:
        if self.cause is not None:
            log.info("stage.resumed", **self._names)
        self.cause, self.started = None, True
        self._pauses.reset()

    @property
    def ready(self) -> bool:
        return self.started and self.cause is None and not self._stop.is_set()

    def retry(self, session: Callable[[], None]) -> None:
        """Run `session` until it returns, afresh after each failure that may pass."""
        while not self._stop.is_set():
            try:
                return session()
            except Unavailable as error:
                self.wait(error)
