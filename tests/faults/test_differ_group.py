"""Several differs on one feed, and differs that die or stall at the worst moment."""

import signal
import sys

import pytest
from faults.scenes import (
    ONE_PARTITION,
    admin,
    await_history,
    kafka_settings,
    messages,
    publish,
    rows,
)
from harness import ROOT, eventually

SHORT_SESSION = "session.timeout.ms=6000\nheartbeat.interval.ms=300\n"  # a broker's usual least


def shares(project):
    topics = admin(project)
    (future,) = topics.client.describe_consumer_groups([f"{project.name}.differ"]).values()
    return [len(member.assignment.topic_partitions) for member in future.result().members]


def tripped_differ(project, moment, number):
    """A differ that has sent itself a signal at a moment of its work on the next poll."""
    tripwire = project.folder / "tripwire"
    tripwire.write_text(f"{moment} {number.name}")
    project.settings |= {"TRIPWIRE": str(tripwire), "PYTHONPATH": str(ROOT)}
    kafka_settings(project, SHORT_SESSION)
    differ = project.spawn([sys.executable, "-m", "ops.chaos.tripwire", "diff", project.file])
    publish(project, rows(1))
    eventually(lambda: not tripwire.exists())
    return differ


def test_two_differs_share_the_partitions_and_hand_them_over(kafka):
    kafka.configure(top='every = "0.2s"')
    kafka.poll(rows(0))
    # With so long a session, only a differ that leaves its group can hand anything over.
    kafka_settings(kafka, "session.timeout.ms=290000\nheartbeat.interval.ms=300\n")
    first, second = kafka.start("diff"), kafka.start("diff")
    kafka.start("poll")
    kafka.start("ledger write")
    eventually(lambda: shares(kafka) == [2, 2])
    kafka.write(rows(1))
    await_history(kafka, 0, 1)

    kafka.write(rows(2))
    assert first.stop() == 0
    await_history(kafka, 0, 1, 2)
    eventually(lambda: shares(kafka) == [4])
    assert second.stop() == 0
    assert len(messages(kafka, "deltas")) == 60
    assert not first.events("stage.waiting") + second.events("stage.waiting")


def test_a_differ_killed_between_producing_and_committing(kafka):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(0))
    assert tripped_differ(kafka, "write", signal.SIGKILL).process.wait(60) == -signal.SIGKILL
    assert len(messages(kafka, "deltas")) > 20

    assert kafka.poll(rows(2))["changed"] == 20
    await_history(kafka, 0, 1, 2)
    assert len(messages(kafka, "deltas")) == 60


@pytest.mark.parametrize(
    ("delivery", "moment"),
    [("at-least-once", "produce"), ("exactly-once", "produce"), ("exactly-once", "commit")],
)
def test_an_evicted_differ_wakes_with_stale_deltas(kafka, delivery, moment):
    kafka.configure(ONE_PARTITION, top=f'delivery = "{delivery}"')
    kafka.poll(rows(0))
    evicted = tripped_differ(kafka, moment, signal.SIGSTOP)
    assert kafka.poll(rows(2))["changed"] == 20
    evicted.process.send_signal(signal.SIGCONT)
    eventually(lambda: evicted.events("stage.resumed"))

    assert kafka.poll(rows(3))["changed"] == 20
    await_history(kafka, 0, 1, 2, 3)
    published = messages(kafka, "deltas")
    assert len(set(published)) == 80
    assert (len(published) == 80) == (delivery == "exactly-once")


def test_a_read_committed_reader_sees_nothing_of_an_aborted_transaction(kafka):
    kafka.configure(ONE_PARTITION, top='delivery = "exactly-once"')
    kafka.poll(rows(0))
    tripped_differ(kafka, "commit", signal.SIGKILL)
    assert len(messages(kafka, "deltas")) == 20

    assert kafka.poll(rows(2))["changed"] == 20
    await_history(kafka, 0, 1, 2)
    assert len(messages(kafka, "deltas")) == 60
    assert len(messages(kafka, "deltas", "read_uncommitted")) > 60
