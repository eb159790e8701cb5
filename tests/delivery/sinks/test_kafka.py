"""The `kafka` sink."""

import json
import threading
from contextlib import closing
from itertools import count

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import ConfigResource, ResourceType
from delivery.sinks.driving import run, sink
from delivery.subscribers.reading import admin, ids, messages, rows
from harness import eventually

from streams.admin.subscribers import replay
from streams.clients.kafka.producer import KafkaProducer
from streams.core.protocol.position import SinkPosition
from streams.delivery.sinks.sink import SinkContext, make_sink
from streams.service.deadline import Deadline
from streams.store.tables import sink_states


def test_each_delta_is_on_the_topic_once_whatever_step_fails(kafka, monkeypatch):
    topic, flush = f"{kafka.name}-out", KafkaProducer.flush
    kafka.configure("[topics]\npartitions = 2\n" + sink(type="kafka", topic=topic))
    kafka.poll(rows(9))
    for step in (
        (KafkaProducer, "flush", lambda s: flush(s) or 1 / 0),
        (sink_states, "move", lambda *_: 1 / 0),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*step)
            with pytest.raises(ZeroDivisionError):
                run(kafka)
    assert run(kafka) == {}
    found = [(json.loads(key), json.loads(value)) for key, value in messages(kafka, topic)]
    assert sorted(delta["id"] for _, delta in found) == ids(kafka.ledger())
    assert all(key == delta["key"] for key, delta in found)

    replay(kafka.feed, "out", None, kafka.mode, dry_run=False)
    assert (run(kafka), len(messages(kafka, topic))) == ({}, 18)


def test_a_commit_that_never_returns_is_given_up_and_made_again(kafka, monkeypatch):
    over, calls = threading.Event(), count()

    class Stalling(Producer):
        def send_offsets_to_transaction(self, *arguments):
            return super().send_offsets_to_transaction(*arguments) if next(calls) else over.wait()

    topic = f"{kafka.name}-out"
    kafka.configure("[topics]\npartitions = 1\n" + sink(type="kafka", topic=topic))
    kafka.poll(rows(3))
    monkeypatch.setattr("streams.clients.kafka.producer.Producer", Stalling)
    monkeypatch.setattr("streams.clients.kafka.producer.REQUEST_SECONDS", 0.5)
    try:
        assert (run(kafka), len(messages(kafka, topic))) == ({}, 3)
    finally:
        over.set()


def test_a_compacted_topic_holds_the_current_rows_across_an_epoch(kafka):
    topic = f"{kafka.name}-rows"
    kafka.configure("[topics]\npartitions = 1\n" + sink(type="kafka", topic=topic, format="rows"))

    def compacted():
        return [json.loads(row) for row in dict(messages(kafka, topic)).values() if row]

    run(kafka, rows(4))
    assert (run(kafka, rows(3, value=1)), compacted()) == ({}, rows(3, value=1))
    resource = ConfigResource(ResourceType.TOPIC, topic)
    client = admin(kafka).client
    assert (
        client.describe_configs([resource])[resource].result()["cleanup.policy"].value == "compact"
    )
    with kafka.database() as database:
        kafka.mode.begin_epoch(kafka.feed, kafka.epoch(), database, force=True)
    assert ("until every scope" in run(kafka)["out"], compacted()) == (True, rows(3, value=1))
    assert (run(kafka, rows(1, value=2)), compacted()) == ({}, rows(1, value=2))


def test_without_a_broker_it_says_so(embedded):
    embedded.configure(sink(type="kafka", topic="out"))
    assert "STREAMS_KAFKA" in run(embedded, rows(1))["out"]


def test_a_topic_of_rows_that_was_made_beforehand_anew_or_cut_is_loaded_again(kafka):
    topic, brokers = f"{kafka.name}-rows", admin(kafka)

    def declare(name):
        kafka.configure(
            "[topics]\npartitions = 1\n" + sink(type="kafka", topic=name, format="rows")
        )

    def held():
        return [json.loads(row) for row in dict(messages(kafka, topic)).values() if row]

    declare(f"{topic}-first")
    run(kafka, rows(3))
    brokers.create_topic(topic, 1, 1, {})
    declare(topic)
    assert (run(kafka), held()) == ({}, rows(3))
    assert (run(kafka), len(messages(kafka, topic))) == ({}, 3)
    cut = TopicPartition(topic, 0, 2)
    [future] = brokers.client.delete_records([cut]).values()
    future.result()
    assert run(kafka) == {}
    assert brokers.bounds(topic, 0)[1] >= 3 + 1 + 3  # a transaction's end takes an offset
    brokers.client.delete_topics([topic])[topic].result()
    eventually(lambda: not brokers.topic(topic))
    brokers.create_topic(topic, 1, 1, {})
    assert (run(kafka), held()) == ({}, rows(3))


def test_the_position_of_a_thousand_partitions_fits_in_the_brokers_note(kafka):
    kafka.configure("[topics]\npartitions = 1\n" + sink(type="kafka", topic=f"{kafka.name}-out"))
    kafka.poll(rows(1))
    epoch, [delta] = kafka.epoch(), kafka.ledger()
    seqs = (0, *[10**9] * 1023)
    noted = SinkPosition(epoch=1, began_at=epoch.began_at, seqs=seqs, replay_to=seqs)
    target = make_sink(kafka.feed.sink[0], SinkContext(kafka.feed, kafka.mode, Deadline()))
    with kafka.database() as database:
        with closing(target):
            target.open(database, epoch, noted)
            target.deliver([delta], noted.after(delta))
        with closing(target):  # as after a kill, before the ledger has heard of the batch
            assert target.open(database, epoch, noted) == noted.after(delta)
