"""A feed's four topics: their names, their settings, their creation, and whether they are sound."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec
from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

from streams.clients.kafka.cluster import REQUEST_SECONDS, SILENCE_DEFAULTS, Cluster
from streams.clients.kafka.producer import ProducerPool
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.feed.file import Feed, Topics
from streams.service.deadline import Deadline, in_thread

Kind = Literal["snapshots", "deltas", "polls", "quarantine"]
REPLICAS = 3
_SIZE = "max.message.bytes"


def for_new_topic(feed: Feed, kind: Kind, replicas: int) -> dict[str, str]:
    return {
        "cleanup.policy": "delete",
        "message.timestamp.type": "LogAppendTime",
        "min.insync.replicas": str(feed.topics.min_in_sync or max(1, replicas - 1)),
        "unclean.leader.election.enable": "false",
        "retention.ms": _retention_ms(feed.topics, kind),
        _SIZE: str(_wanted_bytes(feed)),
    }


def changes(feed: Feed, kind: Kind, current: Mapping[str, str]) -> dict[str, str]:
    """What to alter: a size that is too small, and a retention that the feed file changes."""
    altered, retention = {}, _retention_ms(feed.topics, kind)
    if _SIZE in current and int(current[_SIZE]) < _wanted_bytes(feed):
        altered[_SIZE] = str(_wanted_bytes(feed))
    if retention not in (_retention_ms(Topics(), kind), current.get("retention.ms")):
        altered["retention.ms"] = retention
    return altered


def refuse_compaction(topic: str, current: Mapping[str, str]) -> None:
    if "compact" in current.get("cleanup.policy", ""):
        raise SettingsError(
            f"{topic} has cleanup.policy={current['cleanup.policy']}, so Kafka removes messages "
            "that are still needed. Run: kafka-configs.sh --bootstrap-server $STREAMS_KAFKA "
            f"--alter --topic {topic} --add-config cleanup.policy=delete"
        )


def risks(
    feed: Feed, kind: Kind, current: Mapping[str, str], replicas: int, brokers: int
) -> Iterator[str]:
    """Say how a topic could lose or refuse messages. What the feed file asks for is no risk."""
    if kind == "snapshots" and current.get("message.timestamp.type") == "CreateTime":
        yield "message.timestamp.type should be LogAppendTime, or a wrong clock can end polls early"
    if current.get("unclean.leader.election.enable") == "true" and replicas > 1:
        yield "unclean.leader.election.enable should be false, or a failover can lose messages"
    if replicas < (wanted := feed.topics.replication or min(REPLICAS, brokers)):
        yield f"the replication factor is {replicas}, and should be {wanted}"
    in_sync = feed.topics.min_in_sync or min(replicas, REPLICAS) - 1
    if int(current.get("min.insync.replicas", in_sync)) < in_sync:
        yield f"min.insync.replicas should be {in_sync}, or one broker's loss can lose messages"
    if int(current.get(_SIZE, least := feed.limits.message_bytes_min)) < least:
        yield f"{_SIZE} should be {least} or more, or a large row stops its partition"
    if retention := changes(feed, kind, current).get("retention.ms"):
        yield f"retention.ms should be {retention}, as the feed file says"


def _retention_ms(topics: Topics, kind: Kind) -> str:
    return str(round(getattr(topics, f"{kind}_retention") * 1000))


def _wanted_bytes(feed: Feed) -> int:
    # A delta holds two rows, one of which may be from before the limit was lowered.
    return feed.topics.message_bytes or 3 * feed.limits.row_bytes + (2 << 20)


KINDS: tuple[Kind, ...] = ("snapshots", "deltas", "polls", "quarantine")
PARTITIONS = 4
FIRST, END = -2, -1
"""Kafka's stand-ins for a time, when asking for an offset."""
_SETTLE_SECONDS = 30
_TURN_SECONDS = 15
_ANSWER_SECONDS = _SETTLE_SECONDS + REQUEST_SECONDS
"""Longer than any request's own limit, so that no answer will come later."""
_FIRST_TRY_SECONDS = 1
_TOO_FEW_BROKERS = KafkaError.INVALID_REPLICATION_FACTOR
_NO_CONFIG = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_AUTHORIZATION_FAILED)
NO_ID = "A" * 22
"""The id of every topic on a broker that has no topic ids."""

Answer = TypeVar("Answer")


def topic_name(feed: str, kind: Kind) -> str:
    return f"{feed}.{kind}"


class Topic(msgspec.Struct, frozen=True):
    id: str
    partitions: int
    replicas: int = 1

    @classmethod
    def of(cls, description: Any) -> "Topic":
        replicas = min((len(partition.replicas) for partition in description.partitions), default=1)
        return cls(str(description.topic_id), len(description.partitions), replicas)


def may_be_same(one_id: str, other_id: str) -> bool:
    """Whether two topic ids may name one topic. A zero id says nothing."""
    return one_id == other_id or NO_ID in (one_id, other_id)


def partitions_of(feed: str, topics: dict[Kind, Topic]) -> list[tuple[str, int]]:
    """List every partition of a feed's topics, as a topic's name and a number."""
    return [
        (topic_name(feed, kind), number)
        for kind, topic in topics.items()
        for number in range(topic.partitions)
    ]


class Admin:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.producers = ProducerPool(cluster)
        self._creating, self._renewing = threading.Lock(), threading.Lock()
        self._connect()

    def _connect(self) -> None:
        with self.cluster.errors():
            self.client = AdminClient(self.cluster.settings(SILENCE_DEFAULTS, {}))
        self._youth = Deadline.after(REQUEST_SECONDS)

    def result(self, future: Any, *harmless: int) -> Any:
        """An admin request's result; None if it failed with one of the `harmless` codes."""
        try:
            return future.result(_ANSWER_SECONDS)
        except TimeoutError:
            raise self.failure(KafkaError._TIMED_OUT) from None
        except KafkaException as exception:
            if exception.args[0].code() in harmless:
                return None
            raise self.failure(exception.args[0]) from None

    def failure(self, error: KafkaError | int) -> StreamsError:
        """Explain a request's error, and see to it that the next request does not meet it too."""
        self.client.poll(0)  # hear why the brokers cannot be reached
        failure = self.cluster.explained(KafkaError(error) if isinstance(error, int) else error)
        if isinstance(failure, Unavailable):
            self._renew()
            # Or librdkafka would keep asking the broker that it has chosen, even a dead one.
            with suppress(KafkaException):
                self.client.list_topics(timeout=_FIRST_TRY_SECONDS)
        return failure

    def _renew(self) -> None:
        """Replace the client, whose silent connections would each cost a request of their own.

        The old one ends, in a thread, once the other threads' requests on it are over.
        """
        with self._renewing:
            if self._youth.expired:
                in_thread(partial(lambda _old: Deadline().sleep(_ANSWER_SECONDS), self.client))
                self._connect()

    def describe(self, feed: str) -> dict[Kind, Topic]:
        """Those of the feed's topics that exist."""
        names = {kind: topic_name(feed, kind) for kind in KINDS}
        topics = self.asking(partial(self._describe, list(names.values())))
        return {kind: topics[name] for kind, name in names.items() if name in topics}

    def topic(self, name: str) -> Topic | None:
        """Describe one topic, for a client that may have no right to the feed's others."""
        return self.asking(partial(self._describe, [name])).get(name)

    def deltas_topic(self, feed: str) -> Topic:
        name = topic_name(feed, "deltas")
        if topic := self.topic(name):
            return topic
        raise StreamsError(f"there is no topic {name}: check the feed's name, or run it first")

    def create_topic(
        self, name: str, partitions: int, replication: int | None, config: dict[str, str]
    ) -> None:
        """Create a topic that is not one of a feed's four, unless it exists."""
        wanted = NewTopic(name, partitions, replication or -1, config=config)
        futures = self.client.create_topics([wanted], request_timeout=_SETTLE_SECONDS)
        self.result(futures[name], KafkaError.TOPIC_ALREADY_EXISTS)

    def retention(self, topics: list[str]) -> dict[str, float]:
        """Each topic's retention in seconds, if it has a limit and we may read it."""
        configs = self.asking(partial(self._configs, topics))
        limits = {topic: int(config.get("retention.ms", -1)) for topic, config in configs.items()}
        return {topic: ms / 1000 for topic, ms in limits.items() if ms >= 0}

    def tombstone_seconds(self, topic: str) -> float | None:
        """Say how long a compacted topic keeps a tombstone, if we may read its settings."""
        config = self.asking(partial(self._configs, [topic])).get(topic, {})
        if "compact" not in config.get("cleanup.policy", ""):
            return None
        return int(config.get("delete.retention.ms", 0)) / 1000

    def asking(self, request: Callable[[float], Answer]) -> Answer:
        """Make a request that takes a timeout: briefly at first, in case its broker has died."""
        with suppress(Unavailable):
            return request(_FIRST_TRY_SECONDS)
        return request(REQUEST_SECONDS)

    def _describe(self, names: list[str], seconds: float) -> dict[str, Topic]:
        futures = self.client.describe_topics(TopicCollection(names), request_timeout=seconds)
        return {
            name: Topic.of(topic)
            for name, future in futures.items()
            if (topic := self.result(future, KafkaError.UNKNOWN_TOPIC_OR_PART))
        }

    @contextmanager
    def turn_to_create(self) -> Iterator[None]:
        """Let one feed at a time make its topics.

        A broker answers one connection's requests in order, so many at once all run out of time.
        """
        if not self._creating.acquire(timeout=_TURN_SECONDS):
            raise Unavailable("the topics of other feeds are still being created")
        try:
            yield
        finally:
            self._creating.release()

    def create(self, feed: Feed, partitions: int) -> dict[Kind, Topic]:
        """Create those that are missing, and wait until the brokers serve all four."""
        if missing := set(KINDS) - self.describe(feed.name).keys():
            # Asking for the most first, since the brokers list only those of them that are up.
            most = feed.topics.replication or max(REPLICAS, feed.topics.min_in_sync or 1)
            least = feed.topics.replication or feed.topics.min_in_sync or 1
            for replicas in range(most, least - 1, -1):
                if self._create(feed, missing, partitions, replicas, insist=replicas == least):
                    break
        return self._settled(feed.name, len(KINDS))

    def _create(
        self, feed: Feed, kinds: set[Kind], partitions: int, replicas: int, *, insist: bool
    ) -> bool:
        """Returns False if there are too few brokers, unless we `insist`."""
        wanted = [
            NewTopic(topic_name(feed.name, kind), partitions, replicas, config=config)
            for kind in kinds
            for config in [for_new_topic(feed, kind, replicas)]
        ]
        harmless = [KafkaError.TOPIC_ALREADY_EXISTS, *([] if insist else [_TOO_FEW_BROKERS])]
        for future in self.client.create_topics(wanted, request_timeout=_SETTLE_SECONDS).values():
            self.result(future, *harmless)
            if (error := future.exception()) and error.args[0].code() == _TOO_FEW_BROKERS:
                return False
        return True

    def adjust(self, feed: Feed) -> None:
        """Apply a raised size, and each retention that the feed file changes, if we may."""
        for kind, current in self._feed_configs(feed.name).items():
            topic = topic_name(feed.name, kind)
            entries = [
                ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
                for name, value in changes(feed, kind, current).items()
            ]
            if entries:
                resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
                altering = self.client.incremental_alter_configs(
                    [resource], request_timeout=REQUEST_SECONDS
                )
                with suppress(SettingsError):  # `risks` says what is left to do
                    self.result(altering[resource])

    def risks(self, feed: Feed) -> list[str]:
        """What could lose messages on the feed's topics. Raises if one of them is compacted."""
        topics, configs = self.describe(feed.name), self._feed_configs(feed.name)
        brokers = len(self.asking(self._describe_cluster).nodes)
        names: dict[str, list[str]] = {}
        for kind, topic in topics.items():
            name, config = topic_name(feed.name, kind), configs.get(kind, {})
            refuse_compaction(name, config)
            for risk in risks(feed, kind, config, topic.replicas, brokers):
                names.setdefault(risk, []).append(name)
        return [f"{', '.join(affected)}: {risk}" for risk, affected in names.items()]

    def cluster_id(self) -> str | None:
        return self.asking(self._describe_cluster).cluster_id or None

    def _describe_cluster(self, seconds: float) -> Any:
        return self.result(self.client.describe_cluster(request_timeout=seconds))

    def _feed_configs(self, feed: str) -> dict[Kind, dict[str, str]]:
        configs = self.asking(partial(self._configs, [topic_name(feed, kind) for kind in KINDS]))
        return {
            kind: configs[name] for kind in KINDS if (name := topic_name(feed, kind)) in configs
        }

    def _configs(self, topics: list[str], seconds: float) -> dict[str, dict[str, str]]:
        """The settings of those topics that exist, and that we may ask about."""
        resources = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        futures = self.client.describe_configs(resources, request_timeout=seconds)
        return {
            resource.name: {name: e.value for name, e in entries.items() if e.value is not None}
            for resource, future in futures.items()
            if (entries := self.result(future, *_NO_CONFIG))
        }

    def delete(self, feed: str) -> None:
        names = [topic_name(feed, kind) for kind in KINDS]
        for future in self.client.delete_topics(names, request_timeout=_SETTLE_SECONDS).values():
            self.result(future, KafkaError.UNKNOWN_TOPIC_OR_PART)
        self._settled(feed, 0)

    def offsets(self, topic: str, partitions: Iterable[int], time_ms: int) -> dict[int, int]:
        """By partition: the first offset at or after a time (-1 if none), or `FIRST` or `END`."""
        answers = self.offsets_in([(topic, partition) for partition in partitions], time_ms)
        return {partition: offset for (_, partition), offset in answers.items()}

    def offsets_in(
        self, partitions: list[tuple[str, int]], time_ms: int
    ) -> dict[tuple[str, int], int]:
        """The same for the partitions of several topics, in one request to each broker."""
        return self.asking(partial(self._offsets, partitions, time_ms))

    def _offsets(
        self, partitions: list[tuple[str, int]], time_ms: int, seconds: float
    ) -> dict[tuple[str, int], int]:
        spec = OffsetSpec.for_timestamp(time_ms)
        wanted = {TopicPartition(*partition): spec for partition in partitions}
        futures = self.client.list_offsets(wanted, request_timeout=seconds)
        offsets = {(at.topic, at.partition): self.result(one).offset for at, one in futures.items()}
        # When a leader cannot be reached, librdkafka may give OFFSET_INVALID and no error.
        if min(offsets.values(), default=0) < (0 if time_ms in (FIRST, END) else -1):
            raise self.failure(KafkaError.LEADER_NOT_AVAILABLE)
        return offsets

    def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        """The first offset that is still there, and the end."""
        first, end = (self.offsets(topic, [partition], at)[partition] for at in (FIRST, END))
        return first, end

    def _settled(self, feed: str, count: int) -> dict[Kind, Topic]:
        for _ in Deadline.after(_SETTLE_SECONDS).tries(0.05):
            topics = self.describe(feed)
            if len(topics) == count and (not topics or self._are_led(feed, topics)):
                return topics
        raise Unavailable(f"Kafka did not settle the topics of {feed} in {_SETTLE_SECONDS} s")

    def _are_led(self, feed: str, topics: dict[Kind, Topic]) -> bool:
        try:
            self.offsets_in(partitions_of(feed, topics), END)
        except Unavailable:
            return False
        return True
