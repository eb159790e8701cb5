"""Consumer groups as the brokers see them: their members, offsets and topics."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient

from streams.clients.kafka.cluster import REQUEST_SECONDS, Cluster, NoCoordinator
from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition, committed_offsets
from streams.clients.kafka.topics import Admin
from streams.core.protocol.position import group_running, stage_groups
from streams.feed.connections import Connections
from streams.service.deadline import Deadline, SharedAnswer
from streams.service.log import log
from streams.service.processes import Sandbox

NOT_FOR_US = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.GROUP_AUTHORIZATION_FAILED)
_SEARCH_EVERY_SECONDS = 15
_COORDINATOR_SECONDS = 20
_COMMAND_SECONDS, _CHILD_SECONDS = 10, 120
_UNTIMED = 3600
"""The longest timeout that librdkafka takes. It aborts the process if a request about a group times
out and the coordinator comes back later (confluentinc/librdkafka#4605). So `_ask` keeps the time,
and the client is gone, with the request, long before."""
_Wanted = Mapping[str, list[KafkaPartition] | None]
"""By group, the partitions whose offsets are wanted, or None for all."""
_Request = Callable[..., dict[str, Any]]
"""One of the admin client's requests about groups."""


def _ask(
    admin: Admin, request: _Request, subjects: Iterable[Any], *harmless: int
) -> dict[str, Any]:
    """Make a request for each subject, and give the answers by group. `harmless` errors give None.

    librdkafka does not ask again while a group has no coordinator, so this does.
    """

    def ask() -> dict[str, Any]:
        futures: dict[str, Any] = {}
        for subject in asked:
            futures |= request(admin.client, [subject], request_timeout=_UNTIMED)
        if wait(futures.values(), REQUEST_SECONDS).not_done:
            raise admin.failure(KafkaError._TIMED_OUT)
        return {name: admin.result(future, *harmless) for name, future in futures.items()}

    asked = list(subjects)
    for _ in Deadline.after(_COORDINATOR_SECONDS).tries(0.2):
        with suppress(NoCoordinator):
            return ask()
    return ask()


def names(admin: Admin) -> list[str]:
    listing = admin.client.list_consumer_groups(request_timeout=REQUEST_SECONDS)
    return sorted(group.group_id for group in admin.result(listing).valid)


def members(admin: Admin, groups: list[str]) -> dict[str, tuple[int, set[str]]]:
    """How many members each group has, and the topics that they are assigned."""
    described = _ask(admin, AdminClient.describe_consumer_groups, groups, *NOT_FOR_US)
    running: dict[str, list[Any]] = {
        name: group.members if group else [] for name, group in described.items()
    }
    return {
        name: (len(some), {at.topic for one in some for at in one.assignment.topic_partitions})
        for name, some in running.items()
    }


def any_running(admin: Admin, *groups: str) -> bool:
    """Whether one of these groups has a member. Raises if we may not ask."""
    request, harmless = AdminClient.describe_consumer_groups, KafkaError.GROUP_ID_NOT_FOUND
    return any(group and group.members for group in _ask(admin, request, groups, harmless).values())


def refuse_running(admin: Admin, group: str) -> None:
    if any_running(admin, group):
        raise group_running(group)


def committed(
    admin: Admin, wanted: _Wanted, *, strict: bool = False
) -> dict[str, dict[KafkaPartition, CommittedOffset]]:
    """Give each group's offsets. Unless `strict`, those that cannot be read are left out.

    Ask for the groups' members just before, which checks their coordinators. If this request meets
    a broker that is no longer one, librdkafka crashes (confluentinc/librdkafka#5040).
    """
    subjects = (
        ConsumerGroupTopicPartitions(name, [TopicPartition(*one) for one in some] if some else None)
        for name, some in wanted.items()
    )
    harmless = () if strict else NOT_FOR_US
    answers = _ask(admin, AdminClient.list_consumer_group_offsets, subjects, *harmless)
    return {
        name: committed_offsets(admin.cluster, (one and one.topic_partitions) or [], strict=strict)
        for name, one in answers.items()
    }


def commit(admin: Admin, group: str, offsets: Mapping[KafkaPartition, CommittedOffset]) -> None:
    """Set a group's offsets. The broker refuses this while the group has members."""
    wanted = [TopicPartition(*partition, *at) for partition, at in offsets.items()]
    subject = ConsumerGroupTopicPartitions(group, wanted)
    answers = _ask(admin, AdminClient.alter_consumer_group_offsets, [subject])
    committed_offsets(admin.cluster, answers[group].topic_partitions or [])


def delete(admin: Admin, groups: list[str]) -> None:
    """Delete those of these groups that exist. The broker refuses one that has members."""
    _ask(admin, AdminClient.delete_consumer_groups, groups, KafkaError.GROUP_ID_NOT_FOUND)


def forget(admin: Admin, group: str, topic: str) -> bool:
    """Delete a stopped group's offsets on one topic. Returns whether it had any."""
    every = committed(admin, {group: None}, strict=True)[group]
    others = {partition: at for partition, at in every.items() if partition.topic != topic}
    if len(others) == len(every):
        return False
    delete(admin, [group])  # the client can only delete a whole group
    if others:
        commit(admin, group, others)
    return True


class GroupState(NamedTuple):
    members: int
    assigned: set[str]
    """The topics that its members are reading."""
    offsets: dict[KafkaPartition, CommittedOffset]


def _states(admin: Admin, wanted: _Wanted) -> dict[str, GroupState]:
    running = members(admin, list(wanted))
    return {name: GroupState(*running[name], at) for name, at in committed(admin, wanted).items()}


@cache
def _own_admin(connections: Connections) -> Admin:
    return Admin(Cluster(connections))


def _states_in_child(connections: Connections, wanted: _Wanted) -> dict[str, GroupState]:
    return _states(_own_admin(connections), wanted)


class GroupDirectory:
    """Asks about consumer groups for whoever watches them. A process's feeds share one."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._sandbox, self._short_command = Sandbox(), Deadline.after(_COMMAND_SECONDS)
        self._readers = SharedAnswer(self._readers_by_topic, _SEARCH_EVERY_SECONDS)

    def states(self, wanted: _Wanted) -> dict[str, GroupState]:
        """A process of ours that keeps asking does so from a child, since sooner or later a
        coordinator moves between the two requests: see `committed`."""
        if not (log.owns_process and self._short_command.expired):
            return _states(self._admin, wanted)
        ask = partial(_states_in_child, self._admin.cluster.connections, wanted)
        return self._sandbox.call(ask, _CHILD_SECONDS)

    def readers_of(self, topic: str) -> list[str]:
        """List the groups that have offsets on a topic or are reading it, but for our stages'."""
        return sorted(self._readers.get().get(topic, ()))

    def _readers_by_topic(self) -> dict[str, set[str]]:
        listed = set(names(self._admin))
        for feed in {name.rpartition(".")[0] for name in listed}:
            if (stages := set(stage_groups(feed))) <= listed:
                listed -= stages
        readers = defaultdict(set)
        for name, state in self.states(dict.fromkeys(listed)).items():
            for topic in state.assigned | {partition.topic for partition in state.offsets}:
                readers[topic].add(name)
        return readers
