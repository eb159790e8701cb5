"""The one consumer loop: as a member of a group, or alone on chosen partitions."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from confluent_kafka import Consumer, KafkaError, TopicPartition
from confluent_kafka import Message as Message

from streams.clients.kafka.cluster import REQUEST_SECONDS, SILENCE_DEFAULTS, Cluster
from streams.clients.kafka.producer import KafkaProducer
from streams.core.errors import Unavailable
from streams.service.deadline import Deadline, in_thread

WAIT_SECONDS = 0.1
_BUSY_WAIT_SECONDS, _IDLE_WAIT_SECONDS = 0.02, 0.5
_BATCH_MESSAGES_MAX = 10_000
STALL_SECONDS = 30
# On a silent connection, librdkafka waits five minutes for the answer to a JoinGroup. We
# wait for as long as a dead member can hold the group up, and this much more.
_JOIN_SECONDS = 35
_PROBE_SECONDS = 15
_DEFAULTS = {
    **SILENCE_DEFAULTS,
    "session.timeout.ms": 8000,
    "heartbeat.interval.ms": 1000,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 5,
    "fetch.error.backoff.ms": 100,
    # A batch is only what was fetched already, so these bound it.
    "queued.max.messages.kbytes": 16 << 10,
    "fetch.max.bytes": 4 << 20,
    "max.partition.fetch.bytes": 1 << 20,
}
# A short wait makes a consumer quick to start. Many such would load the broker with empty fetches.
_FEW_CONSUMERS, _AMONG_MANY = 20, {"fetch.wait.max.ms": 1000}
_consumers: "WeakSet[Receiver]" = WeakSet()
_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "partition.assignment.strategy": "cooperative-sticky",
}


class KafkaPartition(NamedTuple):
    topic: str
    number: int

    @classmethod
    def all_of(cls, topic: str, count: int) -> list[Self]:
        return [cls(topic, number) for number in range(count)]


class CommittedOffset(NamedTuple):
    """A committed offset, and the note that was committed with it."""

    offset: int
    note: str = ""


Fetched = dict[KafkaPartition, list[Message]]


def stalled(topic: str, seconds: float = STALL_SECONDS) -> Unavailable:
    return Unavailable(f"Kafka sent nothing of {topic} for {seconds} s")


def committed_offsets(
    cluster: Cluster, answers: list[TopicPartition], *, strict: bool = True
) -> dict[KafkaPartition, CommittedOffset]:
    """Give the offsets in a broker's answer. With `strict`, one partition's error is raised."""
    for error in (one.error for one in answers if strict and one.error is not None):
        raise cluster.explained(error)
    return {
        KafkaPartition(one.topic, one.partition): CommittedOffset(one.offset, one.metadata or "")
        for one in answers
        if one.offset >= 0
    }


class Receiver:
    """Reads assigned partitions. It joins no group, and commits nothing."""

    # librdkafka looks for the group's coordinator all the same, which needs a privilege.
    _harmless: tuple[int, ...] = (KafkaError.GROUP_AUTHORIZATION_FAILED,)

    def __init__(self, cluster: Cluster, group: str, *, ends: bool = True) -> None:
        self.at_end: set[KafkaPartition] = set()
        """The partitions in which the last thing that we met was the end."""
        self._ends: dict[KafkaPartition, int] = {}
        self._cluster = cluster
        fixed = _FIXED | {"group.id": group, "enable.partition.eof": ends}
        is_quick = ends or len(_consumers) < _FEW_CONSUMERS  # an end is learnt from an empty fetch
        self._settings = cluster.settings(_DEFAULTS | ({} if is_quick else _AMONG_MANY), fixed)
        with cluster.errors():
            self._consumer = Consumer(self._settings)
        _consumers.add(self)

    def assign(self, starts: dict[KafkaPartition, int]) -> None:
        with self._cluster.errors():
            wanted = [TopicPartition(*partition, offset) for partition, offset in starts.items()]
            self._consumer.incremental_assign(wanted)
        self.at_end -= starts.keys()

    def unassign(self, partition: KafkaPartition) -> None:
        with self._cluster.errors():
            self._consumer.incremental_unassign([TopicPartition(*partition)])

    def fetch(self, wait: float = WAIT_SECONDS) -> Fetched:
        """What has arrived, waiting briefly only for the first message."""
        with self._cluster.errors():
            first = self._consumer.poll(wait)
            if first is None:
                return {}
            messages = [first, *self._consumer.consume(_BATCH_MESSAGES_MAX, 0)]
        by_partition: defaultdict[Any, list[Message]] = defaultdict(list)
        partitions = zip(
            map(Message.topic, messages), map(Message.partition, messages), strict=True
        )
        for partition, message in zip(partitions, messages, strict=True):
            by_partition[partition].append(message)
        checked = (
            (KafkaPartition(*partition), self._without_events(some))
            for partition, some in by_partition.items()
        )
        return {partition: some for partition, some in checked if some}

    def end_met(self, partition: KafkaPartition) -> int | None:
        """Return the offset of a partition's end, if that was the last thing met in it."""
        return self._ends[partition] if partition in self.at_end else None

    def scan(self, partition: KafkaPartition, start: int, end: int = 0) -> Iterator[list[Message]]:
        """One partition from `start` to its end. Nothing else may be assigned.

        An end short of `end`, which a new leader or an open transaction can show, is waited out.
        """
        self.assign({partition: start})
        stall = Deadline.after(STALL_SECONDS)
        while partition not in self.at_end or self._ends[partition] < end:
            if messages := self.fetch().get(partition):
                yield messages
                stall = Deadline.after(STALL_SECONDS)
            elif stall.expired:
                raise stalled(partition.topic)
        self.unassign(partition)

    def committed(
        self, partitions: list[KafkaPartition]
    ) -> dict[KafkaPartition, CommittedOffset | None]:
        """Give the group's offsets, once the transactions that commit them have ended."""
        asked = [TopicPartition(*partition) for partition in partitions]
        with self._cluster.errors():
            answers = self._consumer.committed(asked, 2 * REQUEST_SECONDS) if asked else []
        return dict.fromkeys(partitions) | committed_offsets(self._cluster, answers)

    def commit_in(
        self, producer: KafkaProducer, partition: KafkaPartition, position: CommittedOffset
    ) -> None:
        """Make a commit part of a producer's open transaction."""
        group = self._consumer.consumer_group_metadata()
        producer.send_offsets([TopicPartition(*partition, *position)], group)

    def _without_events(self, messages: list[Any]) -> list[Message]:
        partition = KafkaPartition(messages[0].topic(), messages[0].partition())
        self.at_end.discard(partition)
        if not any(map(Message.error, messages)):
            return messages
        for error in filter(None, map(Message.error, messages)):
            if error.code() not in (KafkaError._PARTITION_EOF, *self._harmless):
                raise self._cluster.explained(error)
        if (last := messages[-1].error()) and last.code() == KafkaError._PARTITION_EOF:
            self.at_end.add(partition)
            self._ends[partition] = messages[-1].offset()
        return [message for message in messages if not message.error()]

    def close(self) -> None:
        """Close in a thread: librdkafka retries a close, or a commit, while brokers are away."""
        _consumers.discard(self)
        futures.wait([in_thread(self._consumer.close)], REQUEST_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Member(Receiver):
    """A member of a group. After it has raised, close it and make another.

    `start` is told what the group has committed, if anything, and says where to read from. If it
    cannot say yet, the partition is paused until `start_at`.
    """

    _harmless = ()

    def __init__(
        self,
        cluster: Cluster,
        group: str,
        topics: list[str],
        start: Callable[[KafkaPartition, CommittedOffset | None], int | None],
        release: Callable[[KafkaPartition], None],
        *,
        ends: bool = False,
    ) -> None:
        super().__init__(cluster, group, ends=ends)
        self.owned: set[KafkaPartition] = set()
        self.joined = False
        self._start = start
        self._release = release
        self._uncommitted: dict[KafkaPartition, CommittedOffset] = {}
        self._released: set[KafkaPartition] = set()
        self._paused: set[KafkaPartition] = set()
        self._committing: futures.Future[Any] | None = None
        self._closed = False
        self._topics = topics
        self._active_at = self._heard_at = time.monotonic()
        self._joining_for: float | None = 0.0
        """For how long our fetches have waited for an assignment, if one is due."""
        with cluster.errors():
            self._consumer.subscribe(
                topics, on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._lost
            )

    @property
    def fetch_seconds(self) -> float:
        """A wait for `fetch`. It delays a stop, so it is long only for one of many idle members."""
        longest = WAIT_SECONDS if self._paused else _IDLE_WAIT_SECONDS
        longest = min(longest, _BUSY_WAIT_SECONDS * max(len(_consumers), 1))
        return min(max((time.monotonic() - self._active_at) / 4, _BUSY_WAIT_SECONDS), longest)

    def fetch(self, wait: float = WAIT_SECONDS) -> Fetched:
        self.commit({})
        if self._is_stuck:
            raise self._cluster.explained(KafkaError(KafkaError._TIMED_OUT))
        self._released.clear()
        if batch := super().fetch(wait):
            self._active_at = self._heard_at = time.monotonic()
        elif self._joining_for is None:
            self._probe_coordinator()
        else:
            self._joining_for += wait
            if self._joining_for > (limit := self._join_seconds):
                raise Unavailable(
                    f"Kafka did not let us join our group in {limit:g} s. On a new cluster, check "
                    "that it has as many brokers as its offsets.topic.replication.factor"
                )
        if self._released & self.owned & batch.keys():
            raise Unavailable("a partition was taken and given back within one fetch")
        return {
            partition: messages for partition, messages in batch.items() if partition in self.owned
        }

    @property
    def _join_seconds(self) -> float:
        return float(self._settings["session.timeout.ms"]) / 1000 + _JOIN_SECONDS

    def _probe_coordinator(self) -> None:
        """Raise if it has long been silent. librdkafka joins again without telling us, sends no
        heartbeat meanwhile, and waits five minutes for the answer."""
        if (quiet := time.monotonic() - self._heard_at) < _PROBE_SECONDS:
            return
        try:
            with self._cluster.errors():
                self._consumer.committed([TopicPartition(self._topics[0], 0)], REQUEST_SECONDS)
            self._heard_at = time.monotonic()
        except Unavailable:
            if quiet > self._join_seconds:
                raise

    def commit(self, positions: dict[KafkaPartition, CommittedOffset]) -> bool:
        """Whether all is committed. What is not, as in a rebalance, is tried at each fetch."""
        self._uncommitted |= {
            partition: at for partition, at in positions.items() if partition in self.owned
        }
        if not (offsets := self._offsets()):
            return True
        if self._is_stuck:
            return False
        self._committing = in_thread(
            lambda: self._consumer.commit(offsets=offsets, asynchronous=False)
        )
        try:
            with self._cluster.errors():
                results = self._committing.result(REQUEST_SECONDS)
        except (TimeoutError, Unavailable):
            return False
        for result in results:
            if result.error is None:
                del self._uncommitted[KafkaPartition(result.topic, result.partition)]
        return not self._uncommitted

    def start_at(self, partition: KafkaPartition, offset: int) -> None:
        """Begin to read a partition for which `start` gave no offset."""
        with self._cluster.errors():
            self._consumer.seek(TopicPartition(*partition, offset))
            self._resume(partition)

    def _resume(self, partition: KafkaPartition) -> None:
        self._consumer.resume([TopicPartition(*partition)])
        self._paused.remove(partition)

    def close(self) -> None:
        """The callbacks that it brings on run in another thread, and find nothing to do."""
        offsets, committing, stuck = self._offsets(), self._committing, self._is_stuck
        self._closed = True
        _consumers.discard(self)
        self._drop(set(self.owned))

        def leave() -> None:
            futures.wait([committing] if committing else [])
            try:
                if offsets and not stuck:
                    self._consumer.commit(offsets=offsets, asynchronous=False)
            finally:
                self._consumer.close()

        futures.wait([in_thread(leave)], 0 if stuck else REQUEST_SECONDS)

    @property
    def _is_stuck(self) -> bool:
        return self._committing is not None and not self._committing.done()

    def _offsets(self) -> list[TopicPartition]:
        return [TopicPartition(*partition, *at) for partition, at in self._uncommitted.items()]

    def _assigned(self, _consumer: Consumer, assigned: list[TopicPartition]) -> None:
        if self._closed:
            return
        committed = self.committed([KafkaPartition(one.topic, one.partition) for one in assigned])
        starts = {partition: self._start(partition, at) for partition, at in committed.items()}
        self.assign(
            {
                partition: self._end_of(partition) if at is None else at
                for partition, at in starts.items()
            }
        )
        for partition, at in starts.items():
            with self._cluster.errors():
                if at is None:
                    self._consumer.pause([TopicPartition(*partition)])
                    self._paused.add(partition)
                elif partition in self._paused:  # a pause outlasts its assignment
                    self._resume(partition)
        self.owned |= starts.keys()
        self.joined, self._joining_for, self._heard_at = True, None, time.monotonic()

    def _end_of(self, partition: KafkaPartition) -> int:
        """Return a partition's end as a number. librdkafka looks a logical offset up later, and
        may let the answer override a `seek` (confluentinc/librdkafka#2256)."""
        with self._cluster.errors():
            marks = self._consumer.get_watermark_offsets(
                TopicPartition(*partition), REQUEST_SECONDS
            )
        if not marks or marks[1] < 0:
            raise self._cluster.explained(KafkaError(KafkaError._TIMED_OUT))
        return int(marks[1])

    def _revoked(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        if offsets := self._offsets():
            with self._cluster.errors():  # librdkafka finishes it before it lets go
                consumer.commit(offsets=offsets, asynchronous=True)
        self._lost(consumer, revoked)

    def _lost(self, _consumer: Consumer, lost: list[TopicPartition]) -> None:
        self._joining_for = 0.0
        self._drop({KafkaPartition(one.topic, one.partition) for one in lost})

    def _drop(self, partitions: set[KafkaPartition]) -> None:
        for partition in partitions & self.owned:
            self.owned.remove(partition)
            self._released.add(partition)
            self._uncommitted.pop(partition, None)
            self._release(partition)
