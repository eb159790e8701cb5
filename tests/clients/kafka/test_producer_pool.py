"""Feeds share a few producers, and each still learns of its own messages alone."""

import random
from contextlib import closing

import pytest

from streams.clients.kafka import producer
from streams.clients.kafka.producer import PooledProducer
from streams.core.errors import StreamsError


def test_one_producer_serves_senders_in_turn_and_a_failure_ends_with_it(kafka, monkeypatch):
    made, admin, topic = [], kafka.mode.admin, f"{kafka.name}.snapshots"
    make = producer.KafkaProducer
    monkeypatch.setattr(producer, "KafkaProducer", lambda *its: made.append(make(*its)) or made[-1])
    admin.create_topic(topic, 1, None, {"max.message.bytes": "1000"})
    with (
        closing(PooledProducer(admin.producers)) as one,
        closing(PooledProducer(admin.producers)) as two,
    ):
        for sender in (one, two, two):
            sender.send(topic, [(0, b"key", b"value")])
            sender.flush()
        assert (one.next_offset(topic, 0), two.next_offset(topic, 0), len(made)) == (1, 3, 1)

        with closing(PooledProducer(admin.producers)) as failing:
            failing.send(topic, [(0, b"key", random.Random(0).randbytes(5000))])
            with pytest.raises(StreamsError, match="too large"):
                failing.flush()
        one.send(topic, [(0, b"key", b"value")])
        one.flush()
        assert (one.next_offset(topic, 0), len(made)) == (4, 2)


def test_idle_producers_go_with_one_that_has_failed(kafka):
    pool = kafka.mode.admin.producers
    with closing(PooledProducer(pool)):
        idle, failed = pool.borrow(), pool.borrow()
        pool.give_back(idle)
        failed.close()
        pool.give_back(None)
        pool.give_back(fresh := pool.borrow())
        assert fresh is not idle
