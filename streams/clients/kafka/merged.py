"""Reads a stretch of each of a topic's partitions side by side, so that they can be merged."""

from collections import deque
from collections.abc import Callable, Iterator

from streams.clients.kafka.consumer import Message, Receiver, Slot
from streams.core.errors import Unavailable
from streams.service.deadline import Deadline

BUFFERED_BYTES_MAX = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 200
_STALL_SECONDS = 30


class Stretches:
    """Gives each partition's messages from a start to an end. One that runs ahead is paused."""

    def __init__(
        self, receiver: Receiver, spans: dict[Slot, range], check: Callable[[], None]
    ) -> None:
        self.reached = {slot: span.start for slot, span in spans.items()}
        """The offset up to which each partition was fetched, transaction markers included."""
        self._receiver = receiver
        self._check = check
        self._ends = {slot: span.stop for slot, span in spans.items()}
        self._batches: dict[Slot, deque[list[Message]]] = {slot: deque() for slot in spans}
        self._bytes = dict.fromkeys(spans, 0)
        self._assigned = set(spans)
        receiver.assign(self.reached)

    def messages(self, slot: Slot) -> Iterator[Message]:
        batches = self._batches[slot]
        while batches or slot in self._ends:
            stall = Deadline.after(_STALL_SECONDS)
            while not batches and slot in self._ends:
                if stall.expired:
                    raise Unavailable(f"Kafka sent nothing of {slot.topic} for {_STALL_SECONDS} s")
                if slot not in self._assigned:
                    self._receiver.assign({slot: self.reached[slot]})
                    self._assigned.add(slot)
                self._fetch()
            if batches:
                batch = batches.popleft()
                self._bytes[slot] -= _size(batch)
                yield from batch

    def _fetch(self) -> None:
        self._check()
        fetched = self._receiver.fetch()
        for slot in list(self._assigned):
            end, messages = self._ends[slot], fetched.get(slot, [])
            if messages:
                self.reached[slot] = min((messages[-1].offset() or 0) + 1, end)
                self._batches[slot].append([it for it in messages if (it.offset() or 0) < end])
                self._bytes[slot] += _size(self._batches[slot][-1])
            # An open transaction puts the end that we may read to before the partition's own.
            if (met := self._receiver.end_met(slot)) is not None:
                self.reached[slot] = min(max(met, self.reached[slot]), end)
            if met is not None or self.reached[slot] == end:
                del self._ends[slot]
            if slot not in self._ends or self._bytes[slot] > BUFFERED_BYTES_MAX / len(self._bytes):
                self._receiver.unassign(slot)
                self._assigned.remove(slot)


def _size(messages: list[Message]) -> int:
    return sum(map(len, messages)) + _MESSAGE_OVERHEAD_BYTES * len(messages)
