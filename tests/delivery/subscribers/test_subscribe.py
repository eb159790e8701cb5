"""`streams.subscribe`, and the rest of the Python API."""

import subprocess
import sys
import threading
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
import pytest
from confluent_kafka import TopicPartition
from delivery.subscribers.reading import ONE_PARTITION, admin, expire, ids, publish, rows, subscribe
from harness import eventually

import streams
from streams.admin.feed_life import begin_epoch
from streams.clients.kafka.wire import encode_delta
from streams.modes.kafka.reader import TopicReader


def without_ledger(project):
    return streams.Connections(kafka=project.connections.kafka)


def test_a_group_gets_each_delta_once_with_exact_numbers(project):
    project.poll(['{"id": 1, "n": 0.12345678901234567890123}', '{"id": 2, "n": 1}'])
    project.poll(['{"id": 1, "n": 18446744073709551617}', '{"id": 2, "n": 1}'])
    deltas = list(subscribe(project, group=project.name))
    assert ids(deltas) == ids(project.ledger())
    new, changed = (delta for delta in deltas if delta.key == {"id": "1"})
    assert (new.op, new.before, changed.op, changed.version) == ("new", None, "changed", 2)
    assert changed.before["n"] == Decimal("0.12345678901234567890123")
    assert changed.after["n"] == 2**64 + 1
    assert new.polled_at < changed.polled_at < datetime.now(UTC)
    project.poll(['{"id": 1, "n": 18446744073709551617}'])
    assert [delta.op for delta in subscribe(project, group=project.name)] == ["deleted"]


def test_only_what_the_caller_finished_is_committed(project):
    project.poll(rows(20))
    done = []

    def fail_at_the_eighth():
        for delta in subscribe(project, group=project.name):
            if len(done) == 7:
                raise ZeroDivisionError
            done.append(delta)

    with pytest.raises(ZeroDivisionError):
        fail_at_the_eighth()
    with subscribe(project, group=project.name) as subscription:
        batches = subscription.batches(2)
        done += next(batches)
        subscription.commit()
    done += subscribe(project, group=project.name)
    assert ids(done) == ids(project.ledger())


def test_a_caller_can_keep_the_position(project):
    project.poll(rows(12))
    with subscribe(project) as subscription:
        batches = subscription.batches(2)
        done = next(batches) + next(batches)
        position = subscription.position
    assert ids([*done, *subscribe(project, start=position)]) == ids(project.ledger())


def test_a_follower_gets_later_polls_until_it_is_stopped(project):
    project.poll(rows(3))
    seen, subscription = [], subscribe(project, group=project.name, follow=True)
    thread = threading.Thread(target=lambda: seen.extend(subscription), daemon=True)
    thread.start()
    eventually(lambda: len(seen) == 3)
    project.poll(rows(3, value=1))
    eventually(lambda: len(seen) == 6)
    subscription.stop()
    thread.join(60)
    assert ids(seen) == ids(project.ledger())
    assert list(subscribe(project, group=project.name)) == []


def test_two_members_share_a_group(kafka):
    kafka.poll(rows(40))
    members = [subscribe(kafka, group=kafka.name, follow=True) for _ in range(2)]
    seen = [[], []]
    threads = [
        threading.Thread(target=found.extend, args=(member,), daemon=True)
        for found, member in zip(seen, members, strict=True)
    ]
    threads[0].start()
    eventually(lambda: len(seen[0]) == 40)
    threads[1].start()
    values = iter(range(1, 1000))
    eventually(lambda: kafka.poll(rows(40, next(values))) and seen[1])
    expected = ids(kafka.ledger())
    eventually(lambda: len(seen[0]) + len(seen[1]) >= len(expected))
    for member, thread in zip(members, threads, strict=True):
        member.stop()
        thread.join(60)
    assert ids(seen[0] + seen[1]) == expected


def test_a_slow_caller_joins_again_without_copies(kafka, monkeypatch):
    turn = "streams.modes.kafka.reader.TURN_SECONDS"
    joins, session = [], TopicReader._session

    def counted(reader):
        monkeypatch.setattr(turn, 120)
        joins.append(reader)
        return session(reader)

    monkeypatch.setattr(TopicReader, "_session", counted)
    monkeypatch.setattr("streams.delivery.subscribers.subscription._MOMENT_SECONDS", -1)
    kafka.poll(rows(3))
    taken = []
    for delta in subscribe(kafka, group=kafka.name):
        taken.append(delta)
        monkeypatch.setattr(turn, 0)  # as if this delta had taken the whole turn
    assert ids(taken) == ids(kafka.ledger())
    assert len(joins) == 4


def test_an_embedded_group_has_one_member(embedded):
    embedded.poll(rows(2))
    first = iter(subscribe(embedded, group="g"))
    next(first)
    with pytest.raises(streams.StreamsError, match="running already"):
        list(subscribe(embedded, group="g"))


def test_copies_strays_and_deltas_out_of_turn(kafka, caplog, monkeypatch):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(2))
    first, second = kafka.ledger()
    later = [msgspec.structs.replace(second, seq=seq) for seq in (3, 4, 5, 6)]
    for delta in later:
        delta.id = delta.expected_id()
    sent = [first, later[1], later[0], later[1], second]
    publish(kafka, [b"not a delta", *map(encode_delta, sent)])
    options = {"connections": without_ledger(kafka), "group": kafka.name}
    assert [delta.seq for delta in subscribe(kafka, **options)] == [1, 2, 3, 4]
    assert "offset 2 of" in caplog.text

    monkeypatch.setattr("streams.core.protocol.follower.GAP_SECONDS", 0.2)
    publish(kafka, [encode_delta(later[3])])
    with pytest.raises(streams.Gap, match=r"seq 5 of partition 0.*not sent again"):
        list(subscribe(kafka, **options))
    publish(kafka, [encode_delta(later[2])])
    monkeypatch.undo()
    assert [delta.seq for delta in subscribe(kafka, **options)] == [5, 6]


def test_a_delta_that_came_early_is_kept_until_its_turn(kafka):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(1))
    sent = [msgspec.structs.replace(kafka.ledger()[0], seq=seq) for seq in (3, 4, 2)]
    for delta in sent:
        delta.id = delta.expected_id()
    publish(kafka, map(encode_delta, sent[:2]))
    with subscribe(kafka, connections=without_ledger(kafka)) as subscription:
        loop = iter(subscription)
        assert next(loop).seq == 1
        publish(kafka, [encode_delta(sent[2])])
        assert next(loop).seq == 2
        position = subscription.position
        assert [delta.seq for delta in loop] == [3, 4]
    later = subscribe(kafka, start=position, connections=without_ledger(kafka))
    assert [delta.seq for delta in later] == [3, 4]


@pytest.mark.parametrize("before", [3, None])
def test_what_retention_removed_comes_from_the_ledger_or_stops_the_reader(kafka, before):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(6))
    expire(kafka, before=before)
    with pytest.raises(streams.Gap, match=r"retention.*STREAMS_DATABASE_URL"):
        list(subscribe(kafka, group=kafka.name, connections=without_ledger(kafka)))
    assert [delta.seq for delta in subscribe(kafka, group=kafka.name)] == [1, 2, 3, 4, 5, 6]
    assert list(subscribe(kafka, group=kafka.name, connections=without_ledger(kafka))) == []


def test_what_was_finished_before_a_gap_does_not_come_again(kafka):
    kafka.poll(rows(20))
    last = TopicPartition(f"{kafka.name}.deltas", 3, 1)
    client = admin(kafka).client
    for future in client.delete_records([last]).values():
        future.result()
    done = []
    with pytest.raises(streams.Gap):
        done.extend(subscribe(kafka, group=kafka.name, connections=without_ledger(kafka)))
    done += subscribe(kafka, group=kafka.name)
    assert ids(done) == ids(kafka.ledger())


def test_expired_copies_are_no_gap(kafka):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(1))
    options = {"connections": without_ledger(kafka), "group": kafka.name}
    assert len(list(subscribe(kafka, **options))) == 1
    publish(kafka, map(encode_delta, kafka.ledger()))
    expire(kafka)
    assert list(subscribe(kafka, **options)) == []


def test_a_new_epoch_is_followed_only_with_consent(project):
    project.poll(rows(3))
    assert len(list(subscribe(project, group=project.name))) == 3
    running = iter(subscribe(project, follow=True))
    for _ in range(3):
        next(running)
    project.configure(key=("id", "value"))
    begin_epoch(project.feed, project.mode, force=False)
    project.poll()
    with pytest.raises(streams.NewEpoch):
        next(running)
    for connections in (project.connections, replace(project.connections, database_url=None)):
        for group in (project.name, None):
            with pytest.raises(streams.NewEpoch, match="epoch=2"):
                list(subscribe(project, group=group, connections=connections))
    assert [delta.epoch for delta in subscribe(project, group=project.name, epoch=2)] == [2] * 3
    assert list(subscribe(project, group=project.name)) == []
    assert [d["epoch"] for d in project.results("tail", "--epoch", 1, "--from-start")] == [1] * 3
    assert len(project.call("export", "--epoch", 1).stdout.splitlines()) == 3
    assert {entry["epoch"] for entry in project.results("ledger history", 1, "--epoch", 1)} == {1}
    assert project.call("ledger export", "--epoch", 1).stdout.count('"epoch":1') == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "prices.differ"}, "stage's own group"),
        ({"group": "prices.ledger"}, "stage's own group"),
        ({"group": ""}, "group's name"),
        ({"start": "yesterday"}, "text of a position"),
        ({"start": '{"format":1,"feed":"other","epoch":1,"seqs":[0]}'}, "position in other"),
        ({"epoch": 0}, "count from 1"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(streams.StreamsError, match=message):
        streams.subscribe("prices", **options)


def test_an_unknown_feed_or_position_is_an_error(project):
    project.poll(rows(1))
    with pytest.raises(streams.StreamsError, match="no-such-feed"):
        list(streams.subscribe("no-such-feed", connections=project.connections))
    seqs = [99] * project.epoch().partitions
    with pytest.raises(streams.Gap, match="seq 99"):
        list(
            subscribe(
                project, start=f'{{"format":1,"feed":"{project.name}","epoch":1,"seqs":{seqs}}}'
            )
        )


def test_poll_and_fingerprint(embedded):
    embedded.configure('[policy]\nignore = ["at"]')
    embedded.write([{"id": 1, "rate": 1.5, "at": "noon"}])
    report = streams.poll(embedded.file, connections=embedded.connections)
    assert (report.new, report.needs_attention) == (1, False)
    row, policy = {"rate": Decimal("1.50"), "id": 1.0, "at": "dusk"}, streams.Policy(ignore=("at",))
    assert streams.fingerprint(row, policy) == embedded.ledger()[0].fingerprint
    assert streams.fingerprint(row) != streams.fingerprint(row, policy)
    with pytest.raises(streams.StreamsError, match="not a JSON number"):
        streams.fingerprint({"rate": float("inf")})
    assert streams.fingerprint({"rate": float("nan")}) == streams.fingerprint({"rate": None})
    (embedded.folder / "rows.jsonl").unlink()
    with pytest.raises(streams.StreamsError, match="poll failed"):
        streams.poll(embedded.file, connections=embedded.connections)


def test_importing_the_package_loads_nothing_yet_every_public_name_is_there():
    program = "import sys, streams; print([m for m in sys.modules if m.startswith('streams.')])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert [getattr(streams, name).__name__ for name in streams.__all__] == streams.__all__
