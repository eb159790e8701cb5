"""Deltas as server-sent events."""

import json
import threading
from contextlib import ExitStack

from harness import eventually

from streams.admin.feed_life import begin_epoch


def rows(count, rate=1):
    return [{"id": n, "rate": rate} for n in range(count)]


def messages(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield fields
            fields = {}


def read(client, last_id=None, **query):
    """The messages up to the ledger's end."""
    headers = {"Last-Event-ID": last_id} if last_id else {}
    answer = client.get(client.api + "/events", params=query | {"follow": False}, headers=headers)
    assert answer.status_code == 200, answer.text
    return list(messages(answer.text.split("\n")[:-1]))


def ids(found):
    return [json.loads(one["data"])["id"] for one in found if "data" in one]


def test_from_any_id_the_stream_gives_each_later_delta_once(project, console, monkeypatch):
    monkeypatch.setattr("streams.web.events.DELTAS_AT_ONCE", 2)
    project.poll(rows(6))
    project.poll(rows(5, rate=2))
    client = console(project)
    whole = read(client, start="first")
    assert sorted(ids(whole)) == sorted(delta.id for delta in project.ledger())
    for number, message in enumerate(whole, 1):
        assert ids(read(client, message["id"], start="first")) == ids(whole[number:])
    assert len(ids(read(client, start="first", op="deleted"))) == 1


def test_a_client_that_left_before_its_first_delta_misses_none(embedded, console):
    embedded.configure(source='[source]\ntype = "file"\npath = "rows.json"')
    (embedded.folder / "rows.json").write_text('[{"id": 0, "rate": 1}]')
    embedded.poll()
    client = console(embedded)
    with client.stream("GET", client.api + "/events") as answer:
        stream = messages(answer.iter_lines())
        opening = next(stream)
        (embedded.folder / "rows.json").write_text('[{\n"id": 0,\r\n"rate": 1.10}]')
        assert embedded.poll()["changed"] == 1
        live = next(one for one in stream if "data" in one)
    assert "1.10}" in live["data"]
    assert ids(read(client, opening["id"])) == ids([live]) == [embedded.ledger()[-1].id]


def test_an_id_holds_across_a_move(kafka, console):
    servers, kafka.settings = kafka.settings, {"STREAMS_HOME": kafka.settings["STREAMS_HOME"]}
    kafka.poll(rows(2))
    first = read(console(kafka), start="first")[1]["id"]
    kafka.settings = servers
    kafka.mode.move_feed(kafka.feed, "it has grown", threading.Event())
    kafka.poll(rows(2, rate=2))
    found = [json.loads(one["data"]) for one in read(console(kafka), first) if "data" in one]
    assert [(one["epoch"], one["version"]) for one in found] == [(1, 1), (2, 2), (2, 2)]


def test_a_foreign_id_is_refused_and_a_new_epoch_ends_the_stream(embedded, console):
    embedded.poll(rows(2))
    client = console(embedded)
    first = read(client, start="first")[1]["id"]
    for change in ({"history": "x"}, {"seqs": [9]}, {"seqs": []}, {"last_id": "x"}, {"epoch": 5}):
        headers = {"Last-Event-ID": json.dumps(json.loads(first) | change)}
        assert client.get(client.api + "/events", headers=headers).status_code in (400, 409), change
    assert client.get(client.api + "/events", headers={"Last-Event-ID": "now"}).status_code == 400
    begin_epoch(embedded.feed, embedded.mode, force=False)
    _, last_delta, end = read(client, first)
    assert json.loads(last_delta["data"])["seq"] == 2
    assert end["event"] == "error"
    assert "afresh in epoch 2" in end["data"]


def test_open_streams_are_limited_and_one_that_closes_makes_room(embedded, console, monkeypatch):
    monkeypatch.setattr("streams.web.events.STREAMS_MAX", 2)
    embedded.poll(rows(1))
    client = console(embedded)
    with ExitStack() as stack:
        opened = [stack.enter_context(client.stream("GET", client.api + "/events")) for _ in "abc"]
        assert [one.status_code for one in opened] == [200, 200, 503]
        assert client.get(client.pages).status_code == 200
    eventually(lambda: client.get(client.api + "/changes.csv").status_code == 200)
