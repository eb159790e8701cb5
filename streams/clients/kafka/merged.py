"""Reads a stretch of each of a topic's partitions side by side, so that they can be merged."""

from collections import deque
from collections.abc import Callable, Iterator

from streams.clients.kafka.consumer import STALL_SECONDS, KafkaPartition, Message, Receiver, stalled
from streams.service.deadline import Deadline

BUFFERED_BYTES_MAX = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 200


class Stretches:
    """Gives each partition's messages from a start to an end. One that runs ahead is paused."""

    def __init__(
        self, receiver: Receiver, spans: dict[KafkaPartition, range], check: Callable[[], None]
    ) -> None:
        self.reached = {partition: span.start for partition, span in spans.items()}
        """The offset up to which each partition was fetched, transaction markers included."""
        self._receiver = receiver
        self._check = check
        self._ends = {partition: span.stop for partition, span in spans.items()}
        self._batches: dict[KafkaPartition, deque[list[Message]]] = {
            partition: deque() for partition in spans
        }
        self._bytes = dict.fromkeys(spans, 0)
        self._assigned = set(spans)
        receiver.assign(self.reached)

    def messages(self, partition: KafkaPartition) -> Iterator[Message]:
        batches = self._batches[partition]
        while batches or partition in self._ends:
            stall = Deadline.after(STALL_SECONDS)
            while not batches and partition in self._ends:
                if stall.expired:
                    raise stalled(partition.topic)
                if partition not in self._assigned:
                    self._receiver.assign({partition: self.reached[partition]})
                    self._assigned.add(partition)
                self._fetch()
            if batches:
                batch = batches.popleft()
                self._bytes[partition] -= _size(batch)
                yield from batch

    def _fetch(self) -> None:
        self._check()
        fetched = self._receiver.fetch()
        for partition in list(self._assigned):
            end, messages = self._ends[partition], fetched.get(partition, [])
            if messages:
                self.reached[partition] = min((messages[-1].offset() or 0) + 1, end)
                self._batches[partition].append(
                    [one for one in messages if (one.offset() or 0) < end]
                )
                self._bytes[partition] += _size(self._batches[partition][-1])
            # An open transaction puts the end that we may read to before the partition's own.
            if (met := self._receiver.end_met(partition)) is not None:
                self.reached[partition] = min(max(met, self.reached[partition]), end)
            if met is not None or self.reached[partition] == end:
                del self._ends[partition]
            is_ahead = self._bytes[partition] > BUFFERED_BYTES_MAX / len(self._bytes)
            if partition not in self._ends or is_ahead:
                self._receiver.unassign(partition)
                self._assigned.remove(partition)


def _size(messages: list[Message]) -> int:
    return sum(map(len, messages)) + _MESSAGE_OVERHEAD_BYTES * len(messages)
