"""What the brokers know of a feed's consumer groups."""

import time
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, TopicPartition
from confluent_kafka.admin import ConfigResource, ResourceType

from streams.core.errors import SettingsError, Unavailable
from streams.core.groups import differ_group, ledger_group
from streams.kafka.cluster import REQUEST_SECONDS
from streams.kafka.consumer import Position, Receiver, Slot
from streams.kafka.topics import END, FIRST, Admin, Kind, Topic, topic_name
from streams.monitor.facts import Group, Lag, Role
from streams.monitor.ledger_facts import position_in, replay_of

_SEARCH_EVERY_SECONDS = 15
_NOT_FOR_US = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.GROUP_AUTHORIZATION_FAILED)


class KafkaGroups:
    """It joins no group, and commits nothing."""

    def __init__(self, admin: Admin, feed: str) -> None:
        self._admin = admin
        self._feed = feed
        self._subscribers: list[str] = []
        self._search_at = 0.0
        self._appended_at: dict[tuple[Slot, int], float] = {}

    def read(self, topics: dict[Kind, Topic], epoch: int | None, window: float) -> list[Group]:
        slots = {
            kind: [Slot(topic_name(self._feed, kind), n) for n in range(topic.partitions)]
            for kind, topic in topics.items()
        }
        wanted: dict[str, tuple[Role, list[Slot]]] = {
            differ_group(self._feed): ("differ", slots["snapshots"]),
            ledger_group(self._feed): (
                "ledger writer",
                slots["deltas"] + slots["polls"] + slots["quarantine"],
            ),
        }
        searching = time.monotonic() >= self._search_at
        for name in self._all_groups() if searching else self._subscribers:
            wanted.setdefault(name, ("subscriber", slots["deltas"]))
        # Offsets before ends, or a quick group would seem to be past the end.
        committed = self._committed({name: its for name, (_, its) in wanted.items()})
        members = {
            name: count
            for name, (count, reads_deltas) in self._members(list(wanted)).items()
            if committed[name] or reads_deltas or wanted[name][0] != "subscriber"
        }
        self._subscribers = [name for name in members if wanted[name][0] == "subscriber"]
        if searching:
            self._search_at = time.monotonic() + _SEARCH_EVERY_SECONDS
        logs = _Logs(self._admin, self._feed, topics, window)
        groups = []
        appended_at: dict[tuple[Slot, int], float] = {}
        for name, count in members.items():
            role, its = wanted[name]
            positions = committed[name]
            # Where another client starts on a partition without an offset is its own setting.
            foreign = not any(position_in(at.note) for at in positions.values())
            if role == "subscriber" and foreign and positions:
                its = list(positions)
            lags = [logs.lag(slot, positions.get(slot), epoch) for slot in its]
            appended_at |= self._date(lags, logs)
            groups.append(Group(name=name, role=role, members=count, partitions=lags))
        self._appended_at = appended_at
        return groups

    def _all_groups(self) -> list[str]:
        listing = self._admin.client.list_consumer_groups(request_timeout=REQUEST_SECONDS)
        return sorted(group.group_id for group in self._admin.result(listing).valid)

    def _committed(self, wanted: dict[str, list[Slot]]) -> dict[str, dict[Slot, Position]]:
        futures: dict[str, Any] = {}
        for name, slots in wanted.items():
            request = ConsumerGroupTopicPartitions(name, [TopicPartition(*slot) for slot in slots])
            futures |= self._admin.client.list_consumer_group_offsets(
                [request], request_timeout=REQUEST_SECONDS
            )
        results = {name: self._admin.result(one, *_NOT_FOR_US) for name, one in futures.items()}
        return {
            name: {
                Slot(place.topic, place.partition): Position(place.offset, place.metadata or "")
                for place in (result.topic_partitions if result else [])
                if place.offset >= 0
            }
            for name, result in results.items()
        }

    def _members(self, names: list[str]) -> dict[str, tuple[int, bool]]:
        """How many each group has, and whether one of them is assigned the feed's deltas."""
        futures = {
            name: future
            for name in names
            for future in self._admin.client.describe_consumer_groups(
                [name], request_timeout=REQUEST_SECONDS
            ).values()
        }
        found, deltas = {}, topic_name(self._feed, "deltas")
        for name, future in futures.items():
            members = getattr(self._admin.result(future, *_NOT_FOR_US), "members", [])
            places = (at for member in members for at in member.assignment.topic_partitions)
            found[name] = len(members), any(place.topic == deltas for place in places)
        return found

    def _date(self, lags: list[Lag], logs: "_Logs") -> dict[tuple[Slot, int], float]:
        """Fill in each lag's age. Where only transaction markers are unread, there is no lag."""
        behind = {Slot(lag.topic, lag.partition): lag for lag in lags if lag.messages}
        starts = {slot: max(lag.offset, logs.first[slot]) for slot, lag in behind.items()}
        known = self._appended_at
        times = {slot: known[slot, at] for slot, at in starts.items() if (slot, at) in known}
        times |= self._peek({slot: at for slot, at in starts.items() if slot not in times}, logs)
        now = time.time()
        for slot, lag in behind.items():
            if slot in times:
                lag.seconds = max(now - times[slot], 0)
                if lag.retention is not None:
                    lag.retention_left = max(lag.retention - lag.seconds, 0)
            if lag.offset < logs.first[slot]:
                lag.retention_left = 0
            elif slot not in times:
                lag.messages = 0
        return {(slot, starts[slot]): at for slot, at in times.items()}

    def _peek(self, starts: dict[Slot, int], logs: "_Logs") -> dict[Slot, float]:
        """When the first message that a reader would get from each start was appended."""
        waiting = {slot: at for slot, at in starts.items() if at < logs.end[slot]}
        times: dict[Slot, float] = {}
        if not waiting:
            return times
        deadline = time.monotonic() + 2 * REQUEST_SECONDS
        with Receiver(self._admin.cluster, differ_group(self._feed)) as receiver:
            receiver.assign(waiting)
            while waiting:
                for slot, messages in receiver.fetch().items():
                    if slot in waiting and (messages[0].offset() or 0) < logs.end[slot]:
                        times[slot] = messages[0].timestamp()[1] / 1000
                    receiver.at_end.add(slot)
                for slot in receiver.at_end & waiting.keys():
                    receiver.unassign(slot)
                    del waiting[slot]
                if waiting and time.monotonic() > deadline:
                    raise Unavailable(f"Kafka sent nothing of {next(iter(waiting)).topic} in time")
        return times


class _Logs:
    """Each partition's bounds, retention, and rate of arrival."""

    def __init__(self, admin: Admin, feed: str, topics: dict[Kind, Topic], window: float) -> None:
        widths = {topic_name(feed, kind): topic.partitions for kind, topic in topics.items()}
        since_ms = max(int((time.time() - window) * 1000), 0)
        self.first, self._recent, self.end = (
            {
                Slot(name, partition): offset
                for name, width in widths.items()
                for partition, offset in admin.offsets(name, range(width), at).items()
            }
            for at in (FIRST, since_ms, END)
        )
        self._window = window
        self._retention = _retention(admin, list(widths))

    def lag(self, slot: Slot, committed: Position | None, epoch: int | None) -> Lag:
        offset, end = committed.offset if committed else self.first[slot], self.end[slot]
        position = position_in(committed.note) if committed else None
        replay_to = replay_of(committed.note, epoch) if committed else None
        return Lag(
            topic=slot.topic,
            partition=slot.partition,
            offset=offset,
            done=position.seq if position else offset,
            messages=max(end - offset, 0),
            retention=self._retention.get(slot.topic),
            arriving=(end - self._recent[slot]) / self._window if self._recent[slot] >= 0 else 0,
            replay_to=replay_to,
            excused=replay_to is not None,
        )


def _retention(admin: Admin, topics: list[str]) -> dict[str, float]:
    """The brokers' own setting, for the topics that have a limit that we may read."""
    resources = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
    futures = admin.client.describe_configs(resources, request_timeout=REQUEST_SECONDS)
    try:
        found = {r.name: int(admin.result(futures[r])["retention.ms"].value) for r in resources}
    except SettingsError:
        return {}
    return {topic: ms / 1000 for topic, ms in found.items() if ms >= 0}
