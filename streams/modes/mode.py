"""All that differs between embedded mode and Kafka mode."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from streams.core.errors import SettingsError
from streams.core.health import Group, Stage
from streams.core.protocol.checkpoint import StoredState
from streams.core.protocol.position import ReaderPosition
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.modes.reader import Reader, Request
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline
from streams.store.db.database import Database, NoLedger
from streams.store.ledger.epochs import Epoch

if TYPE_CHECKING:
    from streams.clients.kafka.topics import Admin
    from streams.stages.poller.poll import Polled, PollOptions
    from streams.stages.poller.poller import Poller
    from streams.stages.poller.snapshot_log import SnapshotLog

Positions = Mapping[int, ReaderPosition]
"""A subscriber's position on each partition."""
Plan = Callable[[Epoch, Positions], Positions | None]
"""Gives a group's new positions from its stored ones, or None to leave them."""


class Service(Protocol):
    """A stage that runs by itself until it is stopped."""

    backoff: Backoff

    def run(self) -> None: ...


class LagWatch(Protocol):
    def read(self, database: Database | None, epoch: Epoch | None, window: float) -> list[Group]:
        """The feed's consumers and their lag. Rates of arrival are over `window` seconds."""


class Mode(ABC):
    """Get one from `choose_mode`, once, and pass it on. It is safe to share between threads."""

    name: str
    stages: tuple[Stage, ...]
    """The stages that run as services. The poller does the work of any other."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections

    @property
    @abstractmethod
    def admin(self) -> "Admin":
        """The brokers' admin client. Raises `SettingsError` if there are no brokers."""

    @property
    @abstractmethod
    def has_ledger(self) -> bool:
        """Whether the ledger's place is known. A subscriber may have been given a broker alone."""

    @abstractmethod
    def open_database(self, *, create: bool = False) -> Database:
        """Open the ledger. With `create`, what is missing is created or migrated."""

    def open_existing(self) -> Database | None:
        """Open the ledger, or return None if nothing has set it up yet."""
        try:
            return self.open_database()
        except NoLedger:
            return None

    def check_writable(self) -> None:  # noqa: B027
        """Refuse a ledger's server that only readers could use. It writes nothing."""

    @abstractmethod
    def open_snapshot_log(self, feed: Feed, database: Database) -> tuple[Epoch, "SnapshotLog"]:
        """The feed's epoch, begun if it has none, and where its poller writes."""

    @abstractmethod
    def service(self, stage: Stage, feed: Feed, stop: threading.Event, *, rebuild: bool) -> Service:
        """One of `stages` other than the poller. With `rebuild`, a differ drops its state first."""

    @abstractmethod
    def poll_to_ledger(
        self, poller: "Poller", scopes: list[str], options: "PollOptions"
    ) -> list["Polled"]:
        """Poll each scope once, and return when the results are in the ledger."""

    @abstractmethod
    def open_states(
        self, database: Database, epoch: Epoch
    ) -> AbstractContextManager[Sequence[StoredState]]:
        """The differ's state for each partition, to read."""

    @abstractmethod
    def server_checks(self, feed: Feed, epoch: Epoch | None) -> dict[str, Callable[[], str]]:
        """A check for each server beside the ledger, which says what it found or raises."""

    def server_risks(self, feed: Feed) -> list[str]:
        """The settings that could lose or expose the feed's data. Raises for those that will."""
        return []

    @abstractmethod
    def recall_erasures(self, database: Database, epoch: Epoch) -> None:
        """Bring the ledger level with the record of erasures that outlasts its restore."""

    def earlier_ledger(self, feed: str) -> Database | None:
        """Open the embedded ledger that the feed was moved from, if it is in our home."""
        return None

    def copies(self, feed: Feed) -> dict[str, float | None]:
        """Where the servers still have rows after an erasure, and for how many seconds if known."""
        return {}

    @abstractmethod
    def begin_epoch(self, feed: Feed, old: Epoch, database: Database, *, force: bool) -> Epoch:
        """Begin the epoch after `old`. With `force`, polls that are on their way are given up."""

    def move_feed(self, feed: Feed, reason: str, stop: threading.Event) -> Epoch | None:
        """Begin an epoch that continues the feed on new topics. None if it has them already."""
        raise SettingsError(
            "a feed moves to Kafka: set STREAMS_KAFKA, STREAMS_REDIS_URL and STREAMS_DATABASE_URL"
        )

    @abstractmethod
    def holdings(self, epoch: Epoch) -> list[str]:
        """Name what the feed has outside its ledger, which `drop` would remove."""

    @abstractmethod
    def drop(self, database: Database, epoch: Epoch, deadline: Deadline) -> None:
        """Remove the holdings of a feed whose stages have been told to stop."""

    @abstractmethod
    def reader(self, request: Request) -> Reader:
        """A reader of the feed's deltas."""

    @abstractmethod
    def lag_watch(self, feed: Feed) -> LagWatch:
        """What measures the lag of the feed's consumers. Keep it from one look to the next."""

    @abstractmethod
    def remove_group(self, database: Database, epoch: Epoch, group: str) -> bool:
        """Forget a stopped group's positions. Returns whether it had any."""

    @abstractmethod
    def move_group(self, database: Database, epoch: Epoch, group: str, plan: Plan) -> None:
        """Store what `plan` makes of a stopped group's positions, unless that is None."""
