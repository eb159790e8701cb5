"""Waiting and trying again: the one loop that does so, and a stage's use of it."""

import random
import threading
from collections.abc import Callable
from typing import TypeVar

from streams.core.errors import Unavailable
from streams.service.deadline import Deadline, Expired
from streams.service.log import log

Result = TypeVar("Result")
Failure = TypeVar("Failure", bound=BaseException)


class Retries:
    """Tries work again after a failure. Each pause is twice the last, less a random part."""

    def __init__(self, first: float, longest: float, deadline: Deadline) -> None:
        self._first, self._longest, self._deadline = first, longest, deadline
        self._last = 0.0

    def run(
        self,
        work: Callable[[], Result],
        errors: type[Failure] | tuple[type[Failure], ...],
        on_failure: Callable[[Failure, float], float],
    ) -> Result:
        """Call `work` until it returns, or raise `Expired` at the deadline.

        `on_failure` is given each of the `errors`, and the pause that is due. It returns the
        seconds to wait, or raises to give up.
        """
        while not self._deadline.expired:
            try:
                return work()
            except errors as error:
                pause = on_failure(error, self.next_pause())
            self._deadline.sleep(pause)
        raise Expired

    def next_pause(self) -> float:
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
        self._retries = Retries(0.1, 5.0, Deadline(stop=stop))

    def wait(self, error: Unavailable) -> None:
        """Wait once, for a caller that has other work between its tries."""
        self._stop.wait(self._note(error, self._retries.next_pause()))

    def _note(self, error: Unavailable, pause: float) -> float:
        if self.cause is None:
            log.warning("stage.waiting", **self._names, reason=str(error))
        self.cause = str(error)
        return pause

    def end(self) -> None:
        if self.cause is not None:
            log.info("stage.resumed", **self._names)
        self.cause, self.started = None, True
        self._retries.reset()

    @property
    def ready(self) -> bool:
        return self.started and self.cause is None and not self._stop.is_set()

    def retry(self, session: Callable[[], None]) -> None:
        """Run `session` until it returns, afresh after each failure that may pass."""
        try:
            self._retries.run(session, Unavailable, self._note)
        except Expired:
            if not self._stop.is_set():  # one of the session's own deadlines
                raise
