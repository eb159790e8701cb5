"""The `webhook` sink, and through it what all sinks share."""

import json
import threading
import time

import pytest
from delivery.sinks.driving import findings, run, sink
from harness import eventually, json_lines
from sources.rig import Reply
from standardwebhooks import Webhook, WebhookVerificationError

from streams.admin.check import check_feed
from streams.core.errors import SettingsError
from streams.monitor.watcher import Watcher
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import decisions
from streams.store.tables import dead_letters

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
OTHER_SECRET = "whsec_" + "QUJD" * 8
TAKEN = Reply(b"", 204)


def hook(server, **settings):
    server.script.setdefault("/hook", [TAKEN])
    return sink(**{"type": "webhook", "url": f"{server.url}/hook", "secret": SECRET} | settings)


def events(server, secret=SECRET):
    return [Webhook(secret).verify(sent.body, dict(sent.headers)) for sent in server.requests]


def seen(server):
    return [(event["data"]["key"]["id"], event["type"]) for event in events(server)]


def refusing(key, status=422):
    return lambda sent: Reply(b"", status) if f'"id":"{key}"'.encode() in sent.body else TAKEN


def rows(keys, **fields):
    return [{"id": key, **fields} for key in keys]


def test_each_delta_is_signed_and_is_what_tail_prints(embedded, server):
    embedded.configure(hook(server, secret=f"{SECRET} {OTHER_SECRET}"))
    run(embedded, ['{"id": "é", "rate": 1.10}', {"id": 2}])
    assert run(embedded, [{"id": "é", "rate": 2}]) == {}
    printed = embedded.results("tail", "--from-start", "--no-follow")
    expected = [{"type": f"row.{d['op']}", "timestamp": d["polled_at"], "data": d} for d in printed]
    assert events(server) == events(server, OTHER_SECRET) == expected
    assert [sent.headers["webhook-id"] for sent in server.requests] == [d["id"] for d in printed]
    assert b"1.10" in server.requests[0].body
    with pytest.raises(WebhookVerificationError):
        events(server, "whsec_AAAA")


def test_a_failure_is_tried_again_in_order_and_no_sooner_than_asked(embedded, server):
    times = []

    def timed(reply):
        return lambda _: times.append(time.monotonic()) or reply

    server.on("/hook", Reply(b"", 500), timed(Reply(b"", 429, {"Retry-After": "1"})), timed(TAKEN))
    embedded.configure(hook(server))
    assert run(embedded, rows("ab")) == {}
    assert [key for key, _ in seen(server)] == list("aaab")
    assert times[1] - times[0] >= 1


def test_a_redirect_is_no_delivery(embedded, server, impatient):
    server.on("/hook", Reply(b"", 302, {"Location": "/login"}))
    server.on("/login", TAKEN)
    embedded.configure(hook(server, dead_letter_after=1))
    assert "302" in run(embedded, rows("a"))["out"]
    assert server.targets == ["/hook"]


def test_filters_and_starting_now(embedded, server):
    embedded.poll(rows("ab", rate={"net": 1}, note=1))
    embedded.configure(hook(server, start="now", ops=["changed", "deleted"], fields=["rate"]))
    run(embedded, rows("abc", rate={"net": 2}, note=1))
    run(embedded, rows("ab", rate={"net": 2}, note=2))
    assert seen(server) == [("a", "row.changed"), ("b", "row.changed"), ("c", "row.deleted")]
    assert Watcher(embedded.feed, embedded.mode).look().groups[0].messages == 0


def test_a_refused_batch_is_halved_until_one_delta_is_a_dead_letter(embedded, server):
    server.on("/hook", refusing("c"))
    embedded.configure(hook(server, batch=4, dead_letter_after=2))
    assert run(embedded, rows("abcde")) == {}
    batches = ["".join(one["data"]["key"]["id"] for one in e["data"]) for e in events(server)]
    assert (batches[0], batches.count("c")) == ("abcd", 2)
    assert "".join(keys for keys in batches if "c" not in keys) == "abde"

    [letter] = embedded.results("dead-letters list")
    assert (letter["delta"]["after"], "422" in letter["reason"]) == ({"id": "c"}, True)
    assert embedded.results("dead-letters resend", "--sink", "out", status=3)[0]["refused"] == 1
    server.on("/hook", TAKEN)
    assert embedded.results("dead-letters resend", "--sink", "out")[0]["delivered"] == 1
    assert events(server)[-1]["data"][0]["data"] == letter["delta"]
    assert findings(embedded) == {}


def test_an_outage_makes_no_dead_letter_and_refusals_only_so_many(
    embedded, server, impatient, monkeypatch
):
    monkeypatch.setattr(dead_letters, "LETTERS_MAX", 2)
    server.on("/hook", Reply(b"", 503))
    embedded.configure(hook(server, dead_letter_after=1))
    run(embedded, rows("abcd"))
    assert "dead_letters" not in findings(embedded)
    server.on("/hook", Reply(b"", 400))
    run(embedded)
    assert "2 dead letters" in findings(embedded)["dead_letters"].message
    assert "is full" in findings(embedded)["sink_failing"].cause


def test_run_once_names_the_sink_that_is_behind_and_serves_the_others(embedded, server):
    server.on("/T0KEN-in-path", Reply(b"", 503, {"Retry-After": "3600"}))
    embedded.settings["HOOK"] = f"{server.url}/T0KEN-in-path"
    broken = sink("down", type="webhook", url="${HOOK}") + sink(
        "unset", type="webhook", url="${NO}"
    )
    embedded.configure(broken + hook(server))
    embedded.write(rows("a"))
    done = embedded.call("run", "--once", "--json", status=3)
    assert json_lines(done.stdout)[0]["new"] == 1
    assert ("sink down has not" in done.stderr, "sink unset has not" in done.stderr) == (True, True)
    assert ("sink out" in done.stderr, "/hook" in server.targets) == (False, True)
    status = embedded.call("status", "--json", status=3).stdout
    lags = {group["group"]: group["lag_messages"] for group in json.loads(status)["groups"]}
    assert lags == {"down": 1, "unset": 1, "out": 0}
    assert "T0KEN" not in done.stderr + status


def test_a_running_sink_waits_at_a_poison_delta_until_it_is_skipped(project, server):
    server.on("/hook", refusing("b"))
    project.configure("[topics]\npartitions = 1\n" + hook(server), top='every = "200ms"')
    project.write(rows("abc"))
    service = project.start("run")
    eventually(lambda: service.events("sink.waiting"))
    project.write(rows("abcd"))
    eventually(lambda: len(project.ledger()) == 4)
    assert {key for key, _ in seen(server)} == set("ab")

    [done] = project.results("subscriber skip", "--group", "out", "--reason", "bad row")
    assert done["skipped"]["key"] == {"id": "b"}
    eventually(lambda: seen(server)[-1][0] == "d")
    with project.database() as database:
        assert decisions.latest(database, project.name, "subscriber.skipped", "out")

    server.requests.clear()
    server.on("/hook", TAKEN)
    project.call("replay", "--group", "out", "--from", "start")
    eventually(lambda: [key for key, _ in seen(server)] == list("abcd"))
    assert service.stop() == 0


def test_the_old_epoch_is_finished_before_the_new(embedded, server):
    embedded.configure(hook(server))
    run(embedded, rows("a"))
    embedded.poll(rows("ab"))
    with embedded.database() as database:
        embedded.mode.begin_epoch(embedded.feed, embedded.epoch(), database, force=True)
    assert run(embedded, rows("c")) == {}
    assert [key for key, _ in seen(server)] == list("abc")


def test_in_a_chat_message_a_row_stays_text(embedded, server):
    template = "{{{op}}} {key.id}: {after.note}"
    teams = hook(server, name="teams", format="teams", template=template)
    embedded.configure(hook(server, template=template) + teams)
    run(embedded, rows("a", note="<!channel> [x](y) & {op}\nforged"))
    slack, card = sorted(events(server), key=lambda body: "attachments" in body)
    assert slack["text"] == "{new} a: &lt;!channel&gt; [x](y) &amp; {op} forged"
    assert slack["mrkdwn"] is False
    [block] = card["attachments"][0]["content"]["body"]
    text = "{new} a: <!channel> [x](y) & {op} forged"
    assert block["inlines"] == [{"type": "TextRun", "text": text}]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"secret": "whsec_not base64!"}, "whsec_ and then base64"),
        ({"template": "{after.__class__} {nope}"}, "unknown placeholder {nope}"),
    ],
)
def test_a_sink_that_cannot_be_made_says_why(embedded, server, settings, words):
    embedded.configure(hook(server, **settings))
    assert words in run(embedded, rows("a"))["out"]
    assert words in findings(embedded)["sink_failing"].cause
    checks = check_feed(embedded.feed, embedded.mode, [], PollOptions(), threading.Event()).checks
    assert words in str(checks[-1].error)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ('[sink]\nname = "a"', "two brackets"),
        (sink(type="web"), '"webhook"'),
        (sink(type="webhook"), "`url` is missing in [[sink]] number 1"),
        (sink(type="webhook", url="x", secrets="x"), "did you mean `secret`"),
        (sink(type="webhook", url="x", table="x"), "the settings here are"),
        (sink(type="webhook", url="x", ops=["update"]), '"changed"'),
        (sink(type="webhook", url="x") * 2, "two sinks have the name 'out'"),
        (sink(type="sql", url="x", table="t", types={"a": "money"}), '"decimal"'),
        (sink(type="files", path="x", format="ledger", ops=["new"]), "must be whole"),
    ],
)
def test_a_mistake_in_the_feed_file_is_explained(embedded, tables, words):
    embedded.configure(tables)
    with pytest.raises(SettingsError) as refusal:
        _ = embedded.feed
    assert words in str(refusal.value)
