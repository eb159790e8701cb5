"""A feed in Kafka mode: its epoch, held against its topics."""

import time

from streams.clients.kafka.topics import (
    END,
    KINDS,
    PARTITIONS,
    Admin,
    Kind,
    Topic,
    may_be_same,
    topic_name,
)
from streams.core.errors import SettingsError, StreamsError
from streams.feed.file import Feed
from streams.service.deadline import Deadline
from streams.store import moves
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs
from streams.store.ledger.epochs import Epoch

_RECHECK_SECONDS = 5


class Topology:
    def __init__(self, admin: Admin, epoch: Epoch) -> None:
        self.admin = admin
        self.cluster = admin.cluster
        self.epoch = epoch
        self._checked_at: float | None = None

    @classmethod
    def ensure(cls, admin: Admin, database: Database, feed: Feed) -> "Topology":
        """The feed's latest epoch, or its first, with new topics."""
        epoch = epochs.latest(database, feed.name)
        if epoch is None:
            with admin.turn_to_create():
                epoch = epochs.latest(database, feed.name) or _first_epoch(admin, database, feed)
        moves.refuse_sealed(database, feed.name, epoch.number)
        epoch.check(feed)
        topology = cls(admin, epochs.with_cluster(database, epoch))
        topology.check()
        if topology.epoch.cluster is None and (cluster := admin.cluster_id()):
            detail = {"cluster": cluster}
            decisions.record_once(
                database, feed.name, epochs.CLUSTER_SEEN, str(epoch.number), detail
            )
        return topology

    def topic(self, kind: Kind) -> str:
        return topic_name(self.epoch.feed, kind)

    @property
    def check_is_due(self) -> bool:
        return not self._checked_at or time.monotonic() - self._checked_at >= _RECHECK_SECONDS

    def check(self) -> None:
        """Refuse topics that are not the epoch's. It asks the brokers every few seconds at most."""
        if not self.check_is_due:
            return
        topics = self.admin.describe(self.epoch.feed)
        if any(self._mismatch(kind, topics.get(kind)) for kind in KINDS):
            refuse_other_cluster(self.admin, self.epoch)
            Deadline().sleep(2)  # a broker that has just started may not know all topics yet
            topics = self.admin.describe(self.epoch.feed)
        for kind in KINDS:
            if mismatch := self._mismatch(kind, topics.get(kind)):
                raise StreamsError(
                    f"{self.topic(kind)} {mismatch}, so epoch {self.epoch.number} cannot go on. If "
                    "STREAMS_KAFKA is right, stop the stages and run `streams epoch new FEED`; the "
                    "history stays in the ledger"
                )
        self._checked_at = time.monotonic()

    def check_now(self) -> None:
        self._checked_at = None
        self.check()

    def _mismatch(self, kind: Kind, topic: Topic | None) -> str | None:
        expected = self.epoch.topic_id(kind)
        if topic is None:
            return "is gone"
        if not may_be_same(topic.id, expected):
            return "was deleted and created again"
        if topic.partitions != self.epoch.partitions:
            return f"has {topic.partitions} partitions where it had {self.epoch.partitions}"
        return None


def refuse_other_cluster(admin: Admin, epoch: Epoch) -> None:
    """Refuse brokers that are not the epoch's: a new epoch there would end the real one."""
    if epoch.cluster and epoch.cluster != (actual := admin.cluster_id()):
        raise SettingsError(
            f"in this ledger, {epoch.feed} runs on the Kafka cluster {epoch.cluster}, and "
            f"STREAMS_KAFKA leads to {actual}. Each installation needs a database of its "
            "own: check STREAMS_DATABASE_URL and STREAMS_KAFKA. If that cluster is gone "
            "for good, see --leave-cluster in `streams epoch new --help`"
        )


def epoch_of(feed: Feed, number: int, topics: dict[Kind, Topic], admin: Admin) -> Epoch:
    counts = {topic.partitions for topic in topics.values()}
    if len(counts) > 1:
        raise SettingsError(f"the four topics of {feed.name} must have equally many partitions")
    return Epoch(
        feed=feed.name,
        number=number,
        key_fields=feed.key,
        partitions=counts.pop(),
        topic_ids={kind: topic.id for kind, topic in topics.items()},
        cluster=admin.cluster_id(),
    )


def _first_epoch(admin: Admin, database: Database, feed: Feed) -> Epoch:
    topics = admin.create(feed, feed.topics.partitions or PARTITIONS)
    name, count = topic_name(feed.name, "snapshots"), topics["snapshots"].partitions
    used = any(admin.offsets(name, range(count), END).values())
    if used and epochs.latest(database, feed.name) is None:
        raise SettingsError(
            f"{name} holds polls that this ledger does not know. Check "
            "STREAMS_DATABASE_URL, restore the ledger, or give the feed another name"
        )
    return epochs.begin(database, epoch_of(feed, 1, topics, admin))
