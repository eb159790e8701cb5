"""Moving a subscriber back."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from streams.connections import Connections
from streams.core.errors import SettingsError, StreamsError
from streams.core.position import ReaderPosition, safe_offset
from streams.ledger import entries, epochs, open_database, timeline
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch
from streams.readers import groups

if TYPE_CHECKING:
    from streams.kafka.topics import Admin


class Move(msgspec.Struct, frozen=True):
    partition: int
    from_seq: int
    to_seq: int


def replay(
    feed: str, group: str, since: str | None, connections: Connections, *, dry_run: bool
) -> list[Move]:
    """Back to the first poll that began at `since` or later, or to the start. Never forward."""
    groups.check_group(group)
    with open_database(connections) as database:
        epoch = epochs.required(database, feed)
        if not connections.embedded:
            from streams.kafka.cluster import Cluster
            from streams.kafka.topics import Admin

            return _on_topic(Admin(Cluster(connections)), database, epoch, group, since, dry_run)
        with groups.running(database, feed, group) as free:
            if not free:
                raise _running(group)
            stored = groups.load(database, feed, group)
            epoch = epochs.required(database, feed, stored.epoch if stored else None)
            moves, moved = _plan(database, epoch, group, {0: stored} if stored else {}, since)
            if not dry_run:
                groups.save(database, feed, group, moved[0])
            return moves


def _running(group: str) -> StreamsError:
    return StreamsError(f"the group {group} is running: stop it first")


def _plan(
    database: Database,
    epoch: Epoch,
    group: str,
    stored: Mapping[int, ReaderPosition],
    since: str | None,
) -> tuple[list[Move], dict[int, ReaderPosition]]:
    if not stored:
        raise SettingsError(
            f"{epoch.feed} has no subscriber named {group}: `streams status` lists them, and a new "
            "group begins at the start by itself"
        )
    seqs = timeline.seqs_before(database, epoch, since) if since else [0] * epoch.partitions
    moved = {partition: at.rewound(seqs[partition]) for partition, at in sorted(stored.items())}
    return [Move(n, stored[n].seq, at.seq) for n, at in moved.items()], moved


def _on_topic(
    admin: "Admin", database: Database, epoch: Epoch, group: str, since: str | None, dry_run: bool
) -> list[Move]:
    from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

    from streams.kafka.cluster import REQUEST_SECONDS
    from streams.stages.topology import Topology

    topology = Topology(admin, epoch)
    topology.check()
    topic = topology.topic("deltas")
    if admin.members(group):
        raise _running(group)
    places = [TopicPartition(topic, partition) for partition in range(epoch.partitions)]
    asked = admin.client.list_consumer_group_offsets(
        [ConsumerGroupTopicPartitions(group, places)], request_timeout=REQUEST_SECONDS
    )
    stored = {}
    for place in admin.result(asked[group]).topic_partitions:
        if place.error is not None:
            raise admin.cluster.explained(place.error)
        if place.offset >= 0:
            try:
                position = ReaderPosition.parse(place.metadata or "", group)
            except SettingsError:
                if place.metadata:
                    raise
                # Kafka's own tool has reset the group, and dropped our note.
                last = entries.head(database, epoch.place(place.partition)).seq
                position = ReaderPosition.first(epoch.number, last)
            stored[place.partition] = position
    moves, moved = _plan(database, epoch, group, stored, since)
    if not dry_run:
        # The broker refuses this if a member has joined in the meantime.
        places = [TopicPartition(topic, n, safe_offset(at.seq), at.text) for n, at in moved.items()]
        told = admin.client.alter_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group, places)], request_timeout=REQUEST_SECONDS
        )
        for place in admin.result(told[group]).topic_partitions:
            if place.error is not None:
                raise admin.cluster.explained(place.error)
    return moves
