"""What the brokers know of a feed's consumer groups."""

import time
from collections import defaultdict
from typing import NamedTuple

from streams.clients.kafka.cluster import REQUEST_SECONDS
from streams.clients.kafka.consumer import (
    CommittedOffset,
    KafkaPartition,
    Message,
    Receiver,
    stalled,
)
from streams.clients.kafka.groups import GroupDirectory
from streams.clients.kafka.snapshot_wire import row_count
from streams.clients.kafka.topics import (
    END,
    FIRST,
    KINDS,
    Admin,
    Kind,
    Topic,
    partitions_of,
    topic_name,
)
from streams.core.health import Group, Lag, Role
from streams.core.protocol.position import differ_group, ledger_group, position_in, replay_of
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch

_SAMPLE_MESSAGES = 64


class _Unread(NamedTuple):
    """What the first few unread messages of a partition show."""

    appended_at: float
    rows_a_message: float


_Span = tuple[KafkaPartition, int, int | None]
"""A partition, its first unread offset and, where a look goes beyond that message, its end."""


class KafkaLag:
    """Measures the lag of a feed's consumer groups. It joins none, and commits nothing."""

    def __init__(self, admin: Admin, directory: GroupDirectory, feed: str) -> None:
        self._admin = admin
        self._directory = directory
        self._feed = feed
        self._known: dict[_Span, _Unread] = {}

    def read(self, database: Database | None, epoch: Epoch | None, window: float) -> list[Group]:
        topics = self._admin.describe(self._feed)
        if len(topics) < len(KINDS):
            return []
        partitions = {
            kind: KafkaPartition.all_of(topic_name(self._feed, kind), topic.partitions)
            for kind, topic in topics.items()
        }
        wanted: dict[str, tuple[Role, list[KafkaPartition]]] = {
            differ_group(self._feed): ("differ", partitions["snapshots"]),
            ledger_group(self._feed): (
                "ledger writer",
                partitions["deltas"] + partitions["polls"] + partitions["quarantine"],
            ),
        }
        for name in self._directory.readers_of(topic_name(self._feed, "deltas")):
            wanted.setdefault(name, ("subscriber", partitions["deltas"]))
        # Offsets before ends, or a quick group would seem to be past the end.
        states = self._directory.states({name: followed for name, (_, followed) in wanted.items()})
        logs = _Logs(self._admin, self._feed, topics, window)
        if any(
            logs.end[partition]
            != (state.offsets[partition].offset if partition in state.offsets else 0)
            for name, state in states.items()
            for partition in wanted[name][1]
        ):
            logs.look_back()
        groups, number = [], epoch.number if epoch else None
        known: dict[_Span, _Unread] = {}
        for name, (count, assigned, positions) in states.items():
            role, followed = wanted[name]
            if role == "subscriber" and not (positions or followed[0].topic in assigned):
                continue
            # Where another client starts on a partition without an offset is its own setting.
            foreign = not any(position_in(at.note) for at in positions.values())
            if role == "subscriber" and foreign and positions:
                followed = list(positions)
            lags = [logs.lag(partition, positions.get(partition), number) for partition in followed]
            known |= self._measure(lags, logs)
            groups.append(Group(name=name, role=role, members=count, partitions=lags))
        self._known = known
        return groups

    def _measure(self, lags: list[Lag], logs: "_Logs") -> dict[_Span, _Unread]:
        """Fill in each lag's age and rows. Unread transaction markers alone are no lag."""
        behind = {
            self._span(partition, lag, logs): lag
            for lag in lags
            if lag.messages and (partition := KafkaPartition(lag.topic, lag.partition))
        }
        unread = {span: self._known[span] for span in behind if span in self._known}
        unread |= self._peek([span for span in behind if span not in unread], logs)
        now = time.time()
        for span, lag in behind.items():
            if span in unread:
                lag.seconds = max(now - unread[span].appended_at, 0)
                lag.rows_a_message = unread[span].rows_a_message
                if lag.retention is not None:
                    lag.retention_left = max(lag.retention - lag.seconds, 0)
            if lag.offset < logs.first[span[0]]:
                lag.retention_left = 0
            elif span not in unread:
                lag.messages = 0
        return unread

    def _span(self, partition: KafkaPartition, lag: Lag, logs: "_Logs") -> _Span:
        has_blocks = partition.topic == topic_name(self._feed, "snapshots")
        start = max(lag.offset, logs.first[partition])
        return partition, start, logs.end[partition] if has_blocks else None

    def _peek(self, spans: list[_Span], logs: "_Logs") -> dict[_Span, _Unread]:
        """Read the first unread message of each partition or, of snapshots, the first few."""
        waiting = {span[0]: span for span in spans if span[1] < logs.end[span[0]]}
        times: dict[_Span, float] = {}
        rows: defaultdict[_Span, list[int]] = defaultdict(list)
        if not waiting:
            return {}
        deadline = time.monotonic() + 2 * REQUEST_SECONDS
        with Receiver(self._admin.cluster, differ_group(self._feed)) as receiver:
            receiver.assign({partition: start for partition, start, _ in waiting.values()})
            while waiting:
                for partition, messages in receiver.fetch().items():
                    unread = [one for one in messages if (one.offset() or 0) < logs.end[partition]]
                    if (span := waiting.get(partition)) and unread:
                        times.setdefault(span, unread[0].timestamp()[1] / 1000)
                        rows[span] += map(self._rows_in, unread[:_SAMPLE_MESSAGES])
                    if not (span and span[2] and unread) or len(rows[span]) >= _SAMPLE_MESSAGES:
                        receiver.at_end.add(partition)
                for partition in receiver.at_end & waiting.keys():
                    receiver.unassign(partition)
                    del waiting[partition]
                if waiting and time.monotonic() > deadline:
                    raise stalled(next(iter(waiting)).topic, 2 * REQUEST_SECONDS)
        return {span: _Unread(at, sum(rows[span]) / len(rows[span])) for span, at in times.items()}

    def _rows_in(self, message: Message) -> int:
        if message.topic() == topic_name(self._feed, "snapshots"):
            return row_count(message.value() or b"")
        return int(message.topic() != topic_name(self._feed, "polls"))


class _Logs:
    """Each partition's bounds, retention, and rate of arrival."""

    def __init__(self, admin: Admin, feed: str, topics: dict[Kind, Topic], window: float) -> None:
        self.end = admin.offsets_in(partitions_of(feed, topics), END)
        self.first, self._recent = dict.fromkeys(self.end, 0), self.end
        self._admin = admin
        self._window = window
        self._retention = admin.retention([topic_name(feed, kind) for kind in topics])

    def look_back(self) -> None:
        """Find where the partitions begin, and what came lately. Only a lag makes that matter."""
        since_ms = max(int((time.time() - self._window) * 1000), 0)
        self.first, self._recent = (
            self._admin.offsets_in(list(self.end), at) for at in (FIRST, since_ms)
        )

    def lag(
        self, partition: KafkaPartition, committed: CommittedOffset | None, epoch: int | None
    ) -> Lag:
        offset, end = committed.offset if committed else self.first[partition], self.end[partition]
        position = position_in(committed.note) if committed else None
        replay_to = replay_of(committed.note, epoch) if committed else None
        return Lag(
            topic=partition.topic,
            partition=partition.number,
            offset=offset,
            done=position.seq if position else offset,
            written=int(committed.note) if committed and committed.note.isdecimal() else 0,
            messages=max(end - offset, 0),
            retention=self._retention.get(partition.topic),
            arriving=max(end - self._recent[partition], 0) / self._window
            if self._recent[partition] >= 0
            else 0,
            replay_to=replay_to,
            excused=replay_to is not None,
        )
