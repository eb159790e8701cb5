"""The one producer. Nothing counts as sent until `flush` has returned."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, Message, Producer

from streams.core.errors import StreamsError, Unavailable
from streams.kafka.cluster import Cluster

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


class Sender:
    """For one thread. After it has raised, close it and make another."""

    def __init__(self, cluster: Cluster, transactional_id: str | None = None) -> None:
        self._cluster = cluster
        self._failure: KafkaError | None = None
        self._next_offsets: dict[tuple[Any, Any], int] = {}
        self._transactional = transactional_id is not None
        fixed: dict[str, Any] = {"enable.idempotence": True, "acks": "all"}
        if transactional_id:
            fixed["transactional.id"] = transactional_id
        with cluster.errors():
            self._producer = Producer(cluster.settings(_DEFAULTS, fixed))
            if transactional_id:
                # This fences the id's earlier holder, and ends the transaction that it left open.
                self._producer.init_transactions(DELIVERY_SECONDS)

    def send(self, topic: str, messages: Iterable[Outgoing]) -> None:
        produce, delivered = self._producer.produce, self._delivered
        with self._cluster.errors():
            for partition, key, value in messages:
                try:
                    produce(topic, value, key, partition, delivered)
                except BufferError:
                    self.flush()
                    produce(topic, value, key, partition, delivered)
            self._producer.poll(0)
        self._check()

    def flush(self) -> None:
        """Wait until everything is acknowledged."""
        deadline = time.monotonic() + 2 * DELIVERY_SECONDS
        with self._cluster.errors():
            while self._producer.flush(0.5):
                self._check()
                if time.monotonic() > deadline:
                    raise Unavailable("Kafka did not acknowledge our messages in time")
        self._check()

    def next_offset(self, topic: str, partition: int) -> int:
        """The offset that follows our last acknowledged message there."""
        return self._next_offsets[topic, partition]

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
        del self._producer  # the client's threads end with its last reference

    def _delivered(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self._next_offsets[message.topic(), message.partition()] = (message.offset() or 0) + 1
        elif self._failure is None:
            self._failure = error

    def _check(self) -> None:
        if self._failure is not None:
            raise self._cluster.explained(self._failure)
