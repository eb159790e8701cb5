"""How a poll reaches the differ: the one thing in which the two modes' pollers differ."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from streams.core.protocol.checkpoint import Step
from streams.core.protocol.messages import Begin, Ending, Forecast, Rows
from streams.service.deadline import Deadline


class KnownKeys(Protocol):
    def live_keys(self) -> Iterator[list[bytes]]:
        """The scope's keys in the differ's state at the begin marker, or `Unavailable`."""


class Rehearser(KnownKeys, Protocol):
    """A dry run of one poll."""

    def send(self, rows: Rows) -> None: ...

    def known_rows(self, keys: Iterable[bytes]) -> Iterator[dict[bytes, bytes]]:
        """The last row of each of these keys that is live, in pages."""


class PollWriter(KnownKeys, Protocol):
    """One poll, whose begin marker is acknowledged."""

    def send(self, rows: Rows) -> None:
        """The rows are the writer's from now on: read them, but do not change them."""

    def flush(self) -> None:
        """Wait until all that was sent is acknowledged."""

    def approve(self, keys: list[bytes]) -> None:
        """Let the poll delete those of these keys that it lacks, whatever its end marker says."""

    def dry_run(
        self, watch: Callable[[Step], None], deadline: Deadline
    ) -> AbstractContextManager[Rehearser]:
        """A second writer, whose steps are only watched. It raises `Unavailable` if the differ's
        state does not reach the begin marker in time."""

    def end(
        self,
        outcome: Ending,
        deletes_allowed: bool,
        reason: str | None,
        unchanged: int = 0,
        forecast: Forecast | None = None,
    ) -> None:
        """Flush, and only then write the end marker. `unchanged` rows were not even read.

        A snapshot that may not delete, and gives no `reason`, says nothing of the keys it lacks.
        """


class SnapshotLog(Protocol):
    takes_fingerprints: bool
    """Whether the differ is in this process, so that one pass over the rows can serve it too."""

    def open(self, begin: Begin) -> AbstractContextManager[PollWriter]: ...

    def close(self) -> None: ...
