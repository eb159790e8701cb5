"""Republishing a feed for tools that do not read `seq`, and so must never see a copy."""

from collections.abc import Callable
from contextlib import closing

from confluent_kafka import KafkaError
from confluent_kafka.cimpl import NewTopic

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.records import DeltaRecord
from streams.feed import NAME, Feed
from streams.kafka.cluster import REQUEST_SECONDS, Cluster
from streams.kafka.producer import Sender
from streams.kafka.snapshot_wire import partition_of
from streams.kafka.topics import KINDS, Admin
from streams.readers.from_topic import TopicReader, deltas_topic, describe
from streams.readers.groups import check_group
from streams.readers.reader import Request
from streams.stages.service import Outage

Encoder = Callable[[DeltaRecord], list[tuple[bytes, bytes | None]]]
"""The keys and values that stand for a delta."""

_TRANSACTION_DELTAS = 1000


def check_topic(topic: str) -> None:
    if not NAME.fullmatch(topic):
        raise SettingsError("--topic takes up to 200 letters, digits, '.', '_' and '-'")
    if topic.endswith(tuple(f".{kind}" for kind in KINDS)):
        raise SettingsError(f"{topic} is named like a feed's own topic: choose another name")


class Relay:
    """Each transaction holds some messages, and the group's move past their deltas."""

    def __init__(self, feed: Feed, request: Request, topic: str, encode: Encoder) -> None:
        check_group(request.group or "")
        self.count = 0
        self._feed = feed
        self._request = request
        self._topic = topic
        self._encode = encode
        self._admin = Admin(Cluster(request.connections))
        self._outage = Outage(feed.name, "relay", request.stop)

    def run(self) -> None:
        if self._request.follow:
            self._outage.outlast(self._session)
        else:
            self._session()

    def _session(self) -> None:
        partitions = self._ensure_topic()
        reader = TopicReader(self._request, commits=False)
        identity = f"{self._feed.name}.{self._request.group}"
        try:
            with (
                closing(Sender(self._admin.cluster, identity)) as sender,
                closing(reader.runs(_TRANSACTION_DELTAS)) as runs,
            ):
                for run in runs:
                    pairs = [pair for delta in run for pair in self._encode(delta)]
                    with sender.atomically() as transaction:
                        outgoing = ((partition_of(k, partitions), k, v) for k, v in pairs)
                        sender.send(self._topic, outgoing)
                        reader.commit_in(transaction, run[-1])
                    self.count += len(run)
                    self._outage.end()
        except Unavailable as error:
            if "fenced" in str(error):
                raise StreamsError(
                    f"another relay has taken over the group {self._request.group}: run only one"
                ) from None
            raise

    def _ensure_topic(self) -> int:
        """Gives its number of partitions."""
        admin, feed = self._admin, self._feed
        if found := describe(admin, self._topic):
            return found.partitions
        partitions = deltas_topic(admin, feed.name).partitions
        # JSON text within a JSON string, and a schema beside it, can take more room than a delta.
        config = {"max.message.bytes": str(5 * feed.limits.row_bytes + (2 << 20))}
        wanted = NewTopic(self._topic, partitions, feed.topics.replication or -1, config=config)
        futures = admin.client.create_topics([wanted], request_timeout=5 * REQUEST_SECONDS)
        admin.result(futures[self._topic], KafkaError.TOPIC_ALREADY_EXISTS)
        return partitions
