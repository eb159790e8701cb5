"""A topic of JSON rows as a source, on a real broker."""

import json
import time
import uuid

import pytest
from confluent_kafka import Producer, TopicPartition
from harness import counts, eventually
from sources.rig import make_feed, read

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.topics import Admin
from streams.core.errors import PollFailed, SettingsError
from streams.feed.connections import Connections
from streams.sources import kafka
from streams.sources.formats.items import PageEnd


class Topic:
    def __init__(self, servers):
        self.name = f"rows-{uuid.uuid4().hex[:12]}"
        self.source = f'[source]\ntype = "kafka"\ntopic = "{self.name}"\nservers = "{servers}"\n'
        self.admin = Admin(Cluster(Connections(kafka=servers)))
        self.admin.create_topic(self.name, 2, None, {"message.timestamp.after.max.ms": str(2**62)})
        self._producer = Producer({"bootstrap.servers": servers})
        self._start = int(time.time() * 1000) - 60_000

    def put(self, *messages):
        """Each is (partition, milliseconds, key, value)."""
        for partition, at, key, value in messages:
            text = json.dumps(value, indent=1) if isinstance(value, dict) else value
            self._producer.produce(self.name, text, key, partition, timestamp=self._start + at)
        assert self._producer.flush(60) == 0


@pytest.fixture
def topic(servers):
    topic = Topic(servers["STREAMS_KAFKA"])
    yield topic
    topic.admin.client.delete_topics([topic.name])[topic.name].result()


def test_only_changes_come_out(project, topic):
    project.configure(source=topic.source)
    a, b = {"id": 7, "v": {"a": 1}}, {"id": 7, "v": "b"}
    # The producer's clock goes back, which must not hide the change.
    topic.put((0, 50, "7", a), (0, 51, "7", a), (0, 9, "7", b), (1, 1, None, {"id": 8}))
    assert counts(project.poll()) == {"new": 2, "unchanged": 1, "changed": 1}
    assert counts(project.poll()) == {}
    topic.put(
        (0, 60, "7", None), (1, 60, '{"id": 8}', None), (1, 61, None, None), (1, 62, "9", "{")
    )
    report = project.poll()
    assert (report["deleted"], report["quarantined"], report["changed"]) == (2, 2, 0)
    before = project.ledger()
    project.poll(rewind=True)
    assert project.ledger() == before


def test_partitions_are_merged_by_time(tmp_path, topic, monkeypatch):
    monkeypatch.setattr(kafka, "BUFFERED_BYTES_MAX", 1)
    monkeypatch.setattr("streams.clients.kafka.consumer._BATCH_MESSAGES_MAX", 3)
    topic.put(*((n % 3 % 2, n, None, {"id": n}) for n in range(14)))
    assert read(make_feed(tmp_path, topic.source)).ids == list(range(14))


def test_messages_that_expired_unread_are_not_skipped_in_silence(tmp_path, topic):
    feed = make_feed(tmp_path, topic.source)
    topic.put((0, 1, None, {"id": 1}))
    cursor = read(feed).of(PageEnd)[-1].cursor
    topic.put((0, 2, None, {"id": 2}), (0, 3, None, {"id": 3}))
    [cut] = topic.admin.client.delete_records([TopicPartition(topic.name, 0, 2)]).values()
    cut.result()
    with pytest.raises(PollFailed, match=r"messages were lost.*--rewind"):
        read(feed, cursor=cursor)
    assert read(feed).ids == [3]
    with pytest.raises(PollFailed, match="no such topic"):
        read(make_feed(tmp_path, topic.source.replace("rows-", "none-")))


def test_it_takes_no_cursor_of_the_users(tmp_path):
    with pytest.raises(SettingsError, match="offsets"):
        make_feed(tmp_path, '[source]\ntype = "kafka"\ntopic = "a"\n[cursor]\norder = "at"')


def test_edits_arrive_after_a_message_from_the_future_and_a_rewind(project, topic):
    project.configure(source=topic.source)
    topic.put((0, 30 * 86_400_000, None, {"id": 1}), (0, 1, None, {"id": 2, "v": "a"}))
    topic.put((0, 2, None, {"id": 2, "v": "b"}))
    project.poll()
    [cut] = topic.admin.client.delete_records([TopicPartition(topic.name, 0, 1)]).values()
    cut.result()
    assert counts(project.poll(rewind=True)) == {"duplicates": 2}
    topic.put((0, 3, None, {"id": 2, "v": "c"}))
    assert counts(project.poll()) == {"changed": 1}


@pytest.mark.parametrize("kept_ms", [1, 3_600_000])
def test_a_gap_in_a_compacted_topic_that_was_long_unread(tmp_path, topic, servers, kept_ms):
    settings = {"cleanup.policy": "compact", "delete.retention.ms": str(kept_ms)}
    topic.admin.create_topic(name := f"{topic.name}-compact", 1, None, settings)
    feed = make_feed(tmp_path, topic.source.replace(topic.name, name))
    producer = Producer({"bootstrap.servers": servers["STREAMS_KAFKA"], "transactional.id": name})
    producer.init_transactions()
    eventually(lambda: topic.admin.topic(name))  # the brokers learn of a new topic a moment later
    cursor = read(feed).of(PageEnd)[-1].cursor
    for number in range(2):  # each commit leaves a gap, as the broker's cleaner would
        producer.begin_transaction()
        producer.produce(name, json.dumps({"id": number}), str(number))
        producer.commit_transaction()
    assert eventually(lambda: read(feed).ids == [0, 1])
    if kept_ms == 1:
        with pytest.raises(PollFailed, match=r"delete\.retention\.ms.*new epoch"):
            read(feed, cursor=cursor)
    else:
        assert read(feed, cursor=cursor).ids == [0, 1]
    topic.admin.client.delete_topics([name])[name].result()
