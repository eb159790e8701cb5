"""The `epochs` table: what a feed's history is pinned to."""

import msgspec
from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.records import PartitionId, identity
from streams.feed.file import Feed
from streams.service.deadline import now_text
from streams.store.db.database import Database, json_text
from streams.store.ledger import decisions
from streams.store.ledger.chained_tables import chain_epoch

CLUSTER_SEEN = "cluster.seen"
REPROCESSED = "feed.reprocessed"


class Epoch(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    number: int
    key_fields: tuple[str, ...]
    partitions: int = 1
    topic_ids: dict[str, str] = {}
    """By the last word of each topic's name. Empty in embedded mode."""
    began_at: str = msgspec.field(default_factory=lambda: now_text())
    cluster: str | None = None
    """The Kafka cluster's id. An older release recorded none."""
    inherited: list[int] | None = None
    """After `feed move`: how many keys each partition takes over from the epoch before."""

    @property
    def continues(self) -> bool:
        """Whether its rows and versions go on from the epoch before, instead of starting afresh."""
        return self.inherited is not None

    @property
    def history(self) -> str | None:
        """A name that tells this epoch from one with the same number in another installation."""
        if not self.topic_ids:
            return identity("history/1", self.began_at)[:22]
        return self.topic_ids["deltas"] if self.topic_ids["deltas"].strip("A") else None  # no id

    def topic_id(self, kind: str) -> str:
        """Return a topic's id. Kafka mode meets an epoch without topics only in half a move."""
        if not self.topic_ids:
            raise SettingsError(
                f"{self.feed} is on its way from embedded mode: run `streams feed move` again"
            )
        return self.topic_ids[kind]

    def partition_id(self, partition: int) -> PartitionId:
        return PartitionId(self.feed, self.number, partition)

    @property
    def partition_ids(self) -> list[PartitionId]:
        return [self.partition_id(partition) for partition in range(self.partitions)]

    def check(self, feed: Feed) -> None:
        """Refuse a feed file under which keys would move."""
        if feed.key != self.key_fields:
            change = f"the key was {list(self.key_fields)}, and is now {list(feed.key)}"
            way = "start a new epoch: streams epoch new"
        elif self.topic_ids and feed.topics.partitions not in (None, self.partitions):
            change = f"`partitions` was {self.partitions}, and is now {feed.topics.partitions}"
            way = "carry the feed over: streams feed move"
        else:
            return
        raise SettingsError(f"{feed.name}: {change}. Change it back, or {way} {feed.path}")


def listed(database: Database, feed: str) -> list[Epoch]:
    records = database.values("SELECT record FROM epochs WHERE feed = ? ORDER BY epoch", feed)
    return [msgspec.json.decode(record, type=Epoch) for record in records]


def feeds(database: Database) -> list[str]:
    """List the names of the feeds that the ledger knows."""
    return database.values("SELECT DISTINCT feed FROM epochs ORDER BY feed")


def latest(database: Database, feed: str) -> Epoch | None:
    return next(reversed(listed(database, feed)), None)


def required(database: Database, feed: str, number: int | None = None) -> Epoch:
    """That epoch, or the latest."""
    every = listed(database, feed)
    if not every:
        raise StreamsError(f"the ledger knows no feed named {feed!r}: run it first")
    if number is not None and not 1 <= number <= len(every):
        raise SettingsError(f"{feed} has no epoch {number}; its latest is {len(every)}")
    return every[-1 if number is None else number - 1]


def with_cluster(database: Database, epoch: Epoch) -> Epoch:
    """The epoch with its cluster's id, which for an older release's epoch was noted later."""
    seen = None
    if epoch.cluster is None:
        seen = decisions.latest(database, epoch.feed, CLUSTER_SEEN, str(epoch.number))
    return replace(epoch, cluster=seen.statement.detail["cluster"]) if seen else epoch


def reprocessed_at(database: Database, epoch: Epoch) -> str | None:
    """Return when `reprocess` began to fill the feed. Earlier polls are another feed's history."""
    decision = decisions.latest(database, epoch.feed, REPROCESSED)
    return decision.statement.at if decision else None


def begin(database: Database, epoch: Epoch) -> Epoch:
    """Record `epoch`, unless another process was first. Gives the one that stands."""
    record = json_text(epoch)
    sql = "INSERT INTO epochs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    with decisions.locked(database, epoch.feed):
        if database.execute(sql, epoch.feed, epoch.number, record):
            chain_epoch(database, epoch.feed, epoch.number, record)
    return required(database, epoch.feed, epoch.number)
