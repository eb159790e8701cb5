"""`send = "findings"`."""

import json

import pytest
from delivery.sinks.driving import run, serving, sink
from harness import eventually
from sources.rig import Reply

from streams.core.errors import Unavailable
from streams.runtime import announcer
from streams.store.tables.sink_states import load


def declare(project, server, top="", **settings):
    server.script.setdefault("/hook", [Reply(b"", 204)])
    hook = sink(type="webhook", url=f"{server.url}/hook", send="findings", **settings)
    project.configure(hook, top=top)


def told(server):
    events = [json.loads(sent.body) for sent in server.requests]
    return [(event["type"], event["data"].get("code")) for event in events]


def people(count=20, **more):
    return [{"id": number, "name": f"secret{number}", **more} for number in range(count)]


@pytest.mark.slow
def test_a_finding_is_told_once_as_it_begins_and_once_as_it_ends(project, server):
    declare(project, server)
    assert (run(project, people()), told(server)) == ({}, [])
    for _ in range(2):
        project.write([{"id": number} for number in range(20)])
        project.call("run", "--once", status=3)
    assert told(server) == [("finding.opened", "changes_held_back")]
    assert "streams breaker show" in json.loads(server.requests[0].body)["data"]["next"]
    for _ in range(2):
        assert run(project, people(phone="secret")) == {}
    later = [event for event in told(server)[1:] if event[1] != "change_storm"]
    assert later == [("finding.closed", "changes_held_back"), ("columns.changed", None)]
    assert not any(b"secret" in sent.body for sent in server.requests)
    assert project.results("status")[0]["findings"] == []


@pytest.mark.slow
def test_what_a_receiver_missed_comes_later_in_order_under_its_id(embedded, server, impatient):
    server.on("/hook", Reply(b"", 503), Reply(b"", 503), Reply(b"", 204))
    declare(embedded, server)
    run(embedded, people())
    (embedded.folder / "rows.jsonl").unlink()
    embedded.call("run", "--once", status=1)
    run(embedded, people())
    assert run(embedded) == {}
    assert told(server) == [("finding.opened", "poll_failed")] * 3 + [
        ("finding.closed", "poll_failed")
    ]
    assert len({sent.headers["webhook-id"] for sent in server.requests}) == 2


def test_a_service_tells_a_chat_of_a_stalled_feed(embedded, server, monkeypatch):
    monkeypatch.setattr(announcer, "LOOK_SECONDS", (0.01, 0.01))
    monkeypatch.setenv("STREAMS_CONSOLE_URL", "https://console.example/")
    declare(embedded, server, top='every = "100ms"', format="slack")
    embedded.poll(people())
    with serving(embedded):
        eventually(lambda: server.requests)
    [sent] = server.requests
    message, cause, step, link = json.loads(sent.body)["text"].splitlines()
    assert (message.startswith(f"{embedded.name}: no poll has finished"), cause[:6]) == (
        *(True, "Cause:"),
    )
    assert (step[:17], link) == (
        "Next: streams run",
        f"https://console.example/feeds/{embedded.name}",
    )


def test_a_service_tells_that_the_ledger_is_down_and_that_it_is_back(embedded, server, monkeypatch):
    def refuse(*_):
        raise Unavailable("the disk does not answer")

    monkeypatch.setattr(announcer, "LOOK_SECONDS", (0.01, 0.01))
    declare(embedded, server)
    embedded.poll(people())
    with serving(embedded), embedded.database() as database:
        eventually(lambda: (state := load(database, embedded.name, "out")) and state.announced)
        with monkeypatch.context() as outage:
            outage.setattr(type(database), "query", refuse)
            eventually(lambda: server.requests)
        eventually(lambda: len(server.requests) == 2)
    assert told(server) == [("finding.opened", "server_down"), ("finding.closed", "server_down")]
