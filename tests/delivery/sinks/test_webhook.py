"""The `webhook` sink, and through it what all sinks share."""

import json
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from delivery.sinks.driving import findings, run, serving, sink
from harness import eventually, json_lines
from sources.rig import Reply
from standardwebhooks import Webhook, WebhookVerificationError

from streams import subscribe
from streams.admin.check import check_feed
from streams.core.errors import SettingsError
from streams.delivery.sinks import runner
from streams.delivery.sinks.sql.reload import Reload
from streams.monitor.watcher import Watcher
from streams.stages.poller.poll import PollOptions
from streams.store import moves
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


@pytest.mark.parametrize("headers", [{"Content-Length": "99"}, {"Content-Encoding": "gzip"}])
def test_a_2xx_is_a_delivery_whatever_its_body(embedded, server, headers):
    server.on("/hook", Reply(b"ok", 200, headers))
    embedded.configure(hook(server, timeout="200ms"))
    assert (run(embedded, rows("a")), len(server.requests)) == ({}, 1)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_500_is_a_dead_letter_only_if_a_later_delta_is_taken(embedded, server, concurrency):
    taken, poisoned = [], "de" if concurrency == 1 else "d"

    def receiver(sent):
        key = json.loads(sent.body)["data"]["key"]["id"]
        if len(server.requests) <= 14 or key in poisoned:
            return Reply(b"", 500)
        taken.append(key)
        return TAKEN

    server.on("/hook", receiver)
    embedded.configure(hook(server, dead_letter_after=3, concurrency=concurrency))
    assert run(embedded, rows("abcdefgh")) == {}
    letters = [letter["delta"]["key"]["id"] for letter in embedded.results("dead-letters list")]
    assert (sorted(taken), letters) == (sorted({*"abcdefgh"} - {*poisoned}), [*poisoned])


def test_a_410_stops_the_sink_until_a_person_acts(embedded, server):
    server.on("/hook", Reply(b"", 410), TAKEN)
    embedded.configure(hook(server, dead_letter_after=1) + sink("clock", type="files", path="out"))
    embedded.poll(rows("a"))
    with serving(embedded):
        eventually(lambda: "sink_failing" in findings(embedded))
        embedded.poll(rows("ab"))
        eventually(lambda: any('"b"' in p.read_text() for p in embedded.folder.glob("out/*/t*")))
        assert ("has stopped" in findings(embedded)["sink_failing"].cause, seen(server)) == (
            *(True, [("a", "row.new")]),
        )
        embedded.call("replay", "--sink", "out", "--from", "start")
        eventually(lambda: len(server.requests) == 3)


def test_requests_run_side_by_side_and_each_keys_in_order(embedded, server):
    together, lock, busy, taken = threading.Barrier(4, timeout=20), threading.Lock(), set(), []

    def receiver(sent):
        delta = json.loads(sent.body)["data"]
        key = delta["key"]["id"]
        with lock:
            overlaps, _ = key in busy or len(busy) >= 4, busy.add(key)
        if delta["seq"] <= 4:
            together.wait()
        with lock:
            busy.discard(key)
            if (key, delta["version"]) == ("c", 2) and not healed:
                return Reply(b"", 422)
            taken.append((key, delta["version"], overlaps))
        return TAKEN

    healed = False
    server.on("/hook", receiver)
    embedded.configure(hook(server, concurrency=4))
    for value in range(4):
        embedded.poll(rows("abcdef", value=value))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "GIVE_UP_SECONDS", 0)
        assert ["422" in run(embedded)["out"] for _ in range(2)] == [True, True]
    healed = True
    assert run(embedded) == {}
    in_order = [(key, version, False) for key in "abcdef" for version in (1, 2, 3, 4)]
    assert sorted(taken, key=lambda one: one[0]) == in_order


def test_when_passes_the_same_deltas_to_every_reader(embedded, server):
    when = "double(after.rate) > 1.1 * double(before.rate)"
    embedded.configure(hook(server, when=when, dead_letter_after=5))
    run(embedded, rows("abcd", rate="100"))
    between = embedded.ledger()[-1].polled_at
    run(embedded, [*rows("a", rate="111"), *rows("b", rate="109"), *rows("cd", rate="")])
    assert seen(server) == [("a", "row.changed")]
    subscribed = subscribe(embedded.name, when=when, follow=False, connections=embedded.connections)
    tailed = embedded.results("tail", "--from-start", "--no-follow", "--when", when)
    net = embedded.results("changes", "--since", between, "--when", when)
    keys = [delta.key for delta in subscribed], *([one["key"] for one in x] for x in (tailed, net))
    assert keys == ([{"id": "a"}],) * 3

    assert run(embedded, [*rows("a", rate="n/a"), *rows("bcd", rate="200")]) == {}
    assert seen(server)[1:] == [("b", "row.changed")]
    assert "cannot convert" in findings(embedded)["dead_letters"].cause
    embedded.call("tail", "--from-start", "--no-follow", "--when", when, status=1)


def test_teams_failure_inside_a_200_is_one_and_its_messages_fit(embedded, server):
    server.on("/hook", Reply(b"Microsoft Teams endpoint returned HTTP error 429"), Reply(b"1"))
    embedded.configure(hook(server, format="teams", batch=1000, template="{row.note}"))
    assert run(embedded, rows(range(1000), note="é" * 12)) == {}
    assert [len(sent.body) < 28_000 for sent in server.requests] == [True, True]


def test_reprocessed_history_is_sent_only_on_request(kafka, server):
    table = sink("table", type="sql", url="sqlite:///mirror.db", table="t")
    kafka.configure("[topics]\npartitions = 1\n")
    kafka.poll(rows("a"))
    kafka.poll(rows("ab"))
    live = kafka.folder / "live.toml"
    live.write_text(kafka.file.read_text())
    again, kafka.name = kafka.file, f"{kafka.name}-again"
    kafka.configure("[topics]\npartitions = 1\n" + hook(server) + table)
    kafka.file = live
    kafka.call("reprocess", "--into", again)
    kafka.file = again
    assert (run(kafka, rows("abc")), seen(server)) == ({}, [("c", "row.new")])
    with closing(sqlite3.connect(kafka.folder / "mirror.db")) as mirror:
        assert mirror.execute("SELECT count(*) FROM t").fetchone() == (3,)
    kafka.call("replay", "--sink", "out", "--from", "start")
    assert (run(kafka), [key for key, _ in seen(server)]) == ({}, list("cabc"))


def test_sinks_wait_for_a_move_that_was_cut_short(kafka, server, monkeypatch):
    table = sink("table", type="sql", url="sqlite:///mirror.db", table="t")
    kafka.configure(hook(server) + table)
    brokers = kafka.settings
    kafka.settings = {"STREAMS_HOME": str(kafka.folder / "home")}
    run(kafka, rows("abc"))
    kafka.settings = brokers | kafka.settings
    monkeypatch.setattr(moves, "_copy_entries", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kafka.mode.move_feed(kafka.feed, "", threading.Event())
    monkeypatch.undo()
    assert ["feed move" in reason for reason in run(kafka).values()] == [True, True]
    kafka.call("feed move")
    monkeypatch.setattr(Reload, "finish", lambda *_: pytest.fail("it was loaded again"))
    assert (run(kafka, rows("abcd")), [key for key, _ in seen(server)]) == ({}, list("abcd"))
    with closing(sqlite3.connect(kafka.folder / "mirror.db")) as mirror:
        assert mirror.execute("SELECT count(*) FROM t").fetchone() == (4,)


@pytest.mark.parametrize(
    ("when", "words"),
    [("after.rat > 1", "did you mean `rate`"), ("after.rate > 1", "convert with double")],
)
def test_check_tries_when_on_rows_that_have_not_changed(embedded, server, when, words):
    embedded.poll(rows("a", rate="1"))
    embedded.configure(hook(server, when=when))
    checks = check_feed(embedded.feed, embedded.mode, [], PollOptions(), threading.Event()).checks
    assert words in str(checks[-1].error)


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


@pytest.mark.slow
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


@pytest.mark.slow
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
