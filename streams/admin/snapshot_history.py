"""The polls that the snapshots topic still holds, found and read again."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from streams.clients.kafka.consumer import KafkaPartition, Receiver
from streams.clients.kafka.snapshot_wire import BLOCK_BYTES, decode_snapshots
from streams.core.errors import StreamsError
from streams.core.protocol.messages import Approved, Begin, End, Forecast, Input, Marker, Rows
from streams.core.rows.keys import KeyReader
from streams.stages.differ.open_poll import BegunPoll, closed_by, opened_by
from streams.store.topology import Topology


class Part(BegunPoll):
    """One poll on one partition, up to where the differ closed it."""

    last = 0
    """The offset of its last block."""
    end: End | None = None
    """Its end marker, if that came in time and after all the rows."""
    approved: tuple[list[bytes], ...] = ()
    """The keys whose deletes a person had approved, in batches."""


@dataclass
class RetainedPoll:
    parts: dict[int, Part] = field(default_factory=dict)

    @property
    def begin(self) -> Begin:
        return next(iter(self.parts.values())).begin

    @property
    def held(self) -> list[bytes]:
        return sorted(key for part in self.parts.values() for key in part.begin.held)

    @property
    def outcome(self) -> str:
        outcomes = {part.end.outcome if part.end else "failed" for part in self.parts.values()}
        return outcomes.pop() if len(outcomes) == 1 else "failed"

    @property
    def forecast(self) -> Forecast | None:
        return next((part.end.forecast for part in self.parts.values() if part.end), None)

    @property
    def is_partial(self) -> bool:
        """Whether it said nothing of the keys that it lacked."""
        ends = [part.end for part in self.parts.values()]
        return all(end and not (end.deletes_allowed or end.reason) for end in ends)

    @property
    def deletes_allowed(self) -> bool:
        return all(part.end and part.end.deletes_allowed for part in self.parts.values())


def retained_polls(topology: Topology) -> dict[str, list[RetainedPoll]]:
    """List each scope's first complete snapshot and all its later polls, in order.

    A cursor feed's polls are all listed.
    """
    by_id: dict[str, RetainedPoll] = {}
    with receiver_for(topology) as receiver:
        for partition in topology.epoch.partition_ids:
            first, end = topology.admin.bounds(topology.topic("snapshots"), partition.number)
            items = _scan(receiver, topology, partition.number, first, end - 1)
            for part in _parts(items):
                by_id.setdefault(part.begin.poll_id, RetainedPoll()).parts[partition.number] = part
    by_scope: dict[str, list[RetainedPoll]] = {}
    whole = (poll for poll in by_id.values() if len(poll.parts) == poll.begin.partitions)
    for poll in sorted(whole, key=lambda poll: poll.parts[min(poll.parts)].offset):
        scope, outcome = poll.begin.scope, poll.outcome
        if poll.begin.erase:
            continue
        if outcome != "not_modified" and (
            scope in by_scope or poll.begin.cursor or outcome == "finished"
        ):
            by_scope.setdefault(scope, []).append(poll)
    return by_scope


def receiver_for(topology: Topology) -> Receiver:
    return Receiver(topology.cluster, f"{topology.epoch.feed}.reprocess")


def rows_of(receiver: Receiver, topology: Topology, poll: RetainedPoll) -> Iterator[Rows]:
    """The poll's rows with their keys. Small blocks, such as an earlier release's, are joined."""
    key_reader = KeyReader(poll.begin.scope, poll.begin.key_fields)
    joined, size = Rows(poll.begin.poll_id, [], []), 0
    for block in _blocks_of(receiver, topology, poll):
        joined.stamps |= {len(joined.keys) + at: stamp for at, stamp in block.stamps.items()}
        pairs = zip(block.keys, key_reader.keys(block.contents), strict=True)
        joined.keys += [stamped or read for stamped, read in pairs]
        joined.contents += block.contents
        if (size := size + sum(map(len, block.contents))) > BLOCK_BYTES:
            yield joined
            joined, size = Rows(poll.begin.poll_id, [], []), 0
    if joined.keys:
        yield joined


def _blocks_of(receiver: Receiver, topology: Topology, poll: RetainedPoll) -> Iterator[Rows]:
    for partition, part in poll.parts.items():
        if not part.received:
            continue
        if topology.admin.bounds(topology.topic("snapshots"), partition)[0] > part.offset:
            raise StreamsError(
                "retention removed a snapshot before it was read: raise `snapshots_retention` "
                "while you reprocess"
            )
        for item in _scan(receiver, topology, partition, part.offset, part.last):
            if isinstance(item, Rows) and item.poll_id == poll.begin.poll_id:
                yield item


def _scan(
    receiver: Receiver, topology: Topology, partition: int, first: int, last: int
) -> Iterator[Input]:
    if first > last:
        return
    topic_partition = KafkaPartition(topology.topic("snapshots"), partition)
    for messages in receiver.scan(topic_partition, first):
        wanted = [message for message in messages if (message.offset() or 0) <= last]
        yield from decode_snapshots(topology.epoch.partition_id(partition), wanted)
        if (messages[-1].offset() or 0) >= last:
            receiver.unassign(topic_partition)
            return


def _parts(items: Iterator[Input]) -> Iterator[Part]:
    """Yield each poll when it begins. It is filled in as the partition goes on."""
    opened: dict[str, Part] = {}
    for item in items:
        if isinstance(item, Rows) and (part := opened.get(item.poll_id)):
            part.received, part.last = part.received + len(item.keys), item.offset
        elif isinstance(item, Approved) and (part := opened.get(item.poll_id)):
            part.approved += (item.keys,)
        elif isinstance(item, Marker):
            for part, outcome, _ in closed_by(item, opened):
                del opened[part.begin.poll_id]
                if isinstance(item.message, End) and outcome == item.message.outcome:
                    part.end = item.message
            if begin := opened_by(item, opened):
                opened[begin.poll_id] = Part(begin, item.offset, item.timestamp_ms)
                yield opened[begin.poll_id]
