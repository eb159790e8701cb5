"""Moving a feed to a new epoch."""

from contextlib import closing

from streams.connections import Connections
from streams.core.errors import StreamsError
from streams.core.groups import differ_group, ledger_group
from streams.feed import Feed
from streams.ledger import entries, epochs, holds, open_database, scopes
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch
from streams.stages.schedule import lease


def begin_epoch(feed: Feed, connections: Connections, *, force: bool) -> Epoch:
    with open_database(connections) as database:
        old = epochs.required(database, feed.name)
        if feed.key != old.key_fields and holds.in_force(holds.events(database, feed.name)):
            raise StreamsError(
                f"{feed.name} has holds under its old key, which would no longer match. With the "
                "stages stopped, release them, begin the epoch, and add them under the new key"
            )
        for scope in scopes.polled(database, old):
            with lease(database, feed, scope) as free:
                if not free:
                    raise StreamsError(f"{feed.name} is being polled: stop its stages first")
        if connections.embedded:
            new = Epoch(feed=feed.name, number=old.number + 1, key_fields=feed.key)
            return epochs.begin(database, new)
        return _on_new_topics(feed, old, database, connections, force)


def _on_new_topics(
    feed: Feed, old: Epoch, database: Database, connections: Connections, force: bool
) -> Epoch:
    from streams.kafka.cluster import Cluster
    from streams.kafka.topics import Admin, topic_name
    from streams.stages.topology import epoch_of
    from streams.state.redis import RedisServer

    admin = Admin(Cluster(connections))
    for group in (differ_group(feed.name), ledger_group(feed.name)):
        if admin.members(group):
            raise StreamsError(f"the group {group} is running: stop the feed's stages first")
    with closing(RedisServer(connections.redis_url)) as redis:
        states = [redis.state(place, old.topic_ids["deltas"]) for place in old.places]
        snapshots = admin.describe(feed.name).get("snapshots")
        same = snapshots is not None and snapshots.id == old.topic_ids["snapshots"]
        for place, state in zip(old.places, states, strict=True):
            checkpoint = state.load()
            end = (
                admin.bounds(topic_name(feed.name, "snapshots"), place.partition)[1] if same else 0
            )
            behind = checkpoint.offset < end or entries.head(database, place).seq < checkpoint.seq
            if behind and not force:
                raise StreamsError(
                    f"partition {place.partition} of {feed.name} has polls that are not in the "
                    "ledger yet. Run the differ and the ledger writer with the old settings until "
                    "they are, or give them up with --force"
                )
        admin.delete(feed.name)
        topics = admin.create(feed, feed.topics.partitions or old.partitions)
        new = epochs.begin(database, epoch_of(feed, old.number + 1, topics))
        for state in states:
            state.erase()
    return new
