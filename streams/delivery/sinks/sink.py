"""The protocol of a sink. A new type is a settings table, a file, and a line in `registry`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch


class Refused(StreamsError):
    """The target works, but will not take one of these deltas. The message holds no row's content.

    It is `final` if the same delta cannot fare better on another try.
    """

    def __init__(self, message: str, *, final: bool = True) -> None:
        super().__init__(message)
        self.final = final


class AskedToWait(Unavailable):
    """The target has said when to come back."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


@dataclass(frozen=True)
class SinkContext:
    feed: Feed
    mode: Mode
    deadline: Deadline
    """It expires when the sink must stop."""


class Sink(ABC):
    """Takes a feed's deltas to one target. Its constructor checks settings, and connects nowhere.

    The runner calls `open`, then `deliver` while there is work, then `close`, again and again.
    """

    batch_deltas = 5000
    batch_chars = 16 << 20
    keeps_rows = False
    """Whether the target holds each key's last row, so that it must never get an old one last."""
    needs_every_delta = True
    """If not, a target that starts from nothing is given only the current rows."""

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        """Connect, and return where to go on: `noted`, unless the target knows better."""
        return noted

    @abstractmethod
    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        """Make deltas of one partition durable, or raise. There may be none: `position` moves."""

    @abstractmethod
    def close(self) -> None:
        """Give up connections and locks. It never raises."""
