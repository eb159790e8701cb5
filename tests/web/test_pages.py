"""What the pages say: the net view, keys and fields as typed, pauses, and each action's notice."""

import csv
import html
import io
import re
import shlex
import threading

import forked
import pytest
from harness import eventually
from sources.rig import Reply

from streams.admin.feed_life import begin_epoch
from streams.queries import net_changes
from streams.runtime.pipeline import run_once
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import decisions

MARCH = "2026-03-0{}T{:02}:00:00.000000Z".format
SCOPED = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n[scopes]\nlist = ["a", "b"]\n'


def rows(count, **fields):
    return [{"id": n, "rate": 1, "state": "open"} | fields for n in range(count)]


def words(answer):
    """A page's text."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())


def follow(client, page, name):
    """Get what the link with these words leads to."""
    [href] = re.findall(rf'href="([^"]*)"[^>]*>{name}', page.text)
    return client.get(page.url.join(html.unescape(href)))


def submit(client, page, button, action=None, **typed):
    """Post the form that has this button, with what it holds, and get the page that follows."""
    form = next(one for one in re.findall(r"<form.*?</form>", page.text, re.S) if button in one)
    held = re.findall(r'name="(\w+)" value="([^"]*)"(?:>| checked)', form)
    target = action or re.search(r'action="([^"]*)"', form)[1]
    data = {name: html.unescape(value) for name, value in held} | typed
    return client.post(page.url.join(target), data=data, follow_redirects=True)


def test_the_net_view_counts_pages_and_downloads_what_the_command_gives(
    project, console, monkeypatch
):
    monkeypatch.setattr("streams.web.pages._CHANGES", 2)
    first = rows(30)
    project.poll(first, at=MARCH(1, 0))
    project.poll([*rows(3, rate=2), *first[3:], {"id": "brief"}], at=MARCH(2, 0))
    last = [*rows(2, rate=3), first[2], first[3] | {"state": "shut"}, *first[5:], {"id": "x"}]
    project.poll(last, at=MARCH(3, 17))
    project.poll(rows(30, rate=9), at=MARCH(4, 0))
    client, span = console(project), {"since": "2026-03-01", "until": "2026-03-03"}

    net = client.get(client.api + "/net", params=span).json()
    assert (net["new"], net["changed"], net["deleted"], net["progress"]) == (1, 3, 1, 1)
    assert net["fields"] == [{"field": "rate", "changes": 2}, {"field": "state", "changes": 1}]
    flags = "--since", net["since"], "--until", net["until"]
    assert net["items"] == project.results("changes", *flags)

    page = client.get(client.pages + "/net", params=span)
    assert "5 rows differ" in words(page)
    assert "Rows 3 to 4 of 5" in words(follow(client, page, "More rows"))
    assert "5 rows differ" in words(follow(client, page, "Link to share"))
    downloaded = follow(client, page, "Download CSV").content.decode("utf-8-sig")
    printed = project.call("changes", *flags, "--format", "csv").stdout
    assert downloaded.splitlines() == printed.splitlines()
    steps = follow(client, page, "See every step")
    assert "2026-03-01 00:00" not in words(steps)
    assert MARCH(1, 0) not in follow(client, steps, "Download CSV").text


def test_the_net_view_says_what_its_filters_and_the_first_poll_do_to_its_counts(project, console):
    project.configure(source=SCOPED)
    for day, some in ((2, rows(3)), (3, rows(4, rate=2))):
        for scope in "ab":
            project.write(some, f"{scope}.jsonl")
        project.poll(at=MARCH(day, 0))
    client = console(project)

    def net(query):
        return client.get(f"{client.pages}/net?since=2026-03-0{query}")

    assert "history begins at 2026-03-02 00:00:00" in words(net("1"))
    assert "history begins" not in words(net("2"))
    changed = net("2&op=changed")
    assert "New left out Changed 6 Deleted left out" in words(changed)
    assert 'name="since" value="2026-03-02"' in follow(client, changed, "Show every kind").text
    nothing = net("2&part=01")
    assert "No row that passes the filters differs" in words(nothing)
    near = words(follow(client, nothing, "look for near ones"))
    assert all(key in near for key in ("a 1", "b 1"))
    assert "4 rows differ" in words(net("2&scope=a"))
    for wrong in (net("2&scope=A"), client.get(client.api + "/changes?scope=A")):
        assert (wrong.status_code, "did you mean 'a'?" in words(wrong)) == (400, True)


def test_a_long_count_shows_its_progress_and_a_late_poll_is_counted(embedded, console, monkeypatch):
    embedded.poll(rows(4), at=MARCH(1, 1))
    client, go, net_of = console(embedded), threading.Event(), net_changes.net_of

    def slowly(*given):
        for index, change in enumerate(net_of(*given)):
            assert index != 3 or go.wait(60)
            yield change

    def ask():
        return client.get(client.pages + "/net?since=2026-03-01&until=2026-03-09")

    with monkeypatch.context() as patch:
        patch.setattr(net_changes, "net_of", slowly)
        patch.setattr("streams.web.answers.NET_WAIT_SECONDS", 0.01)
        page = eventually(lambda: "Counting: 50%" in (answer := ask()).text and answer)
        go.set()
    assert "So far, 3 rows differ" in words(page)
    assert "4 rows differ" in words(ask())
    embedded.poll(rows(5), at=MARCH(2, 1))
    assert "5 rows differ" in words(ask())
    assert "ask for the first page" in words(follow(client, page, "More rows"))


def test_several_fields_filter_and_lead_and_a_mistyped_one_is_named(embedded, console):
    wide = {f"a{n}": 0 for n in range(8)}
    embedded.poll(rows(3, **wide))
    every, one, other = rows(3, **wide)
    embedded.poll([every | dict.fromkeys(wide, 1) | {"state": "shut"}, one | {"rate": 2}, other])
    client = console(embedded)
    page = client.get(client.pages + "/changes?field=rate&field=state&op=changed")
    assert {"state open → shut", "rate 1 → 2"} <= set(re.findall(r"\w+ \w+ → \w+", words(page)))
    assert 'name="field" value="a7"' in page.text
    text = client.get(client.api + "/changes.csv?field=rate&field=state").text
    assert {line["field"] for line in csv.DictReader(io.StringIO(text))} == {"rate", "state"}
    for path in (client.pages + "/changes", client.pages + "/net", client.api + "/net.csv"):
        wrong = client.get(path, params={"field": "Rates", "since": "1d", "part": "7"})
        assert (wrong.status_code, "did you mean 'rate'?" in words(wrong)) == (400, True)
    wrong = client.get(client.pages + "/changes?since=yesterdy&part=7&field=rate").text
    form = wrong.partition('role="search"')[2].partition("</form>")[0]
    assert all(text in form for text in ('"yesterdy"', '"7"', '"rate" checked', "is not a time"))


def test_a_nested_field_has_one_name_in_the_csv_whether_its_row_came_or_changed(embedded, console):
    embedded.poll(rows(1, place={"city": "Lutz", "zip": 1, "more": {}}))
    embedded.poll(rows(1, place={"city": "Tampa", "zip": 2, "more": {}}))
    client = console(embedded)

    def lines(query):
        text = client.get(f"{client.api}/changes.csv{query}").text
        return [(line["field"], line["after"]) for line in csv.DictReader(io.StringIO(text))]

    assert lines("?field=place.city") == [("place.city", "Tampa"), ("place.city", "Lutz")]
    assert ("place.more", "{}") in lines("")


def test_scopes_that_were_backfilled_in_turn_are_listed_by_time(project, console, monkeypatch):
    monkeypatch.setattr("streams.store.ledger.blocks.BLOCK_ENTRIES", 4)
    monkeypatch.setattr("streams.queries.changes.BLOCKS_A_PAGE", 0)
    project.configure("[topics]\npartitions = 1", source=SCOPED)
    for scope, days in (("a", (1, 3, 6)), ("b", (2, 4, 5))):
        for day in days:
            project.write(rows(3, rate=day), f"{scope}.jsonl")
            options = PollOptions(at=MARCH(day, 0))
            run_once(project.feed, project.mode, options, threading.Event(), only_scope=scope)
    client = console(project)
    for path, each in (("/changes", 3), ("/polls", 1)):
        for limit in (1, 4, 50):
            times, cursor = [], ""
            while cursor is not None:
                page = client.get(client.api + path, params={"limit": limit, "cursor": cursor})
                times += [one["polled_at"] for one in page.json()["items"]]
                cursor = page.json()["next"]
            assert times == [MARCH(day, 0) for day in range(6, 0, -1) for _ in range(each)]


def test_a_key_as_shown_or_typed_finds_its_row_or_near_ones(project, console):
    stored = ["東京\u3000本店", "Jose\u0301", "a\u00a0b", "two\nlines", "ref=5", "5", "Привет", ""]
    project.configure(key=("ref", "n"))
    project.poll([{"ref": ref, "n": 1} for ref in stored])
    client = console(project)
    listed = client.get(client.pages + "/changes")
    assert "\\u" not in listed.text
    assert all(ref in listed.text for ref in stored)
    for ref in stored:
        assert (
            client.get(client.api + "/row", params={"part": [ref, 1]}).json()["key"]["ref"] == ref
        )
    links = re.findall(r'class="key" href="([^"]*)"', listed.text)
    assert len(set(links)) == len(stored)
    for link in links:
        assert "Timeline of" in client.get(listed.url.join(html.unescape(link))).text
    typed = ["東京 本店", "JOSÉ", " a b ", "two lines", "REF=5", "5 ", "привет"]
    for text, ref in [*zip(typed, stored, strict=False), ("ref5", "ref=5"), ("005", "5")]:
        near = client.get(client.api + "/keys", params={"part": [text, 1]}).json()
        assert [one["key"]["ref"] for one in near["items"]] == [ref]
    assert "These are near it" in client.get(client.pages + "/row?part=jos%C3%A9&part=").text
    assert "No key is near it" in client.get(client.pages + "/row?part=nobody&part=1").text


def test_a_time_before_a_new_epoch_is_answered_from_the_earlier_one(embedded, console):
    embedded.poll(rows(2, rate=111), at=MARCH(1, 0))
    begin_epoch(embedded.feed, embedded.mode, force=False)
    embedded.poll(rows(1, rate=222))
    client = console(embedded)
    then = client.get(client.pages + "/row?part=0&as_of=2026-03-02")
    assert "This is from epoch 1" in words(then)
    assert "rate 111" in words(then)
    assert "rate 222" in words(client.get(client.pages + "/row?part=0"))
    for path in ("/row?part=1", "/net?since=2026-02-01", "/changes"):
        earlier = follow(client, client.get(client.pages + path), "Look in epoch 1")
        assert "rate 111" in words(earlier)


def test_a_paused_feed_whose_source_fails_says_both_and_each_pause_ends_alone(embedded, console):
    embedded.configure(source=SCOPED)
    embedded.write(rows(1), "a.jsonl")
    embedded.poll()
    client = console(embedded)
    page = submit(client, client.get(client.pages), "Pause polling", scope="b", reason="no file")
    assert "Scope b is paused" in words(page)
    page = submit(client, page, "Pause polling", scope="z", reason="a slip")
    assert all(text in page.text for text in ("has no scope", 'value="a slip"', 'value="z"'))
    page = submit(client, page, "Pause polling", reason="migration")
    for text in (
        "Paused, and failing",
        "Source 1 failing",
        "Failed: 1 poll",
        "no file",
        "migration",
    ):
        assert text in words(page)
    assert all(text in words(client.get("/")) for text in ("and failing", "Scope b was paused"))
    assert "1 of 1 needs attention" in words(client.get("/"))
    after = submit(client, page, "Resume")
    assert "polled when it is due, but for 1 paused scope" in words(after)
    assert "There was no such pause" in words(submit(client, page, "Resume"))
    assert [one["scope"] for one in client.get(client.api).json()["pauses"]] == ["b"]


def test_each_approval_says_beside_its_button_what_happened(embedded, console):
    def poll(count):
        for scope in "ab":
            embedded.write(rows(count), f"{scope}.jsonl")
        embedded.poll()

    def notice(page):
        forms = re.findall(r"<form id=.*?</form>", page.text, re.S)
        return next(html.unescape(form) for form in forms if 'id="done"' in form)

    embedded.configure(source=SCOPED)
    poll(40)
    poll(20)
    client = console(embedded)
    stale = client.get(client.pages + "/review")
    assert "Review 2" in words(stale)
    poll(19)
    page = submit(client, stale, "Approve 20", reason="closed")
    assert all(text in notice(page) for text in ("Nothing was approved", '"closed"', "Approve 21"))

    client.cookies.clear()
    asked = submit(client, page, "Approve 21", reason="the wing closed")
    page = submit(client, asked, "Sign in", token=client.access.own_token)
    assert all(text in notice(page) for text in ("signed out", '"the wing closed"'))
    approved = submit(client, page, "Approve 21", reason="the wing closed")
    assert "Approved 21 deletes in a" in notice(approved)
    assert "Review 1" in words(approved)
    assert "The approval is withdrawn" in notice(submit(client, approved, "Withdraw"))
    poll(40)
    assert "Nothing was approved" in words(submit(client, page, "Approve 21", reason="late"))


@pytest.mark.slow
def test_a_stuck_webhook_is_skipped_resent_and_dropped_from_review(embedded, console, server):
    sink = f'[[sink]]\nname = "hook"\ntype = "webhook"\nurl = "{server.url}/hook"\n'
    embedded.configure(sink)
    embedded.poll(rows(1, state="odd"))
    server.on("/hook", Reply(b"no such room", 422))
    embedded.call("sink", "--once", status=None)
    client = console(embedded)
    page = client.get(client.pages + "/review")
    for text in ("is stuck at one change", "422", "state odd"):
        assert text in words(page)
    assert "hook Stuck" in words(client.get(client.pages))
    page = submit(client, page, "Skip this change", reason="it is a test")
    assert all(text in words(page) for text in ("skips the change", "422"))
    page = submit(client, page, "Resend", client.pages + "/sinks/resend")
    assert all(text in words(page) for text in ("send 1 dead letter again", "To be resent"))
    assert "give a reason" in words(submit(client, page, "Drop the chosen"))
    page = submit(client, page, "Drop the chosen", reason="entered by hand")
    assert all(text in words(page) for text in ("Dropped 1 dead letter", "Nothing waits"))
    with embedded.database() as database:
        said = [one.statement.by for one in decisions.listed(database, embedded.name)][-3:]
    assert all(name.endswith("(console)") for name in said)


def test_a_cursor_feeds_quarantined_row_is_dismissed(embedded, console):
    embedded.configure('[cursor]\norder = "n"')
    embedded.poll([{"id": 1, "n": 1}, {"n": 2}])
    client = console(embedded)
    page = client.get(client.pages + "/review")
    [item] = re.findall(r'name="item" value="(\w+)"', page.text)
    refused = submit(client, page, "Dismiss the chosen", item=item, reason=" ")
    page = submit(client, refused, "Dismiss the chosen", reason="a test record")
    assert all(text in words(page) for text in ("Dismissed 1 row", "Nothing waits"))


@pytest.mark.slow
def test_every_command_that_a_page_shows_runs_as_it_stands(embedded, console, server):
    sink = f'[[sink]]\nname = "hook"\ntype = "webhook"\nurl = "{server.url}/hook"\n'
    server.on("/hook", Reply(status=422))
    embedded.configure(f"[changes]\nmax_fraction = 0.5\n{sink}", source=SCOPED)
    for a, b in [(rows(40), rows(40)), ([*rows(20), {"rate": 1}], rows(40, rate=2))]:
        embedded.write(a, "a.jsonl")
        embedded.write(b, "b.jsonl")
        embedded.poll()
    embedded.call("sink", "--once", status=None)
    client = console(embedded)
    pages = [client.get(path).text for path in ("/", client.pages, client.pages + "/review")]
    commands = set(re.findall(r"<code>streams (.*?)</code>", html.unescape("".join(pages))))
    assert commands
    for command in commands:
        arguments = shlex.split(command, comments=True)
        once = ["--once"] * (arguments[0] in ("run", "sink") and "--once" not in arguments)
        done = forked.streams(*arguments, *once, cwd=embedded.folder, env=embedded.environment)
        assert done.returncode != 2, (command, done.stderr)


def test_the_api_has_a_page_and_answers_head(embedded, console):
    embedded.poll(rows(1))
    client = console(embedded)
    page = words(follow(client, client.get("/"), "API"))
    for path in client.get("/openapi.json").json()["paths"]:
        assert path.removeprefix("/api/v1/feeds") in page
    for path in ("/", "/api/v1/feeds", client.api + "/events", client.api + "/changes.csv"):
        answer = client.head(path)
        assert (answer.status_code, answer.content) == (200, b"")
    saved = client.get(f"{client.pages}/row/proof.zip?key=0").headers["content-disposition"]
    assert re.search(rf'"{embedded.name}-0-proof-\d{{8}}T\d{{6}}Z.zip"', saved)
