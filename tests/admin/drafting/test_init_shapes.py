"""`streams init` on each shape of document and each way of paging. The result must run as it is."""

import json
import os
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from admin.drafting.test_init import init, poll, save
from sources.rig import Reply

from streams.core.errors import StreamsError

ROWS = [{"id": f"r{n}", "name": f"N{n % 3}"} for n in range(7)]
LISTS = [list(row.values()) for row in ROWS]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def hotel(name):
    dates = [{"date": f"2027-01-0{day}", "free": day % 2} for day in (1, 2, 3)]
    return {"id": name, "rooms": [{"dates": dates, "code": code} for code in ("twin", "king")]}


@pytest.mark.parametrize(
    ("document", "settings", "key", "rows"),
    [
        (
            {"hotels": [hotel("A"), hotel("B")]},
            {
                "rows_at": "hotels.*.rooms.*.dates",
                "carry": {"hotel_id": "hotels.*.id", "room_code": "hotels.*.rooms.*.code"},
            },
            ["date", "hotel_id", "room_code"],
            12,
        ),
        (
            [dict.fromkeys("abcde", n) | {"id": n, "lines": ROWS} for n in range(3)],
            {},
            ["id"],
            3,
        ),
        ({"edges": [{"node": row} for row in ROWS]}, {"rows_at": "edges.*.node"}, ["id"], 7),
        ({row["id"]: {"name": row["name"]} for row in ROWS}, {"name_as": "key"}, ["key"], 7),
        (
            {"base": "EUR", "rates": {"USD": 1.1, "GBP": 0.9}},
            {"rows_at": "rates", "name_as": "key"},
            ["key"],
            2,
        ),
        (
            {"2027-01-01": ROWS, "2027-01-02": ROWS},
            {"rows_at": "*", "carry": {"group": "*"}},
            ["group", "id"],
            14,
        ),
        (
            {"rows": LISTS, "columns": ["id", "name"], "suggested_facets": [{"name": "a"}] * 9},
            {"rows_at": "rows", "columns_at": "columns"},
            ["id"],
            7,
        ),
        (
            {"meta": {"view": {"columns": [{"fieldName": n} for n in ROWS[0]]}}, "data": LISTS},
            {"rows_at": "data", "columns_at": "meta.view.columns"},
            ["id"],
            7,
        ),
        ([["id", "name"], *LISTS], {"columns_at": "0"}, ["id"], 7),
        ([{"note": "x"}, ROWS], {"rows_at": "1"}, ["id"], 7),
        (
            {"stars": 5, "id": 7, "a": 1, "b": 2, "c": 3, "tags": [{"name": "x"}]},
            {"single_row": True},
            ["id"],
            1,
        ),
        ({"data": {"sku": "a", "price": 5}}, {"rows_at": "data", "single_row": True}, ["sku"], 1),
    ],
)
def test_each_shape_is_found(document, settings, key, rows):
    feed = init(save("a.json", document))
    assert feed["source"] == {"type": "file", "path": "a.json"} | settings
    assert (sorted(feed["key"]), poll().new) == (key, rows)


def test_a_path_that_the_user_gives_gets_its_parents_fields():
    feed = init(save("a.json", {"hotels": [hotel("A"), hotel("B")]}), "--rows-at", "hotels.*.rooms")
    assert (feed["source"]["carry"], poll().new) == ({"hotel_id": "hotels.*.id"}, 4)


def paged(style, query, rows):
    """One page of three rows, as each family of APIs gives it."""
    if style == "stripe":
        ids = [None, *(row["id"] for row in rows)]
        start = ids.index(query.get("starting_after"))
    elif style in ("pages", "header"):
        start = 3 * (int(query.get("page", 1)) - 1)
    else:
        start = int(query.get({"arcgis": "resultOffset"}.get(style, "after"), 0))
    some, more, pages = rows[start : start + 3], start + 3 < len(rows), (len(rows) + 2) // 3
    info = {"hasNextPage": more, "endCursor": str(start + 3)}
    return {
        "stripe": Reply({"object": "list", "data": some, "has_more": more}),
        "arcgis": Reply(
            {"features": some} | ({"exceededTransferLimit": more} if more or not start else {})
        ),
        "pages": Reply({"items": some, "pages": pages}, 200 if some else 404),
        "header": Reply(some, 200 if some else 404, {"X-WP-TotalPages": str(pages)}),
        "graphql": Reply(
            {"data": {"all": {"edges": [{"node": r} for r in some], "pageInfo": info}}}
        ),
    }[style]


class Everything(dict):
    """A script with one answer for every target."""

    def get(self, *_):
        return [self["answer"]]


@pytest.mark.parametrize("at_first", [2, 7])
@pytest.mark.parametrize("style", ["stripe", "arcgis", "pages", "header", "graphql"])
@pytest.mark.slow
def test_paging_is_found_even_while_one_page_holds_all(server, style, at_first):
    def answer(request):
        query = dict(parse_qsl(urlsplit(request.target).query))
        if request.body:
            query["after"] = json.loads(request.body).get("variables", {}).get("from", 0)
        return paged(style, query, rows)

    rows = ROWS[:at_first]
    server.script = Everything(answer=answer)
    query = "query($from: String) { all(first: 3, after: $from) { edges { node { id } } } }"
    body = json.dumps({"query": query, "variables": {"from": None, "apiKey": "hunter2"}})
    feed = init(f"{server.url}/rows", *(("--body", body) if style == "graphql" else ()))
    assert "hunter2" not in feed["text"]
    rows = ROWS
    assert poll().new == 7


@pytest.mark.parametrize(("name", "param"), [("offset", "offset"), ("next_cursor", "start_cursor")])
def test_the_cursors_of_airtable_and_notion(server, name, param):
    server.on("/rows", {"records": ROWS[:3], name: "itrAbc123"})
    server.on(f"/rows?{param}=itrAbc123", {"records": ROWS[3:]})
    init(f"{server.url}/rows")
    assert poll().new == 7


@pytest.mark.parametrize(
    "reply",
    [
        {"data": None, "errors": [{"message": "denied"}]},
        {"ok": False, "error": "denied", "items": ROWS},
    ],
)
def test_a_reply_that_reports_a_failure_is_no_sample(server, reply):
    server.on("/rows", reply)
    with pytest.raises(StreamsError, match="denied"):
        init(f"{server.url}/rows")


def export(day, last):
    lines = [f"S{n},Name {n % 3},{n % 4},2026-05-{day}" for n in range(9)]
    return "\n".join(["symbol,name,lot,file_date", *lines, last, ""])


@pytest.mark.parametrize(
    ("last", "pattern"),
    [
        ("File made at 09{},,,", "^File made at"),
        ("File Creation Time: 05{}202621:30,,,", "^File Creation Time:"),
        ("Exported (UTC) on May {}", r"^Exported \(UTC\) on"),
        ("TRL,202605{},9,", "^TRL"),
        ("Z{},New name,1,2026-05-01", None),
        ("Acme Corp,,{},", None),
    ],
)
def test_a_trailer_is_skipped_and_the_exports_date_ignored(last, pattern):
    old, new = (save(f"{day}.csv", export(day, last.format(day))) for day in (11, 12))
    feed = init(old, new)
    assert (feed["source"].get("skip_lines"), feed["policy"]) == (
        pattern,
        {"ignore": ["file_date"]},
    )
    assert poll().new == (9 if pattern else 10)
    if pattern:
        Path(new).write_text(export(13, last.format(13)))
        counts = poll()
        assert (counts.rows, counts.unchanged, counts.deleted) == (9, 9, 0)
