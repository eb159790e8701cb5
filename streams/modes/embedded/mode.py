"""Embedded mode's answers to the `Mode` protocol."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from streams.core.errors import SettingsError
from streams.core.health import Stage
from streams.core.protocol.checkpoint import StoredState
from streams.core.protocol.reader_errors import group_running
from streams.feed.file import Feed
from streams.modes.embedded.consumer_lag import LedgerLag
from streams.modes.embedded.snapshot_log import EmbeddedLog, ensure_epoch
from streams.modes.ledger_reader import LedgerReader
from streams.modes.mode import LagWatch, Mode, Positions, Service
from streams.modes.reader import Reader, Request
from streams.service.deadline import Deadline
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.poller.schedule import poll_once
from streams.stages.poller.snapshot_log import SnapshotLog
from streams.store.db.database import Database
from streams.store.db.sqlite import Sqlite
from streams.store.ledger import epochs
from streams.store.ledger.epochs import Epoch
from streams.store.state.sqlite_state import SqliteState
from streams.store.tables import positions


class EmbeddedMode(Mode):
    name = "embedded"
    stages = ("poller",)

    @property
    def admin(self) -> NoReturn:
        raise SettingsError("this needs a broker: set STREAMS_KAFKA")

    @property
    def has_ledger(self) -> bool:
        return True

    def open_database(self, *, create: bool = False) -> Database:
        return Sqlite(self.connections.home, create=create)

    def open_snapshot_log(self, feed: Feed, database: Database) -> tuple[Epoch, SnapshotLog]:
        return ensure_epoch(database, feed), EmbeddedLog(database)

    def service(self, stage: Stage, feed: Feed, stop: threading.Event, *, rebuild: bool) -> Service:
        raise SettingsError(f"the {stage} runs alone only with a broker: set STREAMS_KAFKA")

    def poll_to_ledger(
        self, poller: Poller, scopes: list[str], options: PollOptions
    ) -> list[Polled]:
        return poll_once(poller, scopes, options)

    def open_states(
        self, database: Database, epoch: Epoch
    ) -> AbstractContextManager[Sequence[StoredState]]:
        return nullcontext([SqliteState(database, place) for place in epoch.places])

    def server_checks(self, feed: Feed, epoch: Epoch | None) -> dict[str, Callable[[], str]]:
        return {}

    def begin_epoch(self, feed: Feed, old: Epoch, database: Database, *, force: bool) -> Epoch:
        new = Epoch(feed=feed.name, number=old.number + 1, key_fields=feed.key)
        return epochs.begin(database, new)

    def holdings(self, epoch: Epoch) -> list[str]:
        return ["the differ's state: which row each key has now"]

    def drop(self, database: Database, epoch: Epoch, deadline: Deadline) -> None:
        SqliteState(database, epoch.place(0)).erase()

    def reader(self, request: Request) -> Reader:
        return LedgerReader(request, self.open_database)

    def lag_watch(self, feed: Feed) -> LagWatch:
        return LedgerLag()

    def remove_group(self, database: Database, epoch: Epoch, group: str) -> bool:
        with positions.running(database, epoch.feed, group) as free:
            if not free:
                raise group_running(group)
            return positions.remove(database, epoch.feed, group)

    def move_group(
        self,
        database: Database,
        epoch: Epoch,
        group: str,
        plan: Callable[[Epoch, Positions], Positions | None],
    ) -> None:
        with positions.running(database, epoch.feed, group) as free:
            if not free:
                raise group_running(group)
            stored = positions.load(database, epoch.feed, group)
            epoch = epochs.required(database, epoch.feed, stored.epoch if stored else None)
            if moved := plan(epoch, {0: stored} if stored else {}):
                positions.save(database, epoch.feed, group, moved[0])
