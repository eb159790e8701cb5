"""Kafka mode's answers to the `Mode` protocol."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.groups import GroupDirectory
from streams.clients.kafka.topics import KINDS, Admin, topic_name
from streams.core.errors import SettingsError
from streams.core.health import STAGES, Stage
from streams.core.protocol.checkpoint import StoredState
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.modes.kafka import administration
from streams.modes.kafka.administration import begin_on_new_topics, move_group, remove_group
from streams.modes.kafka.consumer_lag import KafkaLag
from streams.modes.kafka.reader import TopicReader
from streams.modes.kafka.snapshot_log import KafkaLog
from streams.modes.kafka.wait_for_ledger import poll_to_ledger
from streams.modes.mode import LagWatch, Mode, Positions, Service
from streams.modes.reader import Reader, Request
from streams.service.deadline import Deadline, SharedAnswer
from streams.service.log import log
from streams.stages.differ.stage import DifferStage
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.poller.snapshot_log import SnapshotLog
from streams.stages.writer.stage import LedgerWriter, recall_erasures
from streams.store.db.database import Database
from streams.store.db.postgres import PostgresServer
from streams.store.ledger import life
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.state.redis_state import RedisServer
from streams.store.topology import Topology

_CHECK_SECONDS = 0.5
"""For how long the feeds of a process share one check of Redis."""


class KafkaMode(Mode):
    name = "kafka"
    stages = STAGES

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._lock = threading.Lock()
        self._admin: Admin | None = None
        self._postgres: PostgresServer | None = None
        self._directory: GroupDirectory | None = None
        self._redis_check = SharedAnswer(self._check_redis, _CHECK_SECONDS)

    @property
    def admin(self) -> Admin:
        with self._lock:
            self._admin = self._admin or Admin(Cluster(self.connections))
            return self._admin

    @property
    def has_ledger(self) -> bool:
        return self.connections.database_url is not None

    @property
    def _postgres_server(self) -> PostgresServer:
        with self._lock:
            self._postgres = self._postgres or PostgresServer(self.connections.database_url)
            return self._postgres

    def open_database(self, *, create: bool = False) -> Database:
        return migrated(self._postgres_server.open(), create=create)

    def check_writable(self) -> None:
        self._postgres_server.check_writable()

    def open_redis(self) -> RedisServer:
        return RedisServer(self.connections.redis_url)

    def open_snapshot_log(self, feed: Feed, database: Database) -> tuple[Epoch, SnapshotLog]:
        topology = Topology.ensure(self.admin, database, feed)
        self.admin.adjust(feed)
        self.recall_erasures(database, topology.epoch)
        for risk in self.server_risks(feed):
            log.warning("topics.at_risk", feed=feed.name, reason=risk)
        return topology.epoch, KafkaLog(topology, self.connections)

    def service(self, stage: Stage, feed: Feed, stop: threading.Event, *, rebuild: bool) -> Service:
        if stage == "ledger writer":
            return LedgerWriter(feed, self.admin, self.open_database, stop)
        differ = DifferStage(feed, self.admin, self.open_redis(), self.open_database, stop)
        if rebuild:
            differ.erase_state()
        return differ

    def poll_to_ledger(
        self, poller: Poller, scopes: list[str], options: PollOptions
    ) -> list[Polled]:
        with closing(self.open_redis()) as redis:
            return poll_to_ledger(self, redis, poller, scopes, options)

    @contextmanager
    def open_states(self, database: Database, epoch: Epoch) -> Iterator[Sequence[StoredState]]:
        with closing(self.open_redis()) as redis:
            yield redis.states(epoch)

    def server_checks(self, feed: Feed, epoch: Epoch | None) -> dict[str, Callable[[], str]]:
        def kafka() -> str:
            if epoch:
                Topology(self.admin, epoch).check()
            there = epoch or self.admin.describe(feed.name)
            return "the topics are there" if there else "the first poll will create the topics"

        return {"kafka": kafka, "redis": self._redis_check.get}

    def _check_redis(self) -> str:
        with closing(self.open_redis()) as server:
            server.check()
        return "it evicts nothing"

    def server_risks(self, feed: Feed) -> list[str]:
        return self.admin.risks(feed)

    def recall_erasures(self, database: Database, epoch: Epoch) -> None:
        if life.removal(database, epoch.feed):
            return
        with suppress(SettingsError):  # without the privileges, that is left to the ledger writer
            recall_erasures(self.admin, database, epoch)

    def earlier_ledger(self, feed: str) -> Database | None:
        from streams.modes.kafka.move_feed import embedded_ledger

        return embedded_ledger(self.connections.home, feed)

    def copies(self, feed: Feed) -> dict[str, float | None]:
        names = [topic_name(feed.name, kind) for kind in KINDS if kind != "polls"]
        retention = self.admin.retention(names)
        return {f"the topic {name}": retention.get(name) for name in names} | {
            "Redis's snapshot or append-only file": None,
            "PostgreSQL's dead rows and write-ahead log": None,
        }

    def begin_epoch(self, feed: Feed, old: Epoch, database: Database, *, force: bool) -> Epoch:
        with closing(self.open_redis()) as redis:
            return begin_on_new_topics(feed, old, self.admin, redis, database, force=force)

    def move_feed(self, feed: Feed, reason: str, stop: threading.Event) -> Epoch | None:
        from streams.modes.kafka.move_feed import move_feed

        with closing(self.open_redis()) as redis:
            return move_feed(feed, self, redis, reason, stop)

    def holdings(self, epoch: Epoch) -> list[str]:
        return administration.holdings(epoch.feed)

    def drop(self, database: Database, epoch: Epoch, deadline: Deadline) -> None:
        with closing(self.open_redis()) as redis:
            administration.drop(epoch, self.admin, redis, deadline)

    def reader(self, request: Request) -> Reader:
        return TopicReader(request, self)

    def lag_watch(self, feed: Feed) -> LagWatch:
        admin = self.admin
        with self._lock:
            self._directory = self._directory or GroupDirectory(admin)
        return KafkaLag(admin, self._directory, feed.name)

    def remove_group(self, database: Database, epoch: Epoch, group: str) -> bool:
        return remove_group(self.admin, database, epoch, group)

    def move_group(
        self,
        database: Database,
        epoch: Epoch,
        group: str,
        plan: Callable[[Epoch, Positions], Positions | None],
    ) -> None:
        move_group(self.admin, database, epoch, group, plan)
