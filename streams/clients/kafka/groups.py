"""Consumer groups as the brokers see them: their members, offsets and topics."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, TopicPartition

from streams.clients.kafka.cluster import REQUEST_SECONDS, Cluster
from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition
from streams.clients.kafka.topics import Admin, awaiting_coordinator
from streams.core.errors import Unavailable
from streams.core.protocol.position import stage_groups
from streams.feed.connections import Connections
from streams.service.log import log
from streams.service.processes import Sandbox

NOT_FOR_US = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.GROUP_AUTHORIZATION_FAILED)
_SEARCH_EVERY_SECONDS = 15
_ANSWER_SECONDS = 120
_Answer = TypeVar("_Answer")


def names(admin: Admin) -> list[str]:
    listing = admin.client.list_consumer_groups(request_timeout=REQUEST_SECONDS)
    return sorted(group.group_id for group in admin.result(listing).valid)


@awaiting_coordinator
def members(admin: Admin, groups: list[str]) -> dict[str, tuple[int, set[str]]]:
    """How many members each group has, and the topics that they are assigned."""
    futures: dict[str, Any] = {}
    for name in groups:
        futures |= admin.client.describe_consumer_groups([name], request_timeout=REQUEST_SECONDS)
    by_group = {}
    for name, future in futures.items():
        running = getattr(admin.result(future, *NOT_FOR_US), "members", [])
        by_group[name] = (
            len(running),
            {at.topic for one in running for at in one.assignment.topic_partitions},
        )
    return by_group


@awaiting_coordinator
def committed(
    admin: Admin,
    wanted: Mapping[str, list[KafkaPartition]],
    *,
    strict: bool = False,
) -> dict[str, dict[KafkaPartition, CommittedOffset]]:
    """Each group's offsets. Unless `strict`, those that cannot be read are left out."""
    futures: dict[str, Any] = {}
    for name, partitions in wanted.items():
        request = ConsumerGroupTopicPartitions(
            name, [TopicPartition(*partition) for partition in partitions]
        )
        futures |= admin.client.list_consumer_group_offsets(
            [request], request_timeout=REQUEST_SECONDS
        )
    by_group = {}
    for name, future in futures.items():
        result = _checked(admin, future) if strict else admin.result(future, *NOT_FOR_US)
        by_group[name] = {
            KafkaPartition(one.topic, one.partition): CommittedOffset(
                one.offset, one.metadata or ""
            )
            for one in (result.topic_partitions if result else [])
            if one.offset >= 0
        }
    return by_group


@awaiting_coordinator
def commit(admin: Admin, group: str, offsets: Mapping[KafkaPartition, CommittedOffset]) -> None:
    """Set a group's offsets. The broker refuses this while the group has members."""
    wanted = [TopicPartition(*partition, *at) for partition, at in offsets.items()]
    futures = admin.client.alter_consumer_group_offsets(
        [ConsumerGroupTopicPartitions(group, wanted)], request_timeout=REQUEST_SECONDS
    )
    _checked(admin, futures[group])


@awaiting_coordinator
def delete(admin: Admin, groups: list[str]) -> None:
    """Delete those of these groups that exist. The broker refuses one that has members."""
    futures = admin.client.delete_consumer_groups(groups, request_timeout=REQUEST_SECONDS)
    for future in futures.values():
        admin.result(future, KafkaError.GROUP_ID_NOT_FOUND)


def forget(admin: Admin, group: str, topic: str) -> bool:
    """Delete a stopped group's offsets on one topic. Returns whether it had any."""
    futures = admin.client.list_consumer_group_offsets(
        [ConsumerGroupTopicPartitions(group)], request_timeout=REQUEST_SECONDS
    )
    every = _checked(admin, futures[group]).topic_partitions or []
    others = {
        KafkaPartition(one.topic, one.partition): CommittedOffset(one.offset, one.metadata or "")
        for one in every
        if one.topic != topic
    }
    if len(others) == len(every):
        return False
    # The client can only delete a whole group.
    admin.result(
        admin.client.delete_consumer_groups([group], request_timeout=REQUEST_SECONDS)[group]
    )
    if others:
        commit(admin, group, others)
    return True


def _checked(admin: Admin, future: Any) -> Any:
    result = admin.result(future)
    for one in result.topic_partitions:
        if one.error is not None:
            raise admin.cluster.explained(one.error)
    return result


def _readers_by_topic(admin: Admin) -> dict[str, set[str]]:
    listed = set(names(admin))
    for feed in {name.rpartition(".")[0] for name in listed}:
        if (stages := set(stage_groups(feed))) <= listed:
            listed -= stages
    offsets = {
        name: admin.client.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(name)], request_timeout=REQUEST_SECONDS
        )[name]
        for name in listed
    }
    readers = defaultdict(set)
    for name, (_, topics) in members(admin, sorted(listed)).items():
        answer = admin.result(offsets[name], *NOT_FOR_US)
        stored = (answer.topic_partitions if answer else None) or []
        for topic in topics | {one.topic for one in stored if one.offset >= 0}:
            readers[topic].add(name)
    return readers


@cache
def _own_admin(connections: Connections) -> Admin:
    return Admin(Cluster(connections))


def _ask_own_admin(connections: Connections, request: Callable[..., Any], *given: Any) -> Any:
    return request(_own_admin(connections), *given)


class GroupDirectory:
    """Asks about consumer groups for whoever watches them."""

    def __init__(self, admin: Admin, connections: Connections) -> None:
        self._admin = admin
        self._connections = connections
        self._sandbox = Sandbox()
        self._lock = threading.Lock()
        self._readers: dict[str, set[str]] = {}
        self._search_at = 0.0
        self._failure: tuple[float, str] = (0.0, "")

    def ask(self, request: Callable[..., _Answer], *given: Any) -> _Answer:
        """Make one of this module's requests. A service makes it in a child process, since
        librdkafka can abort in it when a broker goes away (confluentinc/librdkafka#4605)."""
        if not log.is_service:
            return request(self._admin, *given)
        call: Callable[[], _Answer] = partial(_ask_own_admin, self._connections, request, *given)
        return self._sandbox.call(call, _ANSWER_SECONDS)

    def readers_of(self, topic: str) -> list[str]:
        """List the groups that have offsets on a topic or are reading it, but for our stages'."""
        asked_at = time.monotonic()
        with self._lock:
            if self._failure[0] > asked_at:  # so that the feeds do not wait out an outage in turns
                raise Unavailable(self._failure[1])
            if asked_at >= self._search_at:
                try:
                    self._readers = self.ask(_readers_by_topic)
                except Unavailable as error:
                    self._failure = time.monotonic(), str(error)
                    raise
                self._search_at = time.monotonic() + _SEARCH_EVERY_SECONDS
            return sorted(self._readers.get(topic, ()))
