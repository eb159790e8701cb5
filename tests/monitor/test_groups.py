"""Lag that is trouble, and lag that is not."""

import threading
import time
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from harness import eventually

import streams
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.topics import END, Admin
from streams.monitor import verdicts
from streams.monitor.watcher import Watcher, examine


def rows(count):
    return [{"id": number} for number in range(count)]


def read_all(project, group):
    reading = streams.subscribe(
        project.name, group=group, follow=False, connections=project.connections
    )
    with closing(reading):
        return len(list(reading))


def commit(project, group, offsets):
    admin, topic = Admin(Cluster(project.connections)), f"{project.name}.deltas"
    places = [TopicPartition(topic, n, at) for n, at in offsets.items()]
    request = ConsumerGroupTopicPartitions(group, places)
    admin.result(admin.client.alter_consumer_group_offsets([request])[group])


def ends(project):
    return Admin(Cluster(project.connections)).offsets(f"{project.name}.deltas", range(4), END)


def test_lag_is_in_rows_although_a_message_holds_a_block_of_them(kafka):
    kafka.write(rows(300))
    kafka.call("poll", "--once")
    (result,) = kafka.results("status", status=None)
    (differ,) = (group for group in result["groups"] if group["role"] == "differ")
    assert (differ["lag_rows"], differ["lag_messages"]) == (300, 12)
    assert sum(partition["lag_rows"] for partition in differ["partitions"]) == 300
    assert differ["lag_seconds"] > 0


def test_a_stopped_subscriber_is_flagged_once_something_waits_for_it(project, outside):
    group = f"{project.name}-app"
    project.poll(rows(20))
    assert read_all(project, group) == 20
    outside(project).until()
    project.poll(rows(32))
    [result] = project.results("status", status=3)
    [found] = (its for its in result["groups"] if its["role"] == "subscriber")
    assert (found["group"], found["state"], found["lag_messages"]) == (group, "stopped", 12)
    assert sum(partition["lag_messages"] for partition in found["partitions"]) == 12
    assert found["lag_seconds"] > 0
    if not project.connections.embedded:
        assert abs(found["retention_left_seconds"] + found["lag_seconds"] - 30 * 86_400) < 1


@pytest.mark.slow
def test_a_subscriber_that_hangs_on_its_first_delta_is_stuck(project, outside, monkeypatch):
    monkeypatch.setattr(verdicts, "wait_allowed", lambda feed: 1)
    monkeypatch.setattr(verdicts, "WATCH_SECONDS_MIN", 1)
    monkeypatch.setattr(verdicts, "STILL_SECONDS_MIN", 2)
    group = f"{project.name}-app"
    project.poll(rows(20))
    (hang := project.folder / f"{group}.hang").touch()
    seen = outside(project)
    subscriber = seen.subscribe(group)
    eventually(lambda: subscriber.stdout)
    time.sleep(1)  # the wait that is allowed
    [status] = examine([Watcher(project.feed, project.mode)], threading.Event())
    assert [(it.code, it.group) for it in status.findings] == [("consumer_stuck", group)]
    hang.unlink()
    seen.until()


def test_a_burst_raises_no_alarm_but_lag_that_grows_across_polls_does(kafka, outside):
    group = f"{kafka.name}-app"
    kafka.configure(top='every = "1h"')
    kafka.poll(rows(600))
    seen = outside(kafka)
    subscriber = seen.subscribe(group, seconds_each=0.2)
    eventually(lambda: subscriber.stdout)
    eventually(lambda: seen.look() or seen.group(group).reading)
    assert seen.status.findings == []
    assert seen.group(group).messages > 0
    assert seen.group(group).catch_up_seconds > 0

    (kafka.folder / "ticks.py").write_text(
        "import time\ndef rows():\n    return ({'id': n, 'at': time.time()} for n in range(600))"
    )
    source = '[source]\ntype = "python"\nfunction = "ticks:rows"'
    kafka.configure(top='every = "1s"', source=source)
    kafka.start("run")
    seen = outside(kafka)
    eventually(lambda: ("lag_growing", group) in seen.look())
    assert seen.group(group).catch_up_seconds is None


def test_a_replay_is_no_alarm_until_newer_deltas_have_waited(project, outside, monkeypatch):
    group = f"{project.name}-app"
    project.poll(rows(20))
    read_all(project, group)
    project.call("replay", "--group", group, "--from", "start")
    monkeypatch.setattr(verdicts, "wait_allowed", lambda feed: 0)
    seen = outside(project)
    assert ("consumer_stopped", group) not in seen.look()
    assert (seen.group(group).replaying, seen.group(group).messages) == (True, 20)
    project.poll(rows(21))
    assert ("consumer_stopped", group) in seen.look()


def test_a_transaction_marker_is_no_lag_even_for_another_client(kafka, outside):
    group = f"{kafka.name}-java"
    kafka.configure(top='delivery = "exactly-once"')
    kafka.poll(rows(40))
    heads = {delta.partition: delta.seq for delta in kafka.ledger()}
    eventually(lambda: all(end > heads[n] for n, end in ends(kafka).items()))
    commit(kafka, group, {n: end - 1 for n, end in ends(kafka).items()})
    seen = outside(kafka)
    seen.until()
    assert [lag.messages for lag in seen.group(group).partitions] == [0, 0, 0, 0]
    commit(kafka, group, {0: 0})
    seen.until(("consumer_stopped", group))


def test_retention_that_nears_unread_deltas_is_flagged(kafka, outside):
    group = f"{kafka.name}-app"
    kafka.poll(rows(20))
    commit(kafka, group, {0: 0})
    kafka.configure('[topics]\ndeltas_retention = "2s"')
    Admin(Cluster(kafka.connections)).adjust(kafka.feed)
    outside(kafka).until(("consumer_stopped", group), ("retention_near", group))
