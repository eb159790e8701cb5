"""The differ stage: one member of a feed's differ group."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition, Member, Message
from streams.clients.kafka.producer import KafkaProducer, PooledProducer
from streams.clients.kafka.snapshot_wire import decode_snapshots
from streams.clients.kafka.topics import Admin
from streams.core.errors import Unavailable
from streams.core.protocol.checkpoint import StateDamaged
from streams.core.protocol.digests import DICT_KEYS_MAX
from streams.core.protocol.position import differ_group
from streams.core.protocol.records import PartitionId
from streams.feed.file import Feed
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline, in_thread
from streams.service.log import log
from streams.service.poll_log import log_poll, log_quarantined
from streams.stages.differ.partition_log import PartitionLog
from streams.stages.differ.recovery import Recovery
from streams.stages.differ.worker import PartitionWorker
from streams.store.db.database import OpenDatabase
from streams.store.state.redis_state import RedisServer, RedisState
from streams.store.topology import Topology

_GAPS_MAX = 1000
_COMMIT_SECONDS = 0.5
QUICK_RECOVERY_SECONDS = 0.5
_RECOVERIES_AT_ONCE = 8
_TRANSACTIONS_AT_ONCE = 8


class OffsetCheck:
    """One partition. Our own writes leave no gap in its offsets, but another's transaction may."""

    def __init__(self, name: str) -> None:
        self.expected = 0
        self._name = name
        self._gaps: set[int] = set()

    def follow(self, offsets: Sequence[int]) -> None:
        """Raise `Unavailable`, to have the partition read again, unless a gap was there before."""
        if offsets[0] != self.expected or offsets[-1] - offsets[0] != len(offsets) - 1:
            wanted = [self.expected, *(offset + 1 for offset in offsets)]
            gaps = {at for at, offset in zip(wanted, offsets, strict=False) if at != offset}
            if new := gaps - self._gaps:
                self._gaps = gaps | (self._gaps if len(self._gaps) < _GAPS_MAX else set())
                raise Unavailable(f"offset {min(new)} of {self._name} was skipped: reading again")
        self.expected = offsets[-1] + 1


class _Recovering(NamedTuple):
    recovery: Recovery
    state: RedisState
    topics: PartitionLog
    done: futures.Future[None]
    cancel: threading.Event


class DifferStage:
    def __init__(
        self,
        feed: Feed,
        admin: Admin,
        redis: RedisServer,
        open_database: OpenDatabase,
        stop: threading.Event,
    ) -> None:
        self.backoff = Backoff(feed.name, "differ", stop)
        self._feed = feed
        self._open_database = open_database
        self._stop = stop
        self._admin = admin
        self._cluster = admin.cluster
        self._redis = redis
        self._known_topology: Topology | None = None
        self._workers: dict[KafkaPartition, PartitionWorker] = {}
        self._recovering: dict[KafkaPartition, _Recovering] = {}
        self._offset_checks: dict[KafkaPartition, OffsetCheck] = {}
        self._committed: dict[KafkaPartition, CommittedOffset] = {}
        self._commit_due = Deadline.after(0)
        self._recovery_slots = threading.Semaphore(_RECOVERIES_AT_ONCE)
        self._producers: dict[int | None, KafkaProducer | PooledProducer] = {}

    @property
    def _topology(self) -> Topology:
        """Read once, so that a running differ does not depend on the ledger."""
        if self._known_topology is None:
            with self._open_database(create=True) as database:
                self._known_topology = Topology.ensure(self._admin, database, self._feed)
        return self._known_topology

    def erase_state(self) -> None:
        """Each partition is then rebuilt from its deltas, as after the loss of Redis."""
        epoch = self._topology.epoch
        for state in self._redis.states(epoch):
            state.erase()

    def run(self) -> None:
        with closing(self._redis):
            self.backoff.retry(self._session)

    def _check_servers(self) -> None:
        self._redis.check()
        self._topology.check_now()

    def _session(self) -> None:
        self._check_servers()
        group, topics = differ_group(self._feed.name), [self._topology.topic("snapshots")]
        with ExitStack() as stack:
            stack.callback(self._close_producers)
            member = stack.enter_context(
                Member(self._cluster, group, topics, self._start, self._release)
            )
            pool = stack.enter_context(ThreadPoolExecutor(_TRANSACTIONS_AT_ONCE))
            self._committed = {}
            while not self._stop.is_set():
                batch = member.fetch(member.fetch_seconds)
                if self._feed.delivery == "exactly-once":  # a transaction is mostly waiting
                    list(pool.map(self._handle, batch, batch.values()))
                else:
                    for partition, messages in batch.items():
                        self._handle(partition, messages)
                for partition, recovery in list(self._recovering.items()):
                    if recovery.done.done():
                        member.start_at(partition, self._take_up(partition))
                self._commit(member, at_once=self._commit_due.expired)
                if self._topology.check_is_due:
                    self._check_servers()
                if member.joined and not self._recovering:
                    self.backoff.end()
            self._commit(member, at_once=True)

    def _commit(self, member: Member, *, at_once: bool) -> None:
        """Show the lag. Nothing resumes from these offsets, so an open poll seldom waits for it."""
        reached = {partition: worker.checkpoint for partition, worker in self._workers.items()}
        if at_once or all(at.resume == at.offset for at in reached.values()):
            offsets = {partition: CommittedOffset(at.offset) for partition, at in reached.items()}
            member.commit(dict(offsets.items() - self._committed.items()))
            self._committed, self._commit_due = offsets, Deadline.after(_COMMIT_SECONDS)

    def _start(self, partition: KafkaPartition, _committed: CommittedOffset | None) -> int | None:
        """Recover a partition. If that takes long it goes on aside, and the others are handled."""
        epoch, cancel = self._topology.epoch, threading.Event()
        partition_id = epoch.partition_id(partition.number)
        state = self._redis.state(partition_id, epoch.topic_id("deltas"))
        topics = PartitionLog(
            self._topology, partition_id, self._producer(partition_id), self._open_database, cancel
        )
        recovery = Recovery(partition_id, state, topics)

        def recover() -> None:
            with self._recovery_slots:
                if not cancel.is_set():
                    recovery.run()

        done = in_thread(recover)
        futures.wait([done], 0 if self._recovering else QUICK_RECOVERY_SECONDS)
        self._recovering[partition] = _Recovering(recovery, state, topics, done, cancel)
        return self._take_up(partition) if done.done() else None

    def _take_up(self, partition: KafkaPartition) -> int:
        """Give a recovered partition its worker. Returns the offset to read from."""
        recovery, state, topics, done, _ = self._recovering.pop(partition)
        epoch = self._topology.epoch
        partition_id = epoch.partition_id(partition.number)
        with self._erasing_if_damaged(partition_id):
            done.result()
        state.drop_released()
        dict_keys_max = DICT_KEYS_MAX // epoch.partitions
        worker = PartitionWorker(partition_id, state, topics, recovery.checkpoint, dict_keys_max)
        if lost := worker.give_up_below(recovery.first_offset, time.time_ns() // 1_000_000):
            log.error("snapshots.lost", feed=partition_id.feed, reason=lost.reason)
        if recovery.folded:
            log.info(
                "state.rebuilt",
                feed=partition_id.feed,
                partition=partition_id.number,
                deltas=recovery.folded,
            )
        self._workers[partition] = worker
        check = OffsetCheck(f"{partition.topic}, partition {partition.number},")
        self._offset_checks.setdefault(partition, check).expected = worker.checkpoint.resume
        return worker.checkpoint.resume

    @contextmanager
    def _erasing_if_damaged(self, partition: PartitionId) -> Iterator[None]:
        """Drop what is left of a damaged state, so that the next session rebuilds all of it."""
        try:
            yield
        except StateDamaged as error:
            log.error("state.damaged", feed=partition.feed, reason=str(error))
            self._redis.state(partition, self._topology.epoch.topic_id("deltas")).erase()
            raise

    def _release(self, partition: KafkaPartition) -> None:
        self._workers.pop(partition, None)
        if recovering := self._recovering.pop(partition, None):
            recovering.cancel.set()
        if producer := self._producers.pop(partition.number, None):
            producer.close()

    def _producer(self, partition: PartitionId) -> KafkaProducer | PooledProducer:
        """Under transactions each partition has its own, whose id fences its earlier owner."""
        if self._feed.delivery == "exactly-once":
            name = f"{differ_group(partition.feed)}.{partition.epoch}.{partition.number}"
            self._producers[partition.number] = KafkaProducer(self._cluster, name)
            return self._producers[partition.number]
        if None not in self._producers:
            self._producers[None] = PooledProducer(self._admin.producers)
        return self._producers[None]

    def _close_producers(self) -> None:
        self._workers.clear()
        while self._recovering:
            self._recovering.popitem()[1].cancel.set()
        while self._producers:
            self._producers.popitem()[1].close()

    def _handle(self, partition: KafkaPartition, messages: list[Message]) -> None:
        offsets: list[Any] = list(map(Message.offset, messages))
        self._offset_checks[partition].follow(offsets)
        partition_id = self._topology.epoch.partition_id(partition.number)
        with self._erasing_if_damaged(partition_id):
            for step in self._workers[partition].handle(decode_snapshots(partition_id, messages)):
                log_quarantined(step.quarantine)
                if step.report and (reports := self._redis.gather(step.report)):
                    log_poll(reports)
                if self._stop.is_set():
                    return
