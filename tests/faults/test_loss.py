"""Redis, topics or the ledger lose what they held."""

from functools import partial

import psycopg
import pytest
from faults.scenes import (
    ONE_PARTITION,
    await_history,
    command,
    complaint,
    expire,
    history,
    last_words,
    messages,
    publish,
    rows,
)
from faults.test_secured import grant_on_postgres, log_in_as
from harness import counts, eventually, json_lines

from streams.store.ledger import findings

DELIVERIES = ['delivery = "at-least-once"', 'delivery = "exactly-once"']


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_emptied_redis_is_rebuilt_with_no_false_delta_and_no_alarm(kafka, own_redis, delivery):
    kafka.configure("[topics]\npartitions = 2", top=delivery)
    kafka.poll(rows(0))
    losses = [(), ("deltas",), ("snapshots",), ("snapshots", "deltas", "polls")]
    for number, kinds in enumerate(losses):
        assert counts(kafka.poll(rows(number)[1:])) == {"unchanged": 19, "deleted": 1}
        command(own_redis, "FLUSHALL")
        if kinds:
            expire(kafka, *kinds)
        report = kafka.poll(rows(number + 1))
        assert (report["outcome"], counts(report)) == ("finished", {"new": 1, "changed": 19})

    found = history(kafka)
    assert found.pop("0") == [0, None, 1, None, 2, None, 3, None, 4]
    assert list(found.values()) == [[0, 1, 2, 3, 4]] * 19
    assert [delta.version for delta in kafka.ledger() if delta.key["id"] == "0"] == [*range(1, 10)]
    assert len(messages(kafka, "deltas")) == 20


def test_snapshots_lost_to_retention_are_reported_once(kafka):
    kafka.configure(ONE_PARTITION)
    kafka.poll(rows(0))
    expire(kafka, "snapshots")
    assert kafka.poll(rows(0))["outcome"] == "finished"

    publish(kafka, rows(1))
    expire(kafka, "snapshots")
    kafka.write(rows(2))
    done = kafka.call("run", "--once", "--json", status=3)
    (report,) = json_lines(done.stdout)
    assert (report["outcome"], counts(report)) == ("lost", {"changed": 20})
    assert "offsets 6 to 8" in report["reasons"][0]
    assert "snapshots_retention" in report["reasons"][0]
    assert "snapshots.lost" in [line["event"] for line in json_lines(done.stderr)]
    await_history(kafka, 0, 2)
    assert kafka.poll(rows(2))["outcome"] == "finished"


def test_a_delta_that_is_nowhere_stops_the_differ(kafka, own_redis):
    kafka.configure(ONE_PARTITION)
    publish(kafka, rows(0))
    differ = kafka.start("diff")
    eventually(lambda: differ.events("poll.changed"))
    assert differ.stop() == 0
    expire(kafka, "snapshots", "deltas")
    command(own_redis, "FLUSHALL")

    assert "epoch new FEED --force" in last_words(kafka.start("diff"))
    assert "--force" in complaint(kafka.call("epoch new", status=1).stderr)
    kafka.call("epoch new", "--force")
    assert counts(kafka.poll(rows(0))) == {"new": 20}


def test_a_redis_that_may_evict_is_refused_and_a_rebuild_mends_its_state(kafka, own_redis):
    kafka.poll(rows(0))
    differ = kafka.start("diff")
    publish(kafka, rows(0))
    eventually(lambda: differ.events("poll.no_change"))
    command(own_redis, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    assert "maxmemory-policy noeviction" in last_words(differ, status=2)
    assert "--rebuild" in complaint(kafka.call("run", "--once", status=2).stderr)

    assert command(own_redis, "DEL", *command(own_redis, "KEYS", "*:entries:*")) == 4
    command(own_redis, "CONFIG", "SET", "maxmemory-policy", "noeviction")
    differ = kafka.start("diff", "--rebuild")
    eventually(lambda: sum(event["deltas"] for event in differ.events("state.rebuilt")) == 20)
    assert differ.stop() == 0
    assert counts(kafka.poll(rows(1))) == {"changed": 20}


def test_a_full_redis_is_waited_for(kafka, own_redis):
    kafka.poll(rows("plain"))
    command(own_redis, "CONFIG", "SET", "maxmemory", "1")
    publish(kafka, rows("confidential"))
    differ, _ = kafka.start("diff"), kafka.start("ledger write")
    assert "maxmemory" in eventually(lambda: differ.events("stage.waiting"))[0]["reason"]
    command(own_redis, "CONFIG", "SET", "maxmemory", "0")
    await_history(kafka, "plain", "confidential")
    assert "confidential" not in differ.stderr
    assert len(differ.events("stage.waiting")) == 1


def test_a_ledger_restored_from_before_an_erasure_keeps_the_key_out(kafka, own_postgres):
    run = partial(on_server, own_postgres)

    def unfinished():
        with kafka.database() as database:
            return findings.standing(database, kafka.name, "erasure_unfinished")

    kafka.poll([{"id": 1, "name": "zebra"}, {"id": 2}])
    run("CREATE DATABASE backup TEMPLATE streams")
    kafka.poll([{"id": 1, "name": "zebra two"}, {"id": 2}])
    kafka.call("ledger erase", 1)
    run("DROP DATABASE streams WITH (FORCE)", "ALTER DATABASE backup RENAME TO streams")
    writer = kafka.start("ledger write")
    eventually(unfinished)
    assert writer.stop() == 0
    assert counts(kafka.poll()) == {"unchanged": 1, "held": 1}
    kafka.call("ledger erase", 1)
    assert not unfinished()
    assert "zebra" not in repr(kafka.ledger())
    assert kafka.results("ledger verify")[0]["erased"] == 2


def on_server(postgres, *statements):
    with psycopg.connect(postgres.url, dbname="postgres", autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize("backup_is_before", [True, False])
def test_after_a_restore_a_writer_with_least_privileges_keeps_an_erasure(
    kafka, own_postgres, backup_is_before
):
    back_up = partial(on_server, own_postgres, "CREATE DATABASE backup TEMPLATE streams")
    twice, cut = {"id": 1, "name": "zebra too"}, '{"id": 1, "name": "zebra'
    kafka.poll([{"id": 1, "name": "zebra"}, {"id": 2}, twice, cut])
    grant_on_postgres(own_postgres)
    if backup_is_before:
        back_up()
    kafka.poll([{"id": 1, "name": "zebra two"}, {"id": 2}, twice, cut])
    kafka.call("ledger erase", 1)
    if not backup_is_before:
        back_up()
    kafka.poll([{"id": 2}, {"id": 3}, "unreadable"])
    on_server(
        own_postgres,
        "DROP DATABASE streams WITH (FORCE)",
        "ALTER DATABASE backup RENAME TO streams",
    )
    log_in_as(kafka, own_postgres, "ledger_writer")
    writer = kafka.start("ledger write")
    log_in_as(kafka, own_postgres, "reader")
    eventually(lambda: len(kafka.ledger()) == 5)
    eventually(lambda: "unreadable" in kafka.call("quarantine list", status=None).stdout)
    assert writer.stop() == 0
    for words in ("quarantine list", "export", "ledger export"):
        assert "zebra" not in kafka.call(words, status=None).stdout
    assert "zebra" not in kafka.call("ledger history", 1, "--json").stdout
    assert kafka.results("ledger verify")[0]["ok"]


def test_a_ledger_restored_from_an_old_backup_is_filled_again(kafka, own_postgres):
    run = partial(on_server, own_postgres)

    def restore():
        run(
            "CREATE DATABASE restored TEMPLATE backup",
            "DROP DATABASE streams WITH (FORCE)",
            "ALTER DATABASE restored RENAME TO streams",
        )

    def contents():
        with kafka.database() as database:
            tables = ("entries", "polls", "quarantine")
            return {row for name in tables for row in database.query(f"SELECT id FROM {name}")}

    kafka.poll(rows(0))
    run("CREATE DATABASE backup TEMPLATE streams")
    kafka.poll([*rows(1), {"no": "key"}])
    whole = contents()
    restore()
    assert len(kafka.ledger()) == 20
    writer = kafka.start("ledger write")
    eventually(lambda: contents() == whole)
    assert writer.events("ledger.behind")

    restore()  # under a writer that is running, and idle
    eventually(lambda: contents() == whole)
    assert counts(kafka.poll(rows(2))) == {"changed": 20}
    await_history(kafka, 0, 1, 2)
    assert writer.stop() == 0

    run("DROP DATABASE streams WITH (FORCE)", "CREATE DATABASE streams")
    assert "restore the ledger" in complaint(kafka.call("run", "--once", status=2).stderr)
