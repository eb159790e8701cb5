"""Changes to a feed's topics and groups: a new epoch, a moved group, and a removed feed."""

from collections.abc import Callable

from streams.clients.kafka import groups
from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition
from streams.clients.kafka.topics import KINDS, Admin, may_be_same, topic_name
from streams.core.errors import StreamsError
from streams.core.protocol.position import (
    ReaderPosition,
    group_running,
    safe_offset,
    stage_groups,
)
from streams.feed.file import Feed
from streams.modes.mode import Positions
from streams.service.deadline import Deadline
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.state.redis_state import RedisServer
from streams.store.tables import positions
from streams.store.topology import Topology, epoch_of, refuse_other_cluster

_LOOK_SECONDS = 0.25


def holdings(feed: str) -> list[str]:
    return [
        *(f"the topic {topic_name(feed, kind)}" for kind in KINDS),
        *(f"the consumer group {group}" for group in stage_groups(feed)),
        "the differ's state in Redis",
    ]


def drop(epoch: Epoch, admin: Admin, redis: RedisServer, deadline: Deadline) -> None:
    if not deadline.until(
        lambda: not groups.any_running(admin, *stage_groups(epoch.feed)), _LOOK_SECONDS
    ):
        raise StreamsError(
            f"a differ or ledger writer of {epoch.feed} still runs: stop it, and run this again"
        )
    for kind, topic in admin.describe(epoch.feed).items():
        if not may_be_same(topic.id, epoch.topic_id(kind)):
            raise StreamsError(
                f"{topic_name(epoch.feed, kind)} is not the topic that this feed made, so nothing "
                "was dropped: check STREAMS_KAFKA"
            )
    groups.delete(admin, stage_groups(epoch.feed))
    admin.delete(epoch.feed)
    for state in redis.states(epoch):
        state.erase()


def begin_on_new_topics(
    feed: Feed, old: Epoch, admin: Admin, redis: RedisServer, database: Database, *, force: bool
) -> Epoch:
    refuse_other_cluster(admin, old)
    for group in stage_groups(feed.name):
        if groups.any_running(admin, group):
            raise StreamsError(f"the group {group} is running: stop the feed's stages first")
    states = redis.states(old)
    snapshots = admin.describe(feed.name).get("snapshots")
    same = snapshots is not None and may_be_same(snapshots.id, old.topic_id("snapshots"))
    for partition, state in zip(old.partition_ids, states, strict=True):
        checkpoint = state.load()
        end = admin.bounds(topic_name(feed.name, "snapshots"), partition.number)[1] if same else 0
        behind = checkpoint.offset < end or entries.head(database, partition).seq < checkpoint.seq
        if behind and not force:
            raise StreamsError(
                f"partition {partition.number} of {feed.name} has polls that are not in the "
                "ledger yet. Run the differ and the ledger writer with the old settings until "
                "they are, or give them up with --force"
            )
    admin.delete(feed.name)
    topics = admin.create(feed, feed.topics.partitions or old.partitions)
    new = epochs.begin(database, epoch_of(feed, old.number + 1, topics, admin))
    for state in states:
        state.erase()
    return new


def move_group(
    admin: Admin,
    database: Database,
    epoch: Epoch,
    group: str,
    plan: Callable[[Epoch, Positions], Positions | None],
) -> None:
    topology = Topology(admin, epoch)
    topology.check()
    if groups.any_running(admin, group):
        raise group_running(group)
    partitions = [
        KafkaPartition(topology.topic("deltas"), number) for number in range(epoch.partitions)
    ]
    copies = positions.load(database, epoch.feed, group)
    stored = {number: at for number, at in copies.items() if at.epoch == epoch.number}
    for (_, number), at in groups.committed(admin, {group: partitions}, strict=True)[group].items():
        if at.note:
            stored[number] = ReaderPosition.parse(at.note, group)
        else:  # Kafka's own tool has reset the group, and dropped our note
            last = entries.head(database, epoch.partition_id(number)).seq
            stored[number] = ReaderPosition.first(epoch.number, last)
    if moved := plan(epoch, stored):
        offsets = {
            partitions[n]: CommittedOffset(safe_offset(at.seq), at.text) for n, at in moved.items()
        }
        groups.commit(admin, group, offsets)
        positions.save(database, epoch.feed, group, moved)


def remove_group(admin: Admin, database: Database, epoch: Epoch, group: str) -> bool:
    if groups.any_running(admin, group):
        raise group_running(group)
    had_offsets = groups.forget(admin, group, topic_name(epoch.feed, "deltas"))
    return positions.remove(database, epoch.feed, group) or had_offsets
