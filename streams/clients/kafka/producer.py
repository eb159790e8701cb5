"""The one producer. Nothing counts as sent until `flush` has returned."""

from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from confluent_kafka import KafkaError, Message, Producer

from streams.clients.kafka.cluster import REQUEST_SECONDS, Cluster
from streams.core.errors import StreamsError, Unavailable
from streams.service.deadline import Deadline, in_thread

DELIVERY_SECONDS = 20
_DEFAULTS = {
    "compression.type": "lz4",
    "linger.ms": 20,
    "batch.num.messages": 20_000,
    "message.max.bytes": 64 << 20,
    "message.timeout.ms": DELIVERY_SECONDS * 1000,
    "transaction.timeout.ms": 2 * DELIVERY_SECONDS * 1000,
    "queue.buffering.max.kbytes": 96 << 10,
    "queue.buffering.max.messages": 50_000,
}

Outgoing = tuple[int, bytes | None, bytes | None]
"""Partition, key and value."""


class _Outcomes(dict[int, Any]):
    """Each partition's delivery callback: a dict's own method, so that no Python code runs."""

    def __init__(self) -> None:
        self.last: dict[int, dict[KafkaError | None, Message]] = {}
        """By partition, the last message that met each error, or none."""

    def __missing__(self, partition: int) -> Any:
        self[partition] = self.last.setdefault(partition, {}).__setitem__
        return self[partition]


class Sender:
    """For one thread. After it has raised, close it and make another."""

    def __init__(self, cluster: Cluster, transactional_id: str | None = None) -> None:
        self._cluster = cluster
        self._outcomes: dict[str, _Outcomes] = {}
        self._in_use: dict[str, _Outcomes] = {}
        """Those written to since `take_next_offsets`. A shared sender knows every feed's topics."""
        self._transactional = transactional_id is not None
        fixed: dict[str, Any] = {"enable.idempotence": True, "acks": "all"}
        fixed["allow.auto.create.topics"] = False
        if transactional_id:
            fixed["transactional.id"] = transactional_id
        with cluster.errors():
            self._producer = Producer(cluster.settings(_DEFAULTS, fixed, producer=True))
        if transactional_id:
            self._take_over_id()

    def _take_over_id(self) -> None:
        """Fence the id's earlier holder, and end the transaction that it left open."""
        try:
            with self._cluster.errors():
                self._producer.init_transactions(DELIVERY_SECONDS)
        except Unavailable as error:
            raise Unavailable(
                f"transactions could not begin. {error}. On a new cluster, check that it has as "
                "many brokers as its transaction.state.log.replication.factor"
            ) from None

    def send(self, topic: str, messages: Iterable[Outgoing]) -> None:
        if topic not in self._outcomes:
            self._outcomes[topic] = _Outcomes()
            # Once to learn the brokers, and once to connect to one. Left to itself, a new producer
            # does each at a timer's next tick, which takes up to a second.
            with suppress(Unavailable), self._cluster.errors():
                for _ in range(2):
                    self._producer.list_topics(topic, timeout=1)
        produce = self._producer.produce
        callbacks = self._in_use[topic] = self._outcomes[topic]
        with self._cluster.errors():
            for partition, key, value in messages:
                try:
                    produce(topic, value, key, partition, callbacks[partition])
                except BufferError:
                    self.flush()
                    produce(topic, value, key, partition, callbacks[partition])
            self._producer.poll(0)
        self._check()

    def flush(self) -> None:
        """Wait until everything is acknowledged."""
        deadline = Deadline.after(2 * DELIVERY_SECONDS)
        with self._cluster.errors():
            while self._producer.flush(0.5):
                self._check()
                if deadline.expired:
                    raise Unavailable("Kafka did not acknowledge our messages in time")
        self._check()

    def next_offset(self, topic: str, partition: int) -> int:
        """The offset that follows our last acknowledged message there."""
        return (self._outcomes[topic].last[partition][None].offset() or 0) + 1

    def take_next_offsets(self) -> dict[tuple[str, int], int]:
        """The same for each topic and partition that we have written to since the last call.

        Call it only after a `flush`.
        """
        found = {}
        while self._in_use:
            topic, outcomes = self._in_use.popitem()
            for partition, last in outcomes.last.items():
                if last:
                    found[topic, partition] = (last.pop(None).offset() or 0) + 1
        return found

    @contextmanager
    def atomically(self) -> Iterator[Producer]:
        """One transaction, if this sender has a transactional id."""
        with self._cluster.errors():
            if self._transactional:
                self._producer.begin_transaction()
            yield self._producer
            self.flush()
            if self._transactional:
                self._producer.commit_transaction(DELIVERY_SECONDS)

    def close(self) -> None:
        """What was not yet acknowledged is dropped."""
        with suppress(StreamsError), self._cluster.errors():
            self._producer.purge(blocking=False)
            self._producer.poll(0)
            if self._transactional:
                self._producer.abort_transaction(2)
        # The client's threads end with its last reference, which can hang while brokers are away.
        last = [vars(self).pop("_producer")]
        futures.wait([in_thread(last.clear)], REQUEST_SECONDS)

    def _check(self) -> None:
        for outcomes in self._in_use.values():
            for error in chain.from_iterable(outcomes.last.values()):
                if error is not None:
                    raise self._cluster.explained(error)
