"""The one producer, and the pool in which a process's feeds share it. Nothing counts as sent
until `flush` has returned.
"""

import threading
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from confluent_kafka import KafkaError, Message, Producer, TopicPartition

from streams.clients.kafka.cluster import REQUEST_SECONDS, Cluster
from streams.core.errors import StreamsError, Unavailable
from streams.service.deadline import Deadline, in_thread
from streams.service.pool import IdleConnections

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
_USUAL_MAX = 6
_WAIT_SECONDS = 1
_REST_SECONDS = 60


class _Outcomes(dict[int, Any]):
    """Each partition's delivery callback: a dict's own method, so that no Python code runs."""

    def __init__(self) -> None:
        self.last: dict[int, dict[KafkaError | None, Message]] = {}
        """By partition, the last message that met each error, or none."""

    def __missing__(self, partition: int) -> Any:
        self[partition] = self.last.setdefault(partition, {}).__setitem__
        return self[partition]


class KafkaProducer:
    """Sends one thread's messages. After it has raised, close it and make another."""

    def __init__(self, cluster: Cluster, transactional_id: str | None = None) -> None:
        self._cluster = cluster
        self._outcomes: dict[str, _Outcomes] = {}
        self._in_use: dict[str, _Outcomes] = {}
        """Those written to since `take_next_offsets`. A shared one knows every feed's topics."""
        self._transactional = transactional_id is not None
        fixed: dict[str, Any] = {"enable.idempotence": True, "acks": "all"}
        fixed["allow.auto.create.topics"] = False
        if transactional_id:
            fixed["transactional.id"] = transactional_id
        with cluster.errors():
            self._producer = Producer(cluster.settings(_DEFAULTS, fixed, producer=True))
        if transactional_id:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._take_over_id()
                on_failure.pop_all()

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
        offsets = {}
        while self._in_use:
            topic, outcomes = self._in_use.popitem()
            for partition, last in outcomes.last.items():
                if last:
                    offsets[topic, partition] = (last.pop(None).offset() or 0) + 1
        return offsets

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """One transaction, if this producer has a transactional id."""
        with self._cluster.errors():
            if self._transactional:
                self._producer.begin_transaction()
            yield
            self.flush()
            if self._transactional:
                self._producer.commit_transaction(DELIVERY_SECONDS)

    def send_offsets(self, offsets: list[TopicPartition], group: object) -> None:
        """Make a group's commit part of the open transaction.

        After a lost connection, librdkafka can wait here for good, whatever the timeout.
        """
        send = partial(self._producer.send_offsets_to_transaction, offsets, group, DELIVERY_SECONDS)
        try:
            in_thread(send).result(2 * REQUEST_SECONDS)
        except TimeoutError:
            raise self._cluster.explained(KafkaError(KafkaError._TIMED_OUT)) from None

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


class ProducerPool:
    """Grows beyond a few only when none comes free for a second, so no feed waits long."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._changed = threading.Condition()
        self.idle = IdleConnections[KafkaProducer](lambda idle: idle.close(), _REST_SECONDS)
        self._lent = 0

    def borrow(self) -> KafkaProducer:
        with self._changed:
            self._changed.wait_for(lambda: self.idle or self._lent < _USUAL_MAX, _WAIT_SECONDS)
            self._lent += 1
            if producer := self.idle.take():
                return producer
        try:
            return KafkaProducer(self._cluster)
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, producer: KafkaProducer | None) -> None:
        """Return a producer that has nothing in flight, or None for one that has failed.

        The idle ones then go too: their connections may be as silent, and would each cost a wait.
        """
        if producer:
            self.idle.put(producer)
        else:
            self.idle.close_stale(every=True)
        with self._changed:
            self._lent -= 1
            self._changed.notify()


class PooledProducer:
    """A `KafkaProducer` that has a producer to itself only from a `send` to the next `flush`.

    So it waits only for its own messages, and a failure reaches no other feed.
    """

    def __init__(self, pool: ProducerPool) -> None:
        self._pool = pool
        self._producer: KafkaProducer | None = None
        self._next_offsets: dict[tuple[str, int], int] = {}
        pool.idle.join()

    def send(self, topic: str, messages: Iterable[Outgoing]) -> None:
        self._producer = self._producer or self._pool.borrow()
        self._producer.send(topic, messages)

    def flush(self) -> None:
        if self._producer:
            self._producer.flush()
            self._next_offsets |= self._producer.take_next_offsets()
            producer, self._producer = self._producer, None
            self._pool.give_back(producer)

    def next_offset(self, topic: str, partition: int) -> int:
        return self._next_offsets[topic, partition]

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Only flush at the end: a shared producer has no transactions."""
        yield
        self.flush()

    def close(self) -> None:
        """What was not yet acknowledged is dropped, with its producer."""
        if self._producer:
            self._producer.close()
            self._producer = None
            self._pool.give_back(None)
        self._pool.idle.leave()
