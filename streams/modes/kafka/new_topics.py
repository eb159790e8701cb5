"""Begins a feed's next epoch on new topics."""

from streams.clients.kafka.topics import Admin, may_be_same, topic_name
from streams.core.errors import StreamsError
from streams.core.protocol.groups import differ_group, ledger_group
from streams.feed.file import Feed
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.state.redis_state import RedisServer
from streams.store.topology import epoch_of, refuse_other_cluster


def begin_on_new_topics(
    feed: Feed, old: Epoch, admin: Admin, redis: RedisServer, database: Database, *, force: bool
) -> Epoch:
    refuse_other_cluster(admin, old)
    for group in (differ_group(feed.name), ledger_group(feed.name)):
        if admin.members(group):
            raise StreamsError(f"the group {group} is running: stop the feed's stages first")
    states = [redis.state(place, old.topic_id("deltas")) for place in old.places]
    snapshots = admin.describe(feed.name).get("snapshots")
    same = snapshots is not None and may_be_same(snapshots.id, old.topic_id("snapshots"))
    for place, state in zip(old.places, states, strict=True):
        checkpoint = state.load()
        end = admin.bounds(topic_name(feed.name, "snapshots"), place.partition)[1] if same else 0
        behind = checkpoint.offset < end or entries.head(database, place).seq < checkpoint.seq
        if behind and not force:
            raise StreamsError(
                f"partition {place.partition} of {feed.name} has polls that are not in the "
                "ledger yet. Run the differ and the ledger writer with the old settings until "
                "they are, or give them up with --force"
            )
    admin.delete(feed.name)
    topics = admin.create(feed, feed.topics.partitions or old.partitions)
    new = epochs.begin(database, epoch_of(feed, old.number + 1, topics, admin))
    for state in states:
        state.erase()
    return new
