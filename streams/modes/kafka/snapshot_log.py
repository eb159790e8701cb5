"""Kafka mode: a poll as messages on the snapshots topic."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import repeat

from msgspec.structs import replace

from streams.clients.kafka.producer import PooledProducer
from streams.clients.kafka.snapshot_wire import (
    encode_approved,
    encode_marker,
    encode_rows,
    partition_of,
    spread,
)
from streams.core.errors import Fenced, Unavailable
from streams.core.protocol.checkpoint import Step, StoredState
from streams.core.protocol.digests import live_keys
from streams.core.protocol.messages import Begin, End, Ending, Forecast, Rows
from streams.core.rows.keys import encode_key
from streams.feed.connections import Connections
from streams.service.deadline import Deadline
from streams.stages.differ.dry_run import DryRun
from streams.stages.differ.in_process import InProcessPoll
from streams.store.state.redis_state import RedisServer
from streams.store.topology import Topology

_DIFFER_SECONDS = 15
_DIFFER_RETRY_SECONDS = 120


class KafkaLog:
    takes_fingerprints = False

    def __init__(self, topology: Topology, connections: Connections) -> None:
        self.topology = topology
        self._connections = connections
        self._may_wait_from = 0.0
        self._missed: dict[int, int] = {}
        """The offsets that the differ had not reached when we last gave up on it."""
        self.needs_differ = threading.Event()
        """Set when a poll first waits for the differ."""
        self._producers = topology.admin.producers
        self._producers.idle.join()

    @contextmanager
    def open(self, begin: Begin) -> Iterator["_PollWriter"]:
        self.topology.check()
        with closing(PooledProducer(self._producers)) as producer:
            yield _PollWriter(self, producer, begin)

    def live_keys(self, scope: str, offsets: dict[int, int]) -> Iterator[list[bytes]]:
        """Waits for the differ to reach `offsets`, but not for each of many scopes in turn."""
        may_wait = time.monotonic() >= self._may_wait_from or self._is_differ_back()
        deadline = Deadline.after(_DIFFER_SECONDS if may_wait else 0)
        try:
            with self.states_at(offsets, deadline) as states:
                for state, offset in zip(states, offsets.values(), strict=True):
                    yield from live_keys(state.segments_since(scope, offset))
        except Fenced:
            if may_wait:
                self._may_wait_from = time.monotonic() + _DIFFER_RETRY_SECONDS
                self._missed = dict(offsets)
            raise

    def _is_differ_back(self) -> bool:
        try:
            with self.states_at(self._missed, Deadline.after(0)):
                return True
        except Fenced:
            return False

    @contextmanager
    def states_at(self, offsets: dict[int, int], deadline: Deadline) -> Iterator[list[StoredState]]:
        """Some partitions' states, which have reached `offsets` both before the block and after."""
        epoch = self.topology.epoch
        self.needs_differ.set()
        if not self._connections.redis_url:
            raise Unavailable("STREAMS_REDIS_URL is not set")
        with closing(RedisServer(self._connections.redis_url)) as server:
            states: list[StoredState] = [
                server.state(epoch.partition_id(number), epoch.topic_id("deltas"))
                for number in offsets
            ]

            def have_arrived() -> bool:
                pairs = zip(states, offsets.values(), strict=True)
                return all(state.load().offset >= offset for state, offset in pairs)

            if not deadline.until(have_arrived, 0.02):
                raise Fenced("the differ has not come as far as this poll")
            yield states
            if not have_arrived():
                raise Fenced("the differ's state was lost while it was read")

    def close(self) -> None:
        self._producers.idle.leave()


class _PollWriter:
    def __init__(self, snapshot_log: KafkaLog, producer: PooledProducer, begin: Begin) -> None:
        self._snapshot_log = snapshot_log
        self._producer = producer
        self._begin = begin
        self._topic = snapshot_log.topology.topic("snapshots")
        self._width = snapshot_log.topology.epoch.partitions
        self._marker_key = encode_key(begin.scope, [])
        home = partition_of(self._marker_key, self._width)
        self._partitions = [home] if begin.scope else list(range(self._width))
        self._counts: Counter[int] = Counter()
        held = self._spread(begin.held)
        self._mark(
            replace(
                begin,
                held=[begin.held[index] for index in held.get(partition, ())],
                partitions=len(self._partitions),
            )
            for partition in self._partitions
        )
        self._begun = {p: producer.next_offset(self._topic, p) for p in self._partitions}

    def send(self, rows: Rows) -> None:
        for partition, indexes in self._spread(rows.keys).items():
            part = rows if len(indexes) == len(rows.keys) else rows.only(indexes)
            self._send(partition, encode_rows(part, cursor=self._begin.cursor))
            self._counts[partition] += len(indexes)

    def flush(self) -> None:
        self._producer.flush()

    def approve(self, keys: list[bytes]) -> None:
        for partition, indexes in self._spread(keys).items():
            approved = [keys[index] for index in indexes]
            self._send(partition, encode_approved(self._begin.poll_id, approved))

    @contextmanager
    def dry_run(self, watch: Callable[[Step], None], deadline: Deadline) -> Iterator[InProcessPoll]:
        with self._snapshot_log.states_at(self._begun, deadline) as states:
            yield InProcessPoll(self._begin, DryRun(states, watch))

    def end(
        self,
        outcome: Ending,
        deletes_allowed: bool,
        reason: str | None,
        unchanged: int = 0,
        forecast: Forecast | None = None,
    ) -> None:
        self.flush()
        self._counts[self._partitions[0]] += unchanged
        self._mark(
            End(
                poll_id=self._begin.poll_id,
                rows=self._counts[partition],
                outcome=outcome,
                deletes_allowed=deletes_allowed,
                reason=reason,
                forecast=forecast,
            )
            for partition in self._partitions
        )

    def live_keys(self) -> Iterator[list[bytes]]:
        return self._snapshot_log.live_keys(self._begin.scope, self._begun)

    def _spread(self, keys: list[bytes]) -> dict[int, Sequence[int]]:
        """The indexes of each partition's keys, for the partitions that have any."""
        if len(self._partitions) == 1:
            return {self._partitions[0]: range(len(keys))} if keys else {}
        return {number: some for number, some in enumerate(spread(keys, self._width)) if some}

    def _send(self, partition: int, values: Iterator[bytes]) -> None:
        self._producer.send(self._topic, ((partition, self._marker_key, one) for one in values))

    def _mark(self, markers: Iterator[Begin | End]) -> None:
        values = map(encode_marker, markers)
        self._producer.send(self._topic, zip(self._partitions, repeat(self._marker_key), values))
        self.flush()
