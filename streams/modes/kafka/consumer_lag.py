"""What the brokers know of a feed's consumer groups."""

import time

from streams.clients.kafka import groups as consumer_groups
from streams.clients.kafka.cluster import REQUEST_SECONDS
from streams.clients.kafka.consumer import CommittedOffset, Receiver, Slot
from streams.clients.kafka.groups import GroupDirectory
from streams.clients.kafka.topics import END, FIRST, KINDS, Admin, Kind, Topic, slots_of, topic_name
from streams.core.errors import Unavailable
from streams.core.health import Group, Lag, Role
from streams.core.protocol.position import differ_group, ledger_group, position_in, replay_of
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch


class KafkaLag:
    """It joins no group, and commits nothing."""

    def __init__(self, admin: Admin, directory: GroupDirectory, feed: str) -> None:
        self._admin = admin
        self._directory = directory
        self._feed = feed
        self._appended_at: dict[tuple[Slot, int], float] = {}

    def read(self, database: Database | None, epoch: Epoch | None, window: float) -> list[Group]:
        topics = self._admin.describe(self._feed)
        if len(topics) < len(KINDS):
            return []
        return self._read(topics, epoch.number if epoch else None, window)

    def _read(self, topics: dict[Kind, Topic], epoch: int | None, window: float) -> list[Group]:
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
        for name in self._directory.readers_of(topic_name(self._feed, "deltas")):
            wanted.setdefault(name, ("subscriber", slots["deltas"]))
        # Offsets before ends, or a quick group would seem to be past the end.
        committed = consumer_groups.committed(
            self._admin, {name: its for name, (_, its) in wanted.items()}
        )
        members = {
            name: count
            for name, (count, assigned) in consumer_groups.members(
                self._admin, list(wanted)
            ).items()
            if committed[name]
            or topic_name(self._feed, "deltas") in assigned
            or wanted[name][0] != "subscriber"
        }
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
        slots, since_ms = slots_of(feed, topics), max(int((time.time() - window) * 1000), 0)
        self.first, self._recent, self.end = (
            admin.offsets_in(slots, at) for at in (FIRST, since_ms, END)
        )
        self._window = window
        self._retention = admin.retention([topic_name(feed, kind) for kind in topics])

    def lag(self, slot: Slot, committed: CommittedOffset | None, epoch: int | None) -> Lag:
        offset, end = committed.offset if committed else self.first[slot], self.end[slot]
        position = position_in(committed.note) if committed else None
        replay_to = replay_of(committed.note, epoch) if committed else None
        return Lag(
            topic=slot.topic,
            partition=slot.partition,
            offset=offset,
            done=position.seq if position else offset,
            written=int(committed.note) if committed and committed.note.isdecimal() else 0,
            messages=max(end - offset, 0),
            retention=self._retention.get(slot.topic),
            arriving=(end - self._recent[slot]) / self._window if self._recent[slot] >= 0 else 0,
            replay_to=replay_to,
            excused=replay_to is not None,
        )
