"""One seed's feed, its servers, and the processes that run the production stages on them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ops.simulation.broker import Broker, KafkaProducer
from ops.simulation.model import Model
from ops.simulation.redis_client import Client
from ops.simulation.scheduler import Process, Scheduler
from ops.simulation.source import LATE_SECONDS, ROW_BYTES, Table
from streams.clients.kafka.snapshot_wire import BLOCK, decode_snapshots
from streams.clients.kafka.wire import decode_all
from streams.core.errors import Unavailable
from streams.core.guard.deletes import Thresholds
from streams.core.protocol.checkpoint import StateDamaged
from streams.core.protocol.delta_batch import batches_of
from streams.core.protocol.digests import live_keys
from streams.core.protocol.follower import Follower
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import DeltaRecord, Quarantined, Report
from streams.core.rows.keys import decode_key
from streams.core.rows.policy import Policy
from streams.feed.file import Feed, Limits
from streams.feed.source_settings import Cursor, PythonSource
from streams.modes.kafka.snapshot_log import _PollWriter
from streams.stages.differ.partition_log import PartitionLog
from streams.stages.differ.recovery import Recovery
from streams.stages.differ.worker import PartitionWorker
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.writer.stage import append_deltas, record_reports
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.state.redis_state import RedisState
from streams.store.tables import quarantine

POLICIES = (Policy(), Policy(ignore=("at", "noise")), Policy(only=("noise",)))
_FEED = Feed(
    name="feed",
    key=("id",),
    source=PythonSource(function="simulated:table"),
    limits=Limits(row_bytes=ROW_BYTES),
    path=Path("feed.toml"),
)
_NEVER = threading.Event()
_WRITTEN = ("deltas", "polls", "quarantine")


class Started(NamedTuple):
    """A poll, as its poller began it."""

    poller: str
    options: PollOptions
    begin: Begin


class Backup(NamedTuple):
    """How things stood when the ledger was last backed up."""

    written: dict[tuple[str, int], int]
    source: Any


class World:
    """It is also the pollers' `SnapshotLog`."""

    takes_fingerprints = False

    def __init__(self, scheduler: Scheduler, database: Database) -> None:
        choice = scheduler.random.choice
        self.scheduler = scheduler
        self.database = database
        self.cursor = scheduler.chance(0.4)
        self.scopes = choice([[""], [""], ["x", "y"]])
        cursor = Cursor(order="at", deleted="gone", lookback=f"{LATE_SECONDS}s")
        self.feed = replace(
            _FEED,
            policy=choice(POLICIES),
            cursor=cursor if self.cursor else None,
            deletes=Thresholds(max_fraction=0.5, min_count=choice([0, 0, 3])),
        )
        self.table = Table(scheduler, self.scopes, self.cursor)
        self.pollers: dict[str, Started] = {}
        """By poll id."""
        self.inherited: list[Model] = []
        """After a move, what each partition of the epoch before added up to."""
        self.erasing: set[tuple[str, str]] = set()
        """The keys whose erasure was begun."""
        self.erased: dict[tuple[str, str], tuple[set[str], int]] = {}
        """For each that ran to its end: the pollers until then, and the number of restores."""
        self._starting: dict[str, PollOptions] = {}
        self._records: dict[tuple[str, bytes], Any] = {}
        first = Epoch(feed="feed", number=1, key_fields=_FEED.key, partitions=choice([1, 1, 2]))
        self.begin_epoch(epochs.begin(database, first))

    def begin_epoch(self, epoch: Epoch) -> None:
        """Go on with empty topics, and no state."""
        self.close()
        self.epoch = epoch
        self.broker = self.topology = Broker(self.scheduler, epoch)
        self.redis = Client(self.scheduler)
        self.written = {slot: 0 for slot in self.broker.partitions if slot[0] in _WRITTEN}
        """The ledger writer's committed offsets."""
        self.backup: Backup | None = None
        self.received: list[list[DeltaRecord]] = [[] for _ in epoch.partition_ids]
        """What the subscriber has handled."""
        self._subscribed = [0] * epoch.partitions

    def start_services(self) -> None:
        """Those that are not running."""
        running = {process.role for process in self.scheduler.processes if not process.evicted}
        for number in range(self.epoch.partitions):
            for name, body in (
                ("differ", self._diff),
                ("writer", self._write_ledger),
                ("reader", self._subscribe),
            ):
                if f"{name} {number}" not in running:
                    self.scheduler.start(f"{name} {number}", partial(body, number))

    def running(self, *kinds: str) -> list[Process]:
        return [process for process in self.scheduler.processes if process.role.startswith(kinds)]

    def start_poll(self, scope: str, options: PollOptions) -> None:
        """While there are faults, its clock may be wrong, or its feed file be another's."""
        scheduler = self.scheduler

        def poll() -> None:
            feed, process = self.feed, scheduler.current
            if scheduler.error_rate and scheduler.chance(0.15):
                process.skew = scheduler.random.choice([-200_000, -3600, 3600, 200_000])
                scheduler.fault("poller's clock wrong", process.skew)
            if scheduler.error_rate and not self.cursor and scheduler.chance(0.08):
                scheduler.fault("another source under the feed's name")
                feed = replace(feed, source=PythonSource(function=f"other:n{scheduler.turn}"))
                self.table.lied_to.add(process.name)
            poller = Poller(feed, self.table, self.epoch, self.database, self, _NEVER)
            scheduler.note("polls", repr(scope), feed.policy, options)
            with suppress(Unavailable):
                poller.poll(scope, options)

        self.start_poller(scope, options, poll)

    def start_poller(self, scope: str, options: PollOptions, body: Callable[[], None]) -> None:
        self._starting[self.scheduler.start(f"poller {scope}", body).name] = options

    @contextmanager
    def open(self, begin: Begin) -> Iterator[_PollWriter]:
        name = self.scheduler.current.name
        self.pollers[begin.poll_id] = Started(name, self._starting.pop(name), begin)
        snapshot_log: Any = self
        sender: Any = KafkaProducer(self.broker)
        with closing(sender):
            writer = _PollWriter(snapshot_log, sender, begin)
            if (
                begin.erase
                and not self.cursor
                and self.scheduler.error_rate
                and self.scheduler.chance(0.5)
            ):
                self._stall_erasure(begin)
            yield writer

    def _stall_erasure(self, begin: Begin) -> None:
        """It loses its lease between its markers, and goes on amid a snapshot without its key."""
        scheduler, partitions = self.scheduler, self.broker.partitions

        def count_blocks() -> int:
            values = (m.value() or b"" for each in partitions.values() for m in each.messages)
            return sum(value.startswith(BLOCK.header) for value in values)

        scheduler.fault("erasure overlapped")
        self.table.remove(begin.scope, decode_key(begin.erase[0])[1][0])
        scheduler.current.evicted, blocks = True, count_blocks()
        self.start_poll(begin.scope, PollOptions())
        scheduler.wait_for(lambda: count_blocks() > blocks or not scheduler.error_rate)

    def live_keys(self, scope: str, offsets: dict[int, int]) -> Iterator[list[bytes]]:
        for number, offset in offsets.items():
            state = self.state(number)
            for _ in range(6):
                if state.load().offset >= offset:
                    break
            yield from live_keys(state.segments_since(scope, offset))

    def close(self) -> None:
        while self.scheduler.processes:
            self.scheduler.kill(self.scheduler.processes[0])

    def state(self, number: int) -> RedisState:
        return RedisState(self.redis, f"streams:2:{number}")

    @contextmanager
    def erasing_if_damaged(self, number: int) -> Iterator[None]:
        try:
            yield
        except StateDamaged:
            self.state(number).erase()

    def records(self, topic: str, number: int, messages: list[Any] | None = None) -> list[Any]:
        """What some messages hold; by default, all that ever landed. Each is decoded once."""
        kind: Any = {"deltas": DeltaRecord, "polls": Report, "quarantine": Quarantined}[topic]
        found = []
        for message in (
            self.broker.partitions[topic, number].messages if messages is None else messages
        ):
            name = topic, message.value()
            if name not in self._records:
                partition = self.epoch.partition_id(number)
                self._records[name] = decode_all(kind, partition, [message])[0]
            found += self._records[name]
        return found

    def _diff(self, number: int) -> None:
        """It ends at its first failure. Evicted, it goes on as if it still had the partition."""
        scheduler, place = self.scheduler, self.epoch.partition_id(number)
        messages = self.broker.partitions["snapshots", number].messages
        sender = KafkaProducer(self.broker)
        parts: tuple[Any, ...] = (
            self.broker,
            place,
            sender,
            lambda: nullcontext(self.database),
            _NEVER,
        )
        offset = 0

        def has_work() -> bool:
            return offset < len(messages)

        with closing(sender), suppress(Unavailable), self.erasing_if_damaged(number):
            dict_keys_max = scheduler.random.choice([0, 3, 1000])
            state, topics = self.state(number), PartitionLog(*parts)
            recovery = Recovery(place, state, topics)
            recovery.run()
            worker = PartitionWorker(place, state, topics, recovery.checkpoint, dict_keys_max)
            worker.give_up_below(recovery.first_offset, scheduler.now_ms)
            offset = worker.checkpoint.resume
            scheduler.note("recovered", worker.checkpoint)
            while True:
                scheduler.wait_for(has_work)
                batch = self.broker.fetch("snapshots", number, offset)
                offset += len(batch)
                for _ in worker.handle(decode_snapshots(place, batch)):
                    scheduler.pause()

    def _write_ledger(self, number: int) -> None:
        database, place = self.database, self.epoch.partition_id(number)
        partitions = {topic: self.broker.partitions[topic, number] for topic in _WRITTEN}
        offsets = {t: max(self.written[t, number], partitions[t].first) for t in _WRITTEN}
        follower = Follower()

        def behind() -> list[str]:
            return [topic for topic in _WRITTEN if offsets[topic] < len(partitions[topic].messages)]

        with suppress(Unavailable):
            while True:
                self.scheduler.wait_for(behind)
                topic = self.scheduler.random.choice(behind())
                batch = self.broker.fetch(topic, number, offsets[topic])
                offsets[topic] += len(batch)
                records = self.records(topic, number, batch)
                if topic == "deltas":
                    append_deltas(database, place, follower, batches_of(records))
                    if follower.has_gap:
                        continue
                elif records:
                    (record_reports if topic == "polls" else quarantine.record)(database, records)
                self.scheduler.pause()
                self.written[topic, number] = offsets[topic]
                self._rest()

    def _subscribe(self, number: int) -> None:
        received, partition = self.received[number], self.broker.partitions["deltas", number]
        follower = Follower(received[-1].seq if received else 0, self._subscribed[number])
        place = self.epoch.partition_id(number)
        ledger_after = partial(entries.deltas_after, self.database, place)
        offset = max(follower.offset, partition.first)
        if follower.offset < offset:
            follower.skip_to(offset)

        def last_seq() -> int:
            return entries.head(self.database, place).seq

        def has_work() -> bool:
            if follower.has_gap:
                return last_seq() > follower.seq or offset < len(partition.messages)
            return follower.expired or offset < len(partition.messages)

        with suppress(Unavailable):
            while True:
                self.scheduler.wait_for(has_work)
                batch = self.broker.fetch("deltas", number, offset)
                offset += len(batch)
                deltas = self.records("deltas", number, batch)
                at_end = offset == len(partition.messages)
                for run in follower.read(deltas, offset, ledger_after, last_seq, at_end=at_end):
                    received += run
                self.scheduler.pause()
                self._subscribed[number] = follower.offset
                self._rest()

    def _rest(self) -> None:
        """Readers fall behind, which leaves more turns to the differs."""
        self.scheduler.current.wakes_at = self.scheduler.turn + self.scheduler.between(0, 40)
        self.scheduler.pause()
