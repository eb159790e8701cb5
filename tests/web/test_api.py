"""The API's answers and actions, and the pages that show the same."""

import csv
import io
import json
import zipfile
from contextlib import closing
from urllib.parse import urlsplit

from ops.servers.proxy import Proxy
from streams.store.ledger import decisions, holds
from streams.store.tables import dead_letters

MARCH = "2026-03-0{}T00:00:00.000000Z".format
PAGES = ("", "/net", "/columns", "/changes", "/row", "/row?key=1", "/review")


def rows(count, rate=1):
    return [{"id": n, "rate": rate} for n in range(count)]


def every(client, path, **query):
    items, cursor = [], ""
    while cursor is not None:
        asked = {"cursor": cursor} if cursor else {}
        page = client.get(client.api + path, params=query | asked)
        assert page.status_code == 200, page.text
        items, cursor = items + page.json()["items"], page.json()["next"]
    return items


def test_changes_polls_and_a_row_in_either_mode(project, console):
    project.poll(rows(5), at=MARCH(1))
    exact = '{"id": 1, "rate": 0.10000000000000000001, "big": 12345678901234567890123}'
    project.poll([*rows(1), exact, *rows(4)[2:]], at=MARCH(3))
    client = console(project)

    assert client.get(client.api).json()["ledger_entries"] == 7
    found = every(client, "/changes", limit=2)
    assert sorted(one["id"] for one in found) == sorted(one.id for one in project.ledger())
    assert [one["polled_at"] for one in found] == [MARCH(3)] * 2 + [MARCH(1)] * 5
    for query, count in [
        ({"op": "deleted"}, 1),
        ({"op": ["new", "deleted"]}, 6),
        ({"field": "big", "op": "changed"}, 1),
        ({"field": "id"}, 6),
        ({"when": 'key.id == "1" && before != null'}, 1),
        ({"since": "2026-03-02"}, 2),
        ({"until": "2026-03-02"}, 5),
        ({"key": "id=1"}, 2),
        ({"key": "", "op": "", "field": "", "scope": ""}, 7),
    ]:
        assert len(every(client, "/changes", **query)) == count, query
    assert [one["counts"]["new"] for one in every(client, "/polls", limit=1)] == [0, 5]
    assert [one["field"] for one in every(client, "/fields")] == ["big", "rate"]

    def row(as_of):
        return client.get(client.api + "/row", params={"key": 1, "as_of": as_of})

    assert "0.10000000000000000001" in row("").text
    assert "12345678901234567890123" in row("2026-03-03").text
    assert row("2026-03-02 23:59").json()["version"]["delta"]["after"] == {"id": 1, "rate": 1}
    assert row("2026-02-28").json()["version"] is None
    history = every(client, "/row/history", key=1, limit=1)
    assert [(one["delta"]["version"], one["flaw"]) for one in history] == [(2, None), (1, None)]
    assert [client.get(client.pages + page).status_code for page in PAGES] == [200] * len(PAGES)


def test_withheld_deletes_are_approved_exactly_as_they_were_listed(project, console):
    project.poll(rows(40))
    project.poll(rows(20))
    client = console(project)
    [waiting] = every(client, "/reviews/deletes")
    keys = every(client, "/withheld", limit=7)
    assert sorted(one["row"]["id"] for one in keys) == list(range(20, 40))

    def approve(seen, reason="closed"):
        consent = {"seen": seen, "reason": reason}
        return client.post(client.api + "/reviews/deletes/approve", json=consent)

    assert approve(waiting["seen"], " ").status_code == 400
    project.poll(rows(19))
    assert approve(waiting["seen"]).status_code == 409
    assert approve(every(client, "/reviews/deletes")[0]["seen"]).json()["approved"] == 21
    assert project.poll()["deleted"] == 21


def test_a_held_back_change_quarantine_and_dead_letters(embedded, console):
    (embedded.folder / "row.json").write_text('{"properties": {"rate": {"type": "integer"}}}')
    embedded.configure("[changes]\nmax_fraction = 0.5", top='schema = "row.json"')
    bad = [{"id": "a", "rate": "high"}, {"id": "b", "rate": "low"}, {"rate": 1}]
    embedded.poll([*rows(10), *bad])
    embedded.poll([*rows(10, rate=2), *bad])
    with embedded.database() as database:
        for seq in (1, 2, 3):
            dead_letters.add(
                database, "hook", embedded.epoch().partition_id(0), seq, "it answered 410"
            )
    client = console(embedded)

    assert [len(one["rows"]) for one in every(client, "/quarantine")] == [2, 1]
    assert [one["delta"]["seq"] for one in every(client, "/dead-letters", limit=2)] == [1, 2, 3]
    page = client.get(client.pages + "/review").text
    for words in (
        "A poll is held back",
        "rate: … is not of type &#34;integer",
        "It answered 410",
    ):
        assert words in page
    consent = {"seen": every(client, "/reviews/changes")[0]["seen"], "reason": "the yearly rise"}
    assert client.post(client.pages + "/approve/changes", data=consent).status_code == 303
    assert embedded.poll()["changed"] == 10


def test_scopes_are_listed_filtered_and_paused(embedded, console):
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n'
    embedded.configure('[scopes]\nlist = ["a", "b", "c"]', source=source)
    for scope in "ab":
        embedded.write(rows(2), f"{scope}.jsonl")
    embedded.poll()
    client = console(embedded)

    def act(verb, **order):
        return client.post(f"{client.api}/actions/{verb}", json=order)

    assert [act("pause", scope="b").json()["changed"] for _ in range(2)] == [True, False]
    scopes = every(client, "/scopes", limit=2)
    assert [(one["scope"], one["paused"], bool(one["failure"])) for one in scopes] == [
        ("a", False, False),
        ("b", True, False),
        ("c", False, True),
    ]
    assert "Scope b was paused" in client.get(client.pages).text
    assert [act("poll", scope=scope).status_code for scope in "abz"] == [200, 409, 400]
    assert client.post(f"{client.api}/actions/resume").json()["changed"]
    assert "takes" in client.get(client.api + "/changes?scop=b").json()["error"]
    assert {one["scope"] for one in every(client, "/changes", scope="b")} == {"b"}
    assert client.get(client.api + "/row?key=1").status_code == 400
    assert client.get(client.api + "/row?key=1&scope=a").json()["key"] == {"id": "1"}
    with embedded.database() as database:
        kinds = [one.kind for one in decisions.listed(database, embedded.name)]
    assert len([kind for kind in kinds if kind.startswith(("feed.", "poll."))]) == 3


def test_the_csv_has_every_change_that_passes_and_no_formula(embedded, console):
    embedded.poll(rows(450, rate="1"))
    embedded.poll(rows(450, rate="=1+1"))
    client = console(embedded)
    text = client.get(client.api + "/changes.csv?op=changed").content.decode("utf-8-sig")
    lines = list(csv.DictReader(io.StringIO(text)))
    assert sorted(int(line["id"]) for line in lines) == list(range(450))
    assert {(line["before"], line["after"]) for line in lines} == {("1", "'=1+1")}


def test_a_rows_proof_verifies_and_its_hold_and_damage_are_shown(embedded, console):
    embedded.poll(rows(3))
    embedded.poll(rows(3, rate=2))
    client = console(embedded)
    proof = client.get(client.pages + "/row/proof.zip?key=1").content
    zipfile.ZipFile(io.BytesIO(proof)).extractall(embedded.folder)
    embedded.call("ledger verify", "--proof", "proof.json", "--head", "head.json")
    served = client.get(client.api + "/row/proof?key=1").json()
    assert served["proof"] == json.loads((embedded.folder / "proof.json").read_text())
    assert "Every entry verifies" in client.get(client.pages + "/row?key=1").text

    hold = holds.HoldEvent(action="add", scope="", key={"id": "1"}, reason="case 7", by="on-call")
    with embedded.database() as database:
        holds.record(database, embedded.name, hold)
        for (name,) in database.query("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
            database.execute(f"DROP TRIGGER {name}")
        database.execute("UPDATE stored_entries SET version = 9 WHERE seq = 5")
    page = client.get(client.pages + "/row?key=1").text
    assert "case 7" in page
    assert "1 of its entries does not verify" in page
    assert client.get(client.api + "/row?key=1").json()["held"]


def test_feeds_that_need_a_person_come_first_and_one_that_never_ran_says_so(embedded, console):
    embedded.poll(rows(1))
    other = embedded.folder / "other.toml"
    other.write_text(embedded.file.read_text().replace(embedded.name, "zz"))
    client = console(embedded, files=[other])
    page = client.get("/").text
    assert page.index("/feeds/zz") < page.index(client.pages)
    for path in PAGES:
        assert "This feed has not run yet" in client.get(f"/feeds/zz{path}").text
    client.api = "/api/v1/feeds"
    assert [one["feed"] for one in every(client, "", limit=1)] == [embedded.name, "zz"]


def test_the_feeds_page_does_not_pass_off_an_earlier_look_as_current(kafka, console, monkeypatch):
    kafka.poll(rows(1))
    setting = "STREAMS_DATABASE_URL"
    with closing(Proxy(urlsplit(kafka.settings[setting]).port)) as proxy:
        kafka.settings[setting] = proxy.url(kafka.settings[setting])
        client = console(kafka)
        assert setting not in client.get("/").text
        monkeypatch.setattr("streams.web.feeds.FRESH_SECONDS", 3600)
        proxy.cut()
        assert setting in client.get("/").text


def test_the_overview_names_the_scope_whose_deletes_are_withheld(embedded, console):
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n'
    embedded.configure('[scopes]\nlist = ["a", "b"]', source=source)
    embedded.write(rows(1), "a.jsonl")
    for count in (40, 20):
        embedded.write(rows(count), "b.jsonl")
        embedded.poll()
    client = console(embedded)
    scopes = client.get(client.pages).text.partition('id="scopes"')[2].partition("</section>")[0]
    assert ["Deletes withheld" in line for line in scopes.split("<tr>")[2:]] == [False, True]
