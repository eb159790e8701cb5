"""`export`, `tail` and `replay`."""

import csv
import io
import json
import shutil
import threading

from delivery.sinks.driving import run, sink
from delivery.subscribers.reading import expire, ids, rows, subscribe
from harness import eventually, json_lines

import streams
from streams.admin.subscribers import replay
from streams.core.protocol.position import ReaderPosition
from streams.queries.history import whole_history


def by_id(found):
    return sorted(found, key=lambda row: row["id"])


def test_an_export_and_what_follows_it_add_up_to_the_source(project):
    project.poll(rows(30))
    project.poll(then := [*rows(10, value=1), *rows(27)[10:]])
    as_of = max(delta.polled_at for delta in project.ledger())
    project.poll(now := rows(33, value=2)[2:])
    assert by_id(json_lines(project.call("export").stdout)) == now
    old = json_lines(project.call("export", "--as-of", as_of, "--position", "at.json").stdout)
    assert by_id(old) == then
    table = {row["id"]: row for row in old}
    for delta in subscribe(project, start=(project.folder / "at.json").read_text()):
        assert table.pop(int(delta.key["id"]), None) == delta.before
        if delta.after:
            table[delta.after["id"]] = delta.after
    assert by_id(table.values()) == now


def test_csv_keeps_formulas_as_text_and_numbers_as_they_were(embedded):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =1", "-5", 'a,"b"\nc', "é"]
    lines = [{"id": n, "=name": text} for n, text in enumerate(texts)]
    embedded.poll([*lines, '{"id": 99, "n": -1.10, "list": [1,2], "none": null}'])
    header, *table = csv.reader(io.StringIO(embedded.call("export", "--format", "csv").stdout))
    assert header == ["id", "'=name", "n", "list", "none"]
    assert [row[1] for row in table[:-1]] == [*(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert table[-1] == ["99", "", "-1.10", "[1,2]", ""]


def test_an_export_tells_scopes_apart(embedded):
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"'
    embedded.configure('[scopes]\nlist = ["a", "b"]', source=source)
    for scope in "ab":
        embedded.write([{"id": 1}], f"{scope}.jsonl")
    embedded.poll()
    found = json_lines(embedded.call("export").stdout)
    assert sorted((row["_scope"], row["id"]) for row in found) == [("a", 1), ("b", 1)]


def test_tail_filters_and_follows(project):
    project.configure(key=("id", "kind"))
    project.poll([{"id": n, "kind": kind, "value": 0} for n in (1, 2) for kind in "ab"])
    project.poll([{"id": 1, "kind": kind, "value": 1} for kind in "ab"])
    since = max(delta.polled_at for delta in project.ledger())

    def tail(*flags):
        found = project.results("tail", "--no-follow", *flags)
        return sorted((*delta["key"].values(), delta["op"]) for delta in found)

    assert tail("--since", since, "--key", "kind=a") == [
        ("1", "a", "changed"),
        ("2", "a", "deleted"),
    ]
    assert tail("--from-start", "--key", 2, "--key", "b", "--op", "new") == [("2", "b", "new")]
    assert tail() == []
    running = project.start("tail", "--since", since, "--json")
    project.poll([{"id": 1, "kind": kind, "value": 2} for kind in "ab"])
    eventually(lambda: running.stdout.count("\n") == 6)
    assert running.stop() == 0


def test_wrong_usage_is_one_line(embedded):
    embedded.poll(rows(1))
    for words, flags, message in [
        ("tail", ["--since", "teatime"], "is not a time"),
        ("tail", ["--from-start", "--key", 1, "--key", 2], "one value for each key field"),
        ("export", ["--epoch", 2], "no epoch 2"),
        ("replay", ["--group", "typo", "--from", "start"], "no subscriber named typo"),
        ("relay", ["--format", "debezium", "--topic", "out"], "needs a broker"),
        ("reprocess", ["--dry-run"], "needs a broker"),
    ]:
        assert message in json.loads(embedded.call(words, *flags, status=2).stderr)["reason"]


def test_replay_gives_the_deltas_again_even_after_retention(project):
    project.poll(rows(8))
    project.poll(rows(8, value=1))
    group, ledger = project.name, project.ledger()
    since = max(delta.polled_at for delta in ledger)
    with subscribe(project, group=group) as running:
        loop = iter(running)
        next(loop)
        refusal = project.call("replay", "--group", group, "--from", "start", status=1)
        assert "is running" in refusal.stderr
        list(loop)

    [plan] = project.results("replay", "--group", group, "--from", "start", "--dry-run")
    assert plan["deltas"] == 16
    assert list(subscribe(project, group=group)) == []
    project.call("replay", "--group", group, "--from", since)
    assert ids(subscribe(project, group=group)) == ids(d for d in ledger if d.op == "changed")
    if not project.connections.embedded:
        expire(project)
    project.call("replay", "--group", group, "--from", "start")
    assert ids(subscribe(project, group=group)) == ids(ledger)


def test_replay_to_is_kept_until_it_is_reached():
    position = ReaderPosition.first(1, 9).rewound(5).advanced(6).rewound(2)
    assert position.text == '{"format":1,"epoch":1,"seq":2,"replay_to":9}'
    assert position.advanced(8).replay_to == 9
    assert position.advanced(9).text == '{"format":1,"epoch":1,"seq":9}'
    assert position.rewound(4) == position


def test_a_replay_and_last_seen_reach_back_across_a_move(kafka):
    def read():
        given = streams.subscribe(
            kafka.name, group=kafka.name, follow=False, connections=kafka.connections
        )
        return [(delta.epoch, delta.version) for delta in given]

    servers, kafka.settings = kafka.settings, {"STREAMS_HOME": kafka.settings["STREAMS_HOME"]}
    kafka.configure(sink(type="files", path="out") + "[topics]\npartitions = 2")
    run(kafka, [{"id": "a", "rate": 1}, {"id": "b"}], at="2026-03-01T00:00:00.000000Z")
    run(kafka, [{"id": "a", "rate": 2}, {"id": "b"}])
    kafka.settings = servers
    kafka.mode.move_feed(kafka.feed, "", threading.Event())
    run(kafka, [{"id": "a", "rate": 3}, {"id": "b"}])
    assert len(read()) == 4
    shutil.rmtree(kafka.folder / "out")
    for name in (kafka.name, "out"):
        moves = replay(kafka.feed, name, "2026-03-02T00:00:00.000000Z", kafka.mode, dry_run=False)
        assert sum(move.from_seq - move.to_seq for move in moves) == 2
    assert (read(), read()) == ([(1, 2), (2, 3)], [])
    assert (run(kafka), len(list(kafka.folder.glob("out/*/*")))) == ({}, 2)
    with kafka.database() as database:
        (version,) = whole_history(database, kafka.epoch(), "", {"id": "b"})
    assert version.last_seen_at == kafka.ledger()[0].polled_at
