"""Stand-ins for Kafka's partitions and clients. The bytes in them are the production's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message

from ops.simulation.scheduler import Scheduler
from streams.clients.kafka.producer import Outgoing
from streams.clients.kafka.wire import decode_delta
from streams.core.errors import Unavailable
from streams.store.ledger.epochs import Epoch

KINDS = ("snapshots", "deltas", "polls", "quarantine")


class Partition:
    def __init__(self) -> None:
        self.messages: list[Any] = []
        """All that ever landed, for the checks. Clients see them from `first` on."""
        self.first = 0


class Broker:
    """It also plays the stages' `Topology`, `Admin` and `Cluster`. A topic's name is its kind."""

    def __init__(self, scheduler: Scheduler, epoch: Epoch) -> None:
        self.scheduler = scheduler
        self.epoch = epoch
        self.admin = self.cluster = self
        self.cuts_next_block = False
        self.partitions = {
            (kind, number): Partition() for kind in KINDS for number in range(epoch.partitions)
        }

    def topic(self, kind: str) -> str:
        return kind

    def bounds(self, topic: str, number: int) -> tuple[int, int]:
        self.scheduler.pause()
        partition = self.partitions[topic, number]
        return partition.first, len(partition.messages)

    def land(self, topic: str, number: int, key: bytes | None, value: bytes | None) -> int:
        messages = self.partitions[topic, number].messages
        offset, time = len(messages), (TIMESTAMP_LOG_APPEND_TIME, self.scheduler.now_ms)
        messages.append(Message(topic, number, offset, key, value, timestamp=time))
        self.scheduler.note("wrote", topic, number, "at", offset, key)
        return offset + 1

    def fetch(self, topic: str, number: int, offset: int) -> list[Any]:
        """A batch of any length."""
        scheduler, partition = self.scheduler, self.partitions[topic, number]
        if offset < partition.first:
            raise Unavailable("the offset is out of range")
        most = scheduler.between(1, 4 if scheduler.chance(0.4) else 40)
        batch = partition.messages[offset : offset + most]
        scheduler.pause()
        return batch


class Receiver:
    def __init__(self, broker: Broker, _group: str) -> None:
        self._broker = broker

    def scan(self, slot: tuple[str, int], offset: int, _end: int) -> Iterator[list[Any]]:
        while batch := self._broker.fetch(*slot, offset):
            offset += len(batch)
            yield batch

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *_: object) -> None:
        """It holds nothing."""


class KafkaProducer:
    """Each partition gets its messages in order, but a rejected one does not stop later ones."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._scheduler = broker.scheduler
        self._queue: list[tuple[str, int, bytes | None, bytes | None]] = []
        self._next_offsets: dict[tuple[str, int], int] = {}

    def send(self, topic: str, messages: Iterable[Outgoing]) -> None:
        self._queue += [(topic, *message) for message in messages]

    def flush(self) -> None:
        scheduler, queue, failed = self._scheduler, self._queue, False
        if not queue:
            return
        if self._broker.cuts_next_block:
            self._cut_block()
        if scheduler.chance(0.5):
            queue.sort(key=lambda item: item[:2], reverse=True)
        while queue:
            scheduler.pause()
            for _ in range(scheduler.between(1, len(queue))):
                if (queue[0][0] == "deltas" or scheduler.chance(0.2)) and scheduler.goes_wrong(
                    "message rejected"
                ):
                    failed = True
                    del queue[0]
                else:
                    self._land_next()
        scheduler.pause()
        if failed or scheduler.goes_wrong("acknowledgement lost"):
            raise Unavailable("Kafka did not acknowledge our messages")

    def next_offset(self, topic: str, partition: int) -> int:
        return self._next_offsets[topic, partition]

    @contextmanager
    def atomically(self) -> Iterator[None]:
        yield
        self.flush()

    def close(self) -> None:
        """What was on its way may land long after its sender has gone."""
        if self._queue and self._scheduler.error_rate and self._scheduler.chance(0.5):
            self._scheduler.fault("messages land late")
            late = self._scheduler.start("network", self._land_late)
            late.wakes_at = self._scheduler.turn + self._scheduler.between(0, 80)

    def _cut_block(self) -> None:
        """Stop for good between two deltas that come from the same message, if there are such."""
        values = [value or b"" for topic, *_, value in self._queue if topic == "deltas"]
        offsets = [decode_delta(value).source_offset for value in values]
        if cuts := [at for at in range(1, len(offsets)) if offsets[at - 1] == offsets[at]]:
            self._broker.cuts_next_block = False
            for _ in range(self._scheduler.random.choice(cuts)):
                self._land_next()
            self._queue.clear()
            self._scheduler.fault("block's deltas cut short")
            raise Unavailable("the differ died")

    def _land_late(self) -> None:
        for _ in range(self._scheduler.between(1, len(self._queue))):
            self._land_next()

    def _land_next(self) -> None:
        item = self._queue.pop(0)
        self._next_offsets[item[:2]] = self._broker.land(*item)
