"""Embedded mode's answers to the `Mode` protocol."""

import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, NoReturn

from streams.core.errors import SettingsError
from streams.core.health import Group, Stage, moment_text
from streams.core.protocol.checkpoint import StoredState
from streams.core.protocol.position import group_running, position_in, replay_of, subscriber_lease
from streams.feed.file import Feed
from streams.modes.mode import LagWatch, Mode, Plan, Service
from streams.modes.reader import LedgerReader, Reader, Request
from streams.service.deadline import Deadline
from streams.store import erasing
from streams.store.db.database import AT_PARTITION, Database
from streams.store.db.sqlite import FILE_NAME, Sqlite
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.state.sqlite_state import SqliteState
from streams.store.tables import positions

if TYPE_CHECKING:  # so that a reader does not import the stages
    from streams.stages.poller.poll import Polled, PollOptions
    from streams.stages.poller.poller import Poller
    from streams.stages.poller.snapshot_log import SnapshotLog


class LedgerLag:
    """Measures the lag of embedded mode's groups. Only one with lag is asked whether it runs."""

    def read(self, database: Database | None, epoch: Epoch | None, window: float) -> list[Group]:
        sql = "SELECT subscriber, record FROM group_positions WHERE feed = ? ORDER BY subscriber"
        if not (database and epoch and (notes := database.query(sql, epoch.feed))):
            return []
        now, partition, groups = time.time(), epoch.partition_id(0), []
        head = entries.head(database, partition).seq
        sql = f"""SELECT seq FROM polls WHERE {AT_PARTITION} AND finished_at <= ?
            ORDER BY next_offset DESC LIMIT 1"""
        earlier = database.query(sql, *partition.columns, moment_text(now - window))
        for name, note in notes:
            position = position_in(note)
            seq = position.seq if position and position.epoch == epoch.number else 0
            lag = entries.lag_of(database, partition, seq, head, now)
            lag.arriving = (head - (earlier[0][0] if earlier else 0)) / window
            lag.replay_to = replay_of(note, epoch.number)
            lease = subscriber_lease(epoch.feed, name)
            members = int(database.is_leased(lease)) if lag.messages else None
            groups.append(Group(name=name, role="subscriber", members=members, partitions=[lag]))
        return groups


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
        with ExitStack() as stack:
            database = stack.enter_context(
                migrated(Sqlite(self.connections.home, create=create), create=create)
            )
            erasing.recall_every_filed(database, self.connections.home)
            stack.pop_all()
        return database

    def recall_erasures(self, database: Database, epoch: Epoch) -> None:
        erasing.recall_filed(database, self.connections.home, epoch.feed)

    def server_risks(self, feed: Feed) -> list[str]:
        home = self.connections.home.absolute()
        if not ((home / FILE_NAME).exists() and home.stat().st_mode & 0o077):
            return []
        step = shlex.join(["chmod", "-R", "go-rwx", str(home)])
        return [f"other users of this machine can read the home, which has every row: {step}"]

    def open_snapshot_log(self, feed: Feed, database: Database) -> tuple[Epoch, "SnapshotLog"]:
        from streams.modes.embedded.snapshot_log import EmbeddedLog, ensure_epoch

        return ensure_epoch(database, feed), EmbeddedLog(database)

    def service(self, stage: Stage, feed: Feed, stop: threading.Event, *, rebuild: bool) -> Service:
        raise SettingsError(f"the {stage} runs alone only with a broker: set STREAMS_KAFKA")

    def poll_to_ledger(
        self, poller: "Poller", scopes: list[str], options: "PollOptions"
    ) -> list["Polled"]:
        from streams.stages.poller.schedule import poll_once

        return poll_once(poller, scopes, options)

    def open_states(
        self, database: Database, epoch: Epoch
    ) -> AbstractContextManager[Sequence[StoredState]]:
        return nullcontext([SqliteState(database, partition) for partition in epoch.partition_ids])

    def server_checks(self, feed: Feed, epoch: Epoch | None) -> dict[str, Callable[[], str]]:
        return {}

    def begin_epoch(self, feed: Feed, old: Epoch, database: Database, *, force: bool) -> Epoch:
        new = Epoch(feed=feed.name, number=old.number + 1, key_fields=feed.key)
        return epochs.begin(database, new)

    def holdings(self, epoch: Epoch) -> list[str]:
        return ["the differ's state: which row each key has now"]

    def drop(self, database: Database, epoch: Epoch, deadline: Deadline) -> None:
        SqliteState(database, epoch.partition_id(0)).erase()

    def reader(self, request: Request) -> Reader:
        return LedgerReader(request, self.open_database)

    def lag_watch(self, feed: Feed) -> LagWatch:
        return LedgerLag()

    def remove_group(self, database: Database, epoch: Epoch, group: str) -> bool:
        with positions.running(database, epoch.feed, group) as free:
            if not free:
                raise group_running(group)
            return positions.remove(database, epoch.feed, group)

    def move_group(self, database: Database, epoch: Epoch, group: str, plan: Plan) -> None:
        with positions.running(database, epoch.feed, group) as free:
            if not free:
                raise group_running(group)
            stored = positions.load(database, epoch.feed, group).get(0)
            epoch = epochs.required(database, epoch.feed, stored.epoch if stored else None)
            if moved := plan(epoch, {0: stored} if stored else {}):
                positions.save(database, epoch.feed, group, moved)
