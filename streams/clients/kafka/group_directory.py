"""Which consumer groups read which topics: one search of the cluster, shared by all feeds."""

import threading
import time
from collections import defaultdict

from confluent_kafka import ConsumerGroupTopicPartitions

from streams.clients.kafka import groups
from streams.clients.kafka.cluster import REQUEST_SECONDS
from streams.clients.kafka.topics import Admin
from streams.core.errors import Unavailable
from streams.core.protocol.groups import differ_group, ledger_group

_SEARCH_EVERY_SECONDS = 15


class GroupDirectory:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._lock = threading.Lock()
        self._readers: dict[str, set[str]] = {}
        self._search_at = 0.0
        self._failure: tuple[float, str] = (0.0, "")

    def readers_of(self, topic: str) -> list[str]:
        """List the groups that have offsets on a topic or are reading it, but for our stages'."""
        asked_at = time.monotonic()
        with self._lock:
            if self._failure[0] > asked_at:  # so that the feeds do not wait out an outage in turns
                raise Unavailable(self._failure[1])
            if asked_at >= self._search_at:
                try:
                    self._readers = self._search()
                except Unavailable as error:
                    self._failure = time.monotonic(), str(error)
                    raise
                self._search_at = time.monotonic() + _SEARCH_EVERY_SECONDS
            return sorted(self._readers.get(topic, ()))

    def _search(self) -> dict[str, set[str]]:
        admin, names = self._admin, set(groups.names(self._admin))
        for feed in {name.rpartition(".")[0] for name in names}:
            if (stages := {differ_group(feed), ledger_group(feed)}) <= names:
                names -= stages
        offsets = {
            name: admin.client.list_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(name)], request_timeout=REQUEST_SECONDS
            )[name]
            for name in names
        }
        readers = defaultdict(set)
        for name, (_, topics) in groups.members(admin, sorted(names)).items():
            found = admin.result(offsets[name], *groups.NOT_FOR_US)
            places = (found.topic_partitions if found else None) or []
            for topic in topics | {place.topic for place in places if place.offset >= 0}:
                readers[topic].add(name)
        return readers
