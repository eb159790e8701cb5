"""The `kafka` sink."""

import json

import pytest
from confluent_kafka.admin import ConfigResource, ResourceType
from delivery.sinks.driving import run, sink
from delivery.subscribers.reading import admin, ids, messages, rows

from streams.admin.subscribers import replay
from streams.clients.kafka.producer import Sender
from streams.store.tables import sink_states


def test_each_delta_is_on_the_topic_once_whatever_step_fails(kafka, monkeypatch):
    topic, flush = f"{kafka.name}-out", Sender.flush
    kafka.configure("[topics]\npartitions = 2\n" + sink(type="kafka", topic=topic))
    kafka.poll(rows(9))
    for step in (
        (Sender, "flush", lambda s: flush(s) or 1 / 0),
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
    assert (run(kafka, rows(1, value=2)), compacted()) == ({}, rows(1, value=2))


def test_without_a_broker_it_says_so(embedded):
    embedded.configure(sink(type="kafka", topic="out"))
    assert "STREAMS_KAFKA" in run(embedded, rows(1))["out"]
