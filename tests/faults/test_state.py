"""A differ's state is damaged, or takes long to recover."""

import threading
from contextlib import closing

import pytest
from harness import counts, eventually
from redis import Redis

from streams.service.deadline import ThreadGroup
from streams.stages.differ import stage
from streams.stages.differ.recovery import Recovery


def rows(count, value=0):
    return [{"id": number, "value": value} for number in range(count)]


def delete_hashes(redis, project, kinds):
    for kind in kinds.split():
        assert redis.delete(*redis.scan_iter(f"*{project.name}*:{kind}*", 10_000)) == 1


@pytest.mark.parametrize("kinds", ["digests", "entries", "digests entries sizes"])
def test_a_key_that_was_deleted_under_its_checkpoint_is_rebuilt(kafka, kinds, caplog):
    kafka.configure("[topics]\npartitions = 1")
    kafka.poll(rows(5))
    with closing(Redis.from_url(kafka.connections.redis_url)) as redis:
        delete_hashes(redis, kafka, kinds)
    assert counts(kafka.poll(rows(4, value=1))) == {"changed": 4, "deleted": 1}
    assert {delta.version for delta in kafka.ledger()[5:]} == {2}
    assert "state.damaged" in [record.event for record in caplog.records]


def test_an_earlier_releases_state_is_dropped_once_it_is_rebuilt(kafka):
    kafka.configure("[topics]\npartitions = 1")
    kafka.poll(rows(5))
    with closing(Redis.from_url(kafka.connections.redis_url)) as redis:
        for name in list(redis.scan_iter(f"streams:2:*{kafka.name}*", 10_000)):
            redis.rename(name, name.replace(b"streams:2:", b"streams:1:"))
        assert counts(kafka.poll()) == {"unchanged": 5}
        assert {name[:10] for name in redis.scan_iter(f"*{kafka.name}*", 10_000)} == {b"streams:2:"}


def test_the_other_partitions_go_on_while_one_recovers(kafka, monkeypatch):
    kafka.configure("[topics]\npartitions = 2")
    release, run = threading.Event(), Recovery.run

    def slow_on_the_first(recovery):
        assert recovery._partition.number or release.wait(90)
        run(recovery)

    monkeypatch.setattr(Recovery, "run", slow_on_the_first)
    monkeypatch.setattr(stage, "QUICK_RECOVERY_SECONDS", 0)
    kafka.database().close()
    with ThreadGroup(threading.Event()) as threads:
        threads.start("the poll", lambda: kafka.poll(rows(20)))
        try:
            assert {delta.partition for delta in eventually(kafka.ledger)} == {1}
        finally:
            release.set()
        eventually(lambda: len(kafka.ledger()) == 20)
