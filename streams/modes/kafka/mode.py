"""Kafka mode's answers to the `Mode` protocol."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from streams.clients.kafka import groups
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition
from streams.clients.kafka.groups import GroupDirectory
from streams.clients.kafka.topics import KINDS, Admin, may_be_same, topic_name
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.health import STAGES, Stage
from streams.core.protocol.position import ReaderPosition, safe_offset, stage_groups
from streams.core.protocol.records import Report
from streams.core.protocol.summary import by_poll, is_whole
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.modes.kafka.consumer_lag import KafkaLag
from streams.modes.kafka.reader import TopicReader
from streams.modes.kafka.snapshot_log import KafkaLog
from streams.modes.mode import LagWatch, Mode, Plan, Service
from streams.modes.reader import Reader, Request
from streams.modes.stage_process import LARGE_ROWS, SIZING_SECONDS, FeedSize, MovingStage
from streams.service.deadline import Deadline, SharedAnswer, ThreadGroup
from streams.service.log import log
from streams.service.processes import cores
from streams.stages.differ.stage import DifferStage
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.poller.schedule import poll_once
from streams.stages.poller.snapshot_log import SnapshotLog
from streams.stages.writer.stage import LedgerWriter, recall_erasures
from streams.store.db.database import Database
from streams.store.db.postgres import PostgresServer
from streams.store.ledger import entries, epochs, life, polls
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.state.redis_state import RedisServer, RedisState
from streams.store.tables import positions, quarantine
from streams.store.tables.scopes import ScopeRecord
from streams.store.topology import Topology, epoch_of, refuse_other_cluster

_LOOK_SECONDS = 0.25
_CHECK_SECONDS = 0.5
"""For how long the feeds of a process share one check of Redis."""
STALL_SECONDS = 60
_STAGES: tuple[Stage, ...] = ("differ", "ledger writer")
_QUARANTINE_SECONDS = 5
_PAUSE_SECONDS, _PAUSE_SECONDS_MAX = 0.01, 0.25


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
    def open_states(self, database: Database, epoch: Epoch) -> Iterator[list[RedisState]]:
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
        admin = self.admin
        refuse_other_cluster(admin, old)
        for group in stage_groups(feed.name):
            if groups.any_running(admin, group):
                raise StreamsError(f"the group {group} is running: stop the feed's stages first")
        name = topic_name(feed.name, "snapshots")
        snapshots = admin.topic(name)
        same = snapshots is not None and may_be_same(snapshots.id, old.topic_id("snapshots"))
        with self.open_states(database, old) as states:
            for partition, state in zip(old.partition_ids, states, strict=True):
                at, end = state.load(), admin.bounds(name, partition.number)[1] if same else 0
                behind = at.offset < end or entries.head(database, partition).seq < at.seq
                if behind and not force:
                    raise StreamsError(
                        f"partition {partition.number} of {feed.name} has polls that are not in "
                        "the ledger yet. Run the differ and the ledger writer with the old "
                        "settings until they are, or give them up with --force"
                    )
            admin.delete(feed.name)
            topics = admin.create(feed, feed.topics.partitions or old.partitions)
            new = epochs.begin(database, epoch_of(feed, old.number + 1, topics, admin))
            for state in states:
                state.erase()
        return new

    def move_feed(self, feed: Feed, reason: str, stop: threading.Event) -> Epoch | None:
        from streams.modes.kafka.move_feed import move_feed

        with closing(self.open_redis()) as redis:
            return move_feed(feed, self, redis, reason, stop)

    def holdings(self, epoch: Epoch) -> list[str]:
        return [
            *(f"the topic {topic_name(epoch.feed, kind)}" for kind in KINDS),
            *(f"the consumer group {group}" for group in stage_groups(epoch.feed)),
            "the differ's state in Redis",
        ]

    def drop(self, database: Database, epoch: Epoch, deadline: Deadline) -> None:
        admin, stages = self.admin, stage_groups(epoch.feed)
        with self.open_states(database, epoch) as states:  # first, so that wrong settings show
            if not deadline.until(lambda: not groups.any_running(admin, *stages), _LOOK_SECONDS):
                raise StreamsError(
                    f"a differ or ledger writer of {epoch.feed} still runs: stop it, and run this "
                    "again"
                )
            for kind, topic in admin.describe(epoch.feed).items():
                if not may_be_same(topic.id, epoch.topic_id(kind)):
                    raise StreamsError(
                        f"{topic_name(epoch.feed, kind)} is not the topic that this feed made, so "
                        "nothing was dropped: check STREAMS_KAFKA"
                    )
            groups.delete(admin, stages)
            admin.delete(epoch.feed)
            for state in states:
                state.erase()

    def reader(self, request: Request) -> Reader:
        return TopicReader(request, self)

    def lag_watch(self, feed: Feed) -> LagWatch:
        admin = self.admin
        with self._lock:
            self._directory = self._directory or GroupDirectory(admin)
        return KafkaLag(admin, self._directory, feed.name)

    def remove_group(self, database: Database, epoch: Epoch, group: str) -> bool:
        groups.refuse_running(self.admin, group)
        had_offsets = groups.forget(self.admin, group, topic_name(epoch.feed, "deltas"))
        return positions.remove(database, epoch.feed, group) or had_offsets

    def move_group(self, database: Database, epoch: Epoch, group: str, plan: Plan) -> None:
        admin = self.admin
        Topology(admin, epoch).check()
        groups.refuse_running(admin, group)
        partitions = KafkaPartition.all_of(topic_name(epoch.feed, "deltas"), epoch.partitions)
        copies = positions.load(database, epoch.feed, group)
        stored = {number: at for number, at in copies.items() if at.epoch == epoch.number}
        committed = groups.committed(admin, {group: partitions}, strict=True)[group]
        for (_, number), at in committed.items():
            if at.note:
                stored[number] = ReaderPosition.parse(at.note, group)
            else:  # Kafka's own tool has reset the group, and dropped our note
                last = entries.head(database, epoch.partition_id(number)).seq
                stored[number] = ReaderPosition.first(epoch.number, last)
        if moved := plan(epoch, stored):
            offsets = {
                partitions[n]: CommittedOffset(safe_offset(at.seq), at.text)
                for n, at in moved.items()
            }
            groups.commit(admin, group, offsets)
            positions.save(database, epoch.feed, group, moved)


def poll_to_ledger(
    mode: Mode, redis: RedisServer, poller: Poller, scopes: list[str], options: PollOptions
) -> list[Polled]:
    """Poll, and wait for the ledger. Both stages share their groups with any running services."""
    done, size = threading.Event(), FeedSize()
    stages = {stage: MovingStage(mode, stage, poller.feed, done, size) for stage in _STAGES}
    last = ScopeRecord(poller.database, poller.epoch, scopes[0]).read() if scopes else None
    if last and last.rows >= LARGE_ROWS:  # so the stages join their groups while the source is read
        size.add(last.rows)

    def run(stage: MovingStage) -> None:
        size.is_settled.wait(SIZING_SECONDS if cores() > 1 else 0)  # a move would cost a rebalance
        stage.run()

    with ThreadGroup(done) as threads:
        redis.check()
        if isinstance(poller.snapshot_log, KafkaLog):
            poller.snapshot_log.needs_differ = size.is_settled
        for name, stage in stages.items():
            threads.start(f"the {name}", partial(run, stage))
        try:
            polled = poll_once(poller, scopes, size.watching(options))
        finally:
            size.is_settled.set()
        arrival = _Arrival(poller, redis, [poll.poll_id for poll in polled])
        began = time.monotonic()
        while not done.is_set() and not arrival.is_complete():
            pause = min(_PAUSE_SECONDS + (time.monotonic() - began) / 100, _PAUSE_SECONDS_MAX)
            if poller.stop.wait(pause):
                raise StreamsError("stopped; the poll is on the topic, and will be handled later")
            if arrival.stalled_seconds() > STALL_SECONDS:
                causes = (stage.backoff.cause for stage in stages.values())
                cause = next(filter(None, causes), "see `streams status`")
                raise Unavailable(f"the poll has come no further for {STALL_SECONDS} s: {cause}")
    return polled


class _Arrival:
    """Whether some polls have reached the ledger: their reports, deltas and quarantined rows."""

    def __init__(self, poller: Poller, redis: RedisServer, poll_ids: list[str]) -> None:
        self._database = poller.database
        self._epoch = epoch = poller.epoch
        self._states = redis.states(epoch)
        self._unreported = set(poll_ids)
        self._seqs: dict[int, int] = {}
        self._quarantined: dict[str, int] = {}
        self._progress: object = None
        self._moved_at = self._looked_at = time.monotonic()

    def is_complete(self) -> bool:
        arrived = polls.of_polls(self._database, list(self._unreported))
        for poll_id, reports in by_poll(arrived).items():
            if is_whole(reports):
                self._expect(poll_id, reports)
        if self._unreported:
            return False
        self._seqs = {p: seq for p, seq in self._seqs.items() if self._head(p) < seq}
        self._quarantined = {
            poll_id: count
            for poll_id, count in self._quarantined.items()
            if quarantine.count_in(self._database, poll_id) < count
        }
        # The counts are in the reports; quarantine records only lend their reasons.
        return not self._seqs and (
            not self._quarantined or self.stalled_seconds() > _QUARANTINE_SECONDS
        )

    def stalled_seconds(self) -> float:
        now = time.monotonic()
        if now - self._looked_at > 1:
            self._looked_at = now
            heads = list(map(self._head, range(self._epoch.partitions)))
            progress = heads, [state.load() for state in self._states], len(self._unreported)
            if progress != self._progress:
                self._progress, self._moved_at = progress, now
        return now - self._moved_at

    def _expect(self, poll_id: str, reports: list[Report]) -> None:
        self._unreported.remove(poll_id)
        for report in reports:
            self._seqs[report.partition] = max(self._seqs.get(report.partition, 0), report.seq)
        if count := sum(report.counts.quarantined + report.counts.conflicts for report in reports):
            self._quarantined[poll_id] = min(count, quarantine.NEW_IN_A_POLL_MAX)

    def _head(self, partition: int) -> int:
        return entries.head(self._database, self._epoch.partition_id(partition)).seq
