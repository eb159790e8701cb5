"""`streams feed move`: to a new epoch on new topics, which takes over every row and version.

Each step can be made again, and the ledger says which one is next. So a move that is killed at
any moment is finished by running it again.
"""

import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from streams.clients.kafka import groups
from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition
from streams.clients.kafka.producer import KafkaProducer
from streams.clients.kafka.topics import END, PARTITIONS, topic_name
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.position import (
    Earlier,
    ReaderPosition,
    group_running,
    position_in,
    stage_groups,
    subscriber_lease,
)
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service.deadline import Deadline, ThreadGroup
from streams.stages.differ.partition_log import PartitionLog
from streams.stages.differ.recovery import Recovery
from streams.stages.poller.schedule import is_polled
from streams.store import erasing, moves
from streams.store.db.database import Database
from streams.store.db.sqlite import FILE_NAME, Sqlite
from streams.store.ledger import entries, epochs, life, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.moves import Seal
from streams.store.state.redis_state import RedisServer
from streams.store.tables import positions, sink_states
from streams.store.topology import Topology, epoch_of, refuse_other_cluster


class Brokers(Protocol):
    """What a move asks of Kafka and Redis."""

    def drain(self, old: Epoch) -> None:
        """Return once all that is on the epoch's topics is in the ledger."""

    def positions(self, old: Epoch) -> dict[str, Earlier]:
        """How far each subscriber has come. Raises if one is running."""

    def replace_topics(self, old: Epoch, partitions: int) -> Epoch:
        """Drop what is left of `old`, and return the next epoch, on empty topics."""

    def commit(self, new: Epoch, group: str, position: ReaderPosition) -> None:
        """Put a group at the start of every partition, with this note."""


def leave_embedded(
    feed: Feed, source: Database, target: Database, partitions: int, reason: str
) -> None:
    """Seal the embedded ledger's epoch, and copy the feed. `move_on` then finishes the move."""
    old = epochs.required(source, feed.name)
    with source.transaction("embedded"):
        if not moves.seal_of(source, old):
            if is_polled(source, feed, old):
                raise StreamsError(f"{feed.name} is being polled: stop `streams run` first")
            for name in sink_states.names(source, feed.name):
                if source.is_leased(sink_states.lease_name(feed.name, name)):
                    raise StreamsError(f"the sink {name} is running: stop it first")
            seal = Seal(partitions=partitions, groups=_embedded_positions(source, feed.name))
            moves.seal(source, old, seal, reason)
    moves.copy_feed(source, target, feed.name)


def move_on(
    feed: Feed,
    database: Database,
    brokers: Brokers,
    partitions: int | None,
    reason: str,
    deadline: Deadline,
) -> Epoch:
    """Begin the epoch that continues the latest."""
    old = epochs.required(database, feed.name)
    seal = moves.seal_of(database, old)
    if seal is None:
        brokers.positions(old)  # refuse running subscribers before anything is changed
        moves.pause(database, feed.name)
        if not deadline.until(lambda: not is_polled(database, feed, old), _LOOK_SECONDS):
            raise StreamsError(f"{feed.name} is paused, and still being polled: run this again")
        brokers.drain(old)
        seal = Seal(partitions=partitions or old.partitions, groups=brokers.positions(old))
        moves.seal(database, old, seal, reason)
    new = brokers.replace_topics(old, partitions or seal.partitions)
    new = replace(new, inherited=moves.inherited_counts(database, old, new))
    for group, position in moves.positions_after(database, old, seal).items():
        brokers.commit(new, group, position)
    moves.finish(database, old, new, seal, cursor=feed.cursor is not None)
    return new


def _embedded_positions(database: Database, feed: str) -> dict[str, Earlier]:
    by_group = {group: at[0] for group, at in positions.of_feed(database, feed).items()}
    for group in by_group:
        if database.is_leased(subscriber_lease(feed, group)):
            raise group_running(group)
    return {group: Earlier(at.epoch, [at.settled(group).seq]) for group, at in by_group.items()}


WAIT_SECONDS = 300
_LOOK_SECONDS = 0.25
_LEASE_SECONDS = 86_400


def move_feed(
    feed: Feed, mode: Mode, redis: RedisServer, reason: str, stop: threading.Event
) -> Epoch | None:
    """Move from the embedded ledger, or to the feed's partition count. None if it is there."""
    redis.check()
    with ExitStack() as stack:
        database = stack.enter_context(mode.open_database(create=True))
        if not stack.enter_context(database.lease(f"move {feed.name}", _LEASE_SECONDS)):
            raise StreamsError(f"{feed.name} is being moved by another process")
        brokers, wanted = KafkaBrokers(feed, mode, redis, database, stop), feed.topics.partitions
        old = epochs.latest(database, feed.name)
        source = mode.earlier_ledger(feed.name)
        if source:
            stack.enter_context(source)
            moves.refuse_other_history(source, database, feed.name)
        if not (old and old.topic_ids):
            if not source:
                raise SettingsError(
                    f"there is no {feed.name} to move, in {mode.connections.home} or at "
                    "STREAMS_DATABASE_URL: set STREAMS_HOME to the folder that it ran with"
                )
            _check_movable(source, feed)
            brokers.refuse_used_topics()
            leave_embedded(feed, source, database, wanted or PARTITIONS, reason)
        else:
            _check_movable(database, feed)
            refuse_other_cluster(mode.admin, epochs.with_cluster(database, old))
            if wanted in (None, old.partitions) and not moves.is_begun(database, old):
                return None
        new = move_on(feed, database, brokers, wanted, reason, Deadline.after(WAIT_SECONDS, stop))
        brokers.fill_state(new)
        return new


def embedded_ledger(home: Path, feed: str) -> Database | None:
    """Open the embedded ledger in `home`, if there is one that has this feed."""
    if not (home / FILE_NAME).exists():
        return None
    with ExitStack() as stack:
        source = stack.enter_context(migrated(Sqlite(home, create=True), create=True))
        if not epochs.latest(source, feed):
            return None
        erasing.recall_filed(source, home, feed)
        stack.pop_all()
    return source


def _check_movable(database: Database, feed: Feed) -> None:
    life.refuse_removed(database, feed.name)
    epochs.required(database, feed.name).check(_with_any_partitions(feed))


def _with_any_partitions(feed: Feed) -> Feed:
    return replace(feed, topics=replace(feed.topics, partitions=None))


class KafkaBrokers:
    def __init__(
        self, feed: Feed, mode: Mode, redis: RedisServer, database: Database, stop: threading.Event
    ) -> None:
        self._feed = feed
        self._mode = mode
        self._admin = mode.admin
        self._redis = redis
        self._database = database
        self._stop = stop
        self._stage_groups = stage_groups(feed.name)

    def refuse_used_topics(self) -> None:
        for kind, topic in self._admin.describe(self._feed.name).items():
            name = topic_name(self._feed.name, kind)
            if any(self._admin.offsets(name, range(topic.partitions), END).values()):
                raise SettingsError(
                    f"{name} is in use by another installation: check STREAMS_KAFKA"
                )

    def drain(self, old: Epoch) -> None:
        """Run a differ and a ledger writer under the old count, beside any that are running."""
        done, feed = threading.Event(), _with_any_partitions(self._feed)
        deadline = Deadline.after(WAIT_SECONDS, self._stop)
        if self._is_drained(old):
            return
        with ThreadGroup(done) as threads:
            for stage in self._mode.stages[1:]:
                threads.start(stage, self._mode.service(stage, feed, done, rebuild=False).run)
            if not deadline.until(lambda: done.is_set() or self._is_drained(old), _LOOK_SECONDS):
                raise StreamsError(
                    f"{feed.name} is paused, and not moved: it has polls that are not in the "
                    "ledger yet. Run this again, or `streams feed resume`"
                )

    def _is_drained(self, old: Epoch) -> bool:
        """Whether the differ is at the end of the snapshots, and then the writer at its ends."""
        Topology(self._admin, old).check()
        ends = self._admin.offsets(topic_name(old.feed, "snapshots"), range(old.partitions), END)
        for partition in old.partition_ids:
            at = self._redis.state(partition, old.topic_id("deltas")).load()
            if (
                at.offset < ends[partition.number]
                or at.seq > entries.head(self._database, partition).seq
            ):
                return False
        lags = self._mode.lag_watch(self._feed).read(self._database, old, WAIT_SECONDS)
        return not any(group.messages for group in lags if group.role == "ledger writer")

    def positions(self, old: Epoch) -> dict[str, Earlier]:
        admin, topic = self._admin, topic_name(old.feed, "deltas")
        names = [name for name in groups.names(admin) if name not in self._stage_groups]
        for name, (_, topics) in groups.members(admin, names).items():
            if topic in topics:
                raise group_running(name)
        partitions = KafkaPartition.all_of(topic, old.partitions)
        by_group = positions.of_feed(self._database, old.feed)
        for name, offsets in groups.committed(admin, dict.fromkeys(names, partitions)).items():
            for topic_partition, committed in offsets.items():
                if position := position_in(committed.note):
                    by_group.setdefault(name, {})[topic_partition.number] = position
        return {name: self._as_one(old, name, stored) for name, stored in by_group.items()}

    def _as_one(self, old: Epoch, group: str, by_partition: dict[int, ReaderPosition]) -> Earlier:
        """A group's positions on all partitions, as one."""
        for position in by_partition.values():
            position.settled(group)
        ours = {n: at for n, at in by_partition.items() if at.epoch == old.number}
        if not ours:
            return Earlier(max(at.epoch for at in by_partition.values()), [])
        untouched = [at.earlier for at in ours.values() if not at.seq]
        if len(untouched) == old.partitions and untouched.count(untouched[0]) == old.partitions:
            return untouched[0] or Earlier(old.number, [0] * old.partitions)
        if old.continues and (len(ours) < old.partitions or any(untouched)):
            first = lineage.of(self._database, old)[0].number
            raise StreamsError(
                f"the group {group} is still reading epochs {first} to {old.number - 1}, from an "
                "earlier move: let it catch up, or remove it"
            )
        return Earlier(old.number, [ours[n].seq if n in ours else 0 for n in range(old.partitions)])

    def replace_topics(self, old: Epoch, partitions: int) -> Epoch:
        """Keep the empty topics that were made beforehand for a feed that was embedded."""
        admin, feed = self._admin, self._feed
        if old.topic_ids:
            admin.delete(feed.name)
            deadline = Deadline.after(WAIT_SECONDS, self._stop)
            # A stage that is still in its group would read the new topics as the old epoch's.
            if not deadline.until(self._stages_have_left, _LOOK_SECONDS):
                raise StreamsError(
                    f"a stage of {feed.name} still runs: stop it, and run this again"
                )
            for state in self._redis.states(old):
                state.erase()
        return epoch_of(feed, old.number + 1, admin.create(feed, partitions), admin)

    def _stages_have_left(self) -> bool:
        return not groups.any_running(self._admin, *self._stage_groups)

    def commit(self, new: Epoch, group: str, position: ReaderPosition) -> None:
        groups.refuse_running(self._admin, group)
        partitions = KafkaPartition.all_of(topic_name(new.feed, "deltas"), new.partitions)
        groups.commit(
            self._admin, group, dict.fromkeys(partitions, CommittedOffset(0, position.text))
        )

    def fill_state(self, new: Epoch) -> None:
        """Load the inherited keys now, for `check`. A differ would do it when it starts."""
        topology = Topology(self._admin, new)
        with closing(KafkaProducer(self._admin.cluster)) as producer:
            for partition in new.partition_ids:
                log = PartitionLog(
                    topology, partition, producer, self._mode.open_database, self._stop
                )
                with suppress(Unavailable):
                    Recovery(
                        partition, self._redis.state(partition, new.topic_id("deltas")), log
                    ).run()
