"""Under default settings an ordinary bad export gives no false delta, and a sound one passes."""

import gzip
import json
import os
import re

import pytest
from harness import ROOT, counts
from sources.rig import Reply

from streams.core.errors import SettingsError
from streams.core.guard import rules


def rows(*bounds, **fields):
    return [{"id": n, "rate": n} | fields for n in range(*bounds)]


def from_file(project, path, more=""):
    project.configure(source=f'[source]\ntype = "file"\npath = "{path}"\n{more}')


def from_server(project, server, more=""):
    project.configure(source=f'[source]\ntype = "http"\nurl = "{server.url}/rows"\n{more}')


def csv(project, lines, name="rows.csv", end="\n", header="id,rate"):
    (project.folder / name).write_text("\n".join([header, *lines]) + end)
    return project.poll()


def test_the_docs_list_every_rule():
    page = (ROOT / "docs/guarantees.md").read_text()
    names = [rule.__name__ for rule in (*rules.HOLD_BACK, *rules.WITHHOLD)]
    assert re.findall(r"^\| `([a-z_]+)` \| (?:Holds|Withholds)", page, re.MULTILINE) == names


class Paged:
    """A table that is served ten rows at a time, and may lose a row after the first page."""

    def __init__(self, project, server, size):
        self.rows, self.leaving, self._size = rows(size), None, size
        for offset in range(size + 20):
            server.on(f"/rows?offset={offset}", lambda _, at=offset: self._page(at))
        from_server(project, server, 'paging = { type = "offset", param = "offset" }')

    def _page(self, offset):
        page = self.rows[offset : offset + max(10, self._size // 5)]
        self.rows, self.leaving = [row for row in self.rows if row["id"] != self.leaving], None
        return Reply(page)


@pytest.mark.parametrize("size", [30, 5000])
def test_a_row_that_shifts_between_pages_is_not_deleted(project, server, size):
    table = Paged(project, server, size)
    project.poll()
    reads = len(server.requests)
    assert counts(project.poll()) == {"unchanged": size}
    assert len(server.requests) == 2 * reads, "a poll that lacks no key reads once"
    table.leaving = 3
    assert counts(project.poll()) == {"unchanged": size}
    assert counts(project.poll()) == {"unchanged": size - 1, "deleted": 1}
    assert [delta.key for delta in project.ledger() if delta.op == "deleted"] == [{"id": "3"}]


def test_a_cursor_feed_reads_again_if_an_edit_shifts_rows_between_pages(project, server):
    table = rows(30)

    def page(offset):
        reply = Reply(table[offset : offset + 10])
        if table[0]["id"] == 0:
            table.append(table.pop(0) | {"rate": 30})
        return reply

    for offset in range(0, 40, 10):
        server.on(f"/rows?offset={offset}", lambda _, at=offset: page(at))
    from_server(project, server, 'paging = { type = "offset" }\n[cursor]\norder = "rate"')
    assert counts(project.poll()) == {"new": 30, "changed": 1, "duplicates": 29}
    assert counts(project.poll()) == {"duplicates": 30}, "a poll without a shift reads once"


def test_deletes_are_withheld_if_the_second_read_fails(project, server):
    table = Paged(project, server, 30)
    project.poll()
    del table.rows[15]
    server.on("/rows?offset=0", table.rows[:10], Reply(status=403))
    report = project.poll()
    assert counts(report) == {"unchanged": 29, "missing": 1}
    assert "a second read" in report["reasons"][0]


@pytest.mark.parametrize("in_header", [False, True])
def test_a_count_that_matched_the_rows_is_heeded(project, server, in_header):
    def poll(total, items):
        body = {"items": items} | ({} if in_header else {"total": total})
        server.on("/rows", Reply(body, headers={"X-Total-Count": str(total)} if in_header else {}))
        return project.poll()

    from_server(project, server, 'rows_at = "items"')
    poll(100, rows(100))
    for _ in range(2):
        report = poll(100, rows(15, 100))
        assert counts(report) == {"unchanged": 85, "missing": 15}
    assert "counts 100 rows" in report["reasons"][0]
    assert counts(poll(85, rows(15, 100))) == {"unchanged": 85, "deleted": 15}


@pytest.mark.parametrize("name", ["recordsTotal", "num_results", "rowCount"])
def test_a_count_has_many_names(embedded, server, name):
    from_server(embedded, server, 'rows_at = "items"')
    server.on("/rows", {name: 20, "items": rows(20)}, {name: 20, "items": rows(19)})
    embedded.poll()
    assert counts(embedded.poll()) == {"unchanged": 19, "missing": 1}


def test_a_column_of_blanks_is_lost(embedded):
    embedded.poll(rows(20, note="a"))
    assert embedded.poll(rows(20, note="  "))["outcome"] == "held_back"


def test_one_approval_covers_an_added_object_and_its_fields(embedded):
    embedded.configure('[columns]\nadded = "hold"')
    embedded.poll(rows(3))
    assert embedded.poll(rows(3, size={"w": 1}))["outcome"] == "held_back"
    embedded.call("breaker approve")
    assert counts(embedded.poll()) == {"changed": 3}


def test_a_number_that_never_matched_is_no_count(embedded, server):
    from_server(embedded, server, 'rows_at = "items"')
    server.on("/rows", {"total": 5000, "items": rows(20)}, {"total": 5000, "items": rows(19)})
    embedded.poll()
    assert embedded.poll()["deleted"] == 1


@pytest.mark.parametrize(("size", "cut"), [(1000, 150), (9000, 11)])
def test_the_last_rows_of_a_file_wait_until_another_file_lacks_them(project, size, cut):
    kept = size - cut
    project.poll(rows(size))
    for _ in range(2):
        assert counts(project.poll(rows(kept))) == {"unchanged": kept, "missing": cut}
    assert counts(project.poll(rows(size))) == {"unchanged": size}
    project.poll(rows(kept))
    edited = [{"id": 0, "rate": -1}, *rows(1, kept)]
    assert counts(project.poll(edited)) == {"changed": 1, "unchanged": kept - 1, "deleted": cut}


@pytest.mark.parametrize(
    "source",
    [
        'type = "command"\ncommand = ["cat", "rows.jsonl"]',
        'type = "command"\ncommand = ["cat", "tap.jsonl"]\nstream = "s"',
        'type = "file"\npath = "rows.jsonl.gz"',
        'type = "python"\nfunction = "export:path"',
    ],
    ids=["command", "tap", "gzip", "path"],
)
def test_an_export_that_dies_unnoticed_deletes_nothing(project, source):
    def poll(content, state=()):
        project.write(content)
        text = (project.folder / "rows.jsonl").read_bytes()
        (project.folder / "rows.jsonl.gz").write_bytes(gzip.compress(text, mtime=0))
        records = [{"type": "RECORD", "stream": "s", "record": row} for row in content]
        project.write([*records, *state], "tap.jsonl")
        return counts(project.poll())

    export = "from pathlib import Path\npath = lambda: Path(__file__).with_name('rows.jsonl')"
    (project.folder / "export.py").write_text(export)
    project.configure(source=f"[source]\n{source}")
    poll(rows(100), [{"type": "STATE", "value": {}}])
    assert poll(rows(85)) == poll(rows(85)) == {"unchanged": 85, "missing": 15}
    assert poll(rows(85)[::-1]) == {"unchanged": 85, "deleted": 15}


def test_a_true_delete_elsewhere_does_not_hide_a_cut(embedded):
    embedded.poll(rows(1000))
    assert counts(embedded.poll(rows(1, 850))) == {"unchanged": 849, "missing": 151}
    assert counts(embedded.poll(rows(1, 1000))) == {"unchanged": 999, "deleted": 1}


def test_a_file_that_is_still_growing_settles_nothing(embedded):
    embedded.poll(rows(1000))
    assert [embedded.poll(rows(size))["missing"] for size in (850, 900, 950)] == [150, 100, 50]
    assert counts(embedded.poll(rows(1000))) == {"unchanged": 1000}


def test_rows_that_age_off_the_end_of_each_file_are_deleted_one_poll_late(embedded):
    embedded.poll(rows(100, 0, -1))
    reports = [embedded.poll(rows(100 + 15 * day, 15 * day, -1)) for day in (1, 2, 3)]
    assert [(one["deleted"], one["missing"]) for one in reports] == [(0, 15), (15, 15), (15, 15)]


@pytest.mark.parametrize("left", [rows(990), rows(150, 1000), rows(500) + rows(650, 1000)])
def test_other_deletes_from_a_file_come_at_once(embedded, left):
    embedded.poll(rows(1000))
    assert embedded.poll(left)["deleted"] == 1000 - len(left)


def test_a_last_cell_that_is_cut_short_is_quarantined(project):
    from_file(project, "rows.csv")
    csv(project, ["1,5", "9,12345"])
    for _ in range(2):
        assert counts(csv(project, ["1,5", "9,12"], end="")) == {"unchanged": 1, "quarantined": 1}
    assert counts(csv(project, ["1,5", "9,77"], end="")) == {"unchanged": 1, "changed": 1}


def test_a_table_that_ends_as_before_may_lose_its_line_end_and_another_row(project):
    from_file(project, "rows.csv")
    csv(project, ["1,5", "2,5", "3,75"])
    report = csv(project, ["1,5", "3,7"], end="")
    assert counts(report) == {"unchanged": 1, "quarantined": 1, "missing": 1}
    assert counts(csv(project, ["1,5", "3,75"], end="")) == {"unchanged": 2, "deleted": 1}


def test_a_cut_shows_in_a_table_that_never_had_a_last_line_end(project):
    from_file(project, "rows.csv")
    csv(project, ["1,5", "2,12345", "3,5"], end="")
    for _ in range(2):
        report = csv(project, ["1,5", "2,12"], end="")
        assert counts(report) == {"unchanged": 1, "quarantined": 1, "missing": 1}
    assert counts(csv(project, ["1,5", "2,12345"], end="")) == {"unchanged": 2, "deleted": 1}


def test_a_cursor_feed_takes_no_last_cell_that_may_be_cut(project):
    def poll(*lines, end=""):
        return counts(csv(project, ["1,1,5", *lines], end=end, header="id,at,rate"))

    from_file(project, "rows.csv", '[cursor]\norder = "at"')
    poll("2,2,5", end="\n")
    assert poll("2,3,12") == poll("2,3,12") == {"duplicates": 1, "quarantined": 1}
    assert poll("2,3,12345", end="\n") == {"duplicates": 1, "changed": 1}
    assert poll("2,3,12345", "3,4,7") == {"duplicates": 2, "quarantined": 1}
    assert poll("2,3,12345", "3,4,7", "4,5,8") == {"duplicates": 2, "new": 2}
    assert json.loads(max(project.ledger(), key=lambda d: d.version).after)["rate"] == "12345"


def test_a_row_that_comes_after_its_delete_stays_deleted(project):
    def row(key, at, gone=False):
        return {"id": key, "at": at, "gone": gone}

    project.configure('[cursor]\norder = "at"\ndeleted = "gone"')
    project.poll([row(1, 5, gone=True), row(1, 4), row(2, 5, gone=True), row(3, 5, gone=True)])
    project.poll([row(2, 4), row(3, 6)])
    assert [delta.key for delta in project.ledger()] == [{"id": "3"}]


def test_a_delete_that_is_dated_far_ahead_hides_no_later_row(project):
    project.configure('[cursor]\norder = "at"\ndeleted = "gone"')
    assert project.poll([{"id": 1, "at": "2999-01-01", "gone": True}])["quarantined"] == 1
    assert project.poll([{"id": 1, "at": "2026-01-01", "gone": False}])["new"] == 1


@pytest.mark.parametrize(
    ("whole", "end"),
    [
        (["6,5,open", "7,sea|view,open", "8,5,open"], "\n"),
        (["6,5,open", "7,5,sea|view"], "\n"),
        (["6,5,open", "7,5,sea|view"], ""),
        (["ash,5,open", "elm,5,sea|view", "oak,5,open"], "\n"),
        (["red|ash,5,open", "elm,5,open"], "\n"),
    ],
    ids=["middle", "last row", "unended", "words for keys", "first cell"],
)
def test_a_line_break_without_quotes_gives_no_delta(embedded, whole, end):
    def poll(mark):
        return csv(embedded, [line.replace("|", mark) for line in whole], end=end, header="id,a,b")

    from_file(embedded, "rows.csv")
    poll(" ")
    assert poll("\n")["quarantined"] == 1
    assert counts(poll(" ")) == {"unchanged": len(whole)}
    assert len(embedded.ledger()) == len(whole)


def test_a_table_that_has_short_rows_may_gain_more(embedded):
    from_file(embedded, "rows.csv")
    csv(embedded, ["ash,low", "elm", "oak,low"])
    assert counts(csv(embedded, ["ash,low", "elm", "oak,low", "yew"])) == {"new": 1, "unchanged": 3}


@pytest.mark.parametrize("order", ["ab", "ba", "a"])
def test_plainly_named_parts_are_refused_once_they_are_written_again(embedded, order):
    def write(names, at, parts):
        for time, name in enumerate(names, at):
            embedded.write(parts[name], f"{name}.jsonl")
            os.utime(embedded.folder / f"{name}.jsonl", (time, time))

    from_file(embedded, "?.jsonl")
    write("ab", 10, {"a": rows(2), "b": rows(2, 4)})
    embedded.poll()
    write(order, 20, {"a": rows(2), "b": rows(2, 4)})
    for _ in range(2):
        with pytest.raises(SettingsError, match="set parts = true"):
            embedded.poll()
    write("ba", 30, {"a": rows(2, 5), "b": rows(2, 4)})  # versions under names that take turns
    assert counts(embedded.poll()) == {"new": 1, "unchanged": 2}


@pytest.mark.parametrize("newest", ["modified", "name"])
def test_an_older_file_is_held_back(project, newest):
    from_file(project, "day-*.jsonl", 'newest = "name"' * (newest == "name"))
    for day, content in ((1, rows(5)), (2, rows(6, rate=0))):
        project.write(content, f"day-{day}.jsonl")
        os.utime(project.folder / f"day-{day}.jsonl", (day, day))
        project.poll()
    (project.folder / "day-2.jsonl").unlink()
    report = project.poll()
    assert (report["outcome"], counts(report)) == ("held_back", {})
    assert "older version (day-1.jsonl" in report["reasons"][0]
    project.write(rows(6, rate=0), "day-3.jsonl")
    assert counts(project.poll()) == {"unchanged": 6}


def test_an_older_reply_is_held_back_unless_it_changes_nothing(project, server):
    def poll(day, content):
        modified = {"Last-Modified": f"Mon, {day:02} Jun 2020 00:00:00 GMT"}
        server.on("/rows", Reply(content, headers=modified))
        return project.poll()["outcome"]

    from_server(project, server)
    assert poll(15, rows(5)) == "finished"
    assert poll(1, rows(4)) == "held_back"
    assert poll(8, rows(5)[::-1]) == "finished"


@pytest.mark.parametrize(
    ("spelling", "respelling"),
    [("{:05}", "{}"), ("ab-{}", "AB-{}"), ("{}", "{}.0")],
    ids=["zeros", "case", "point"],
)
def test_keys_in_another_spelling_are_held_back(project, spelling, respelling):
    def lines(respelled):
        return [f"{(respelling if n in respelled else spelling).format(n)},5" for n in range(1000)]

    from_file(project, "rows.csv")
    csv(project, lines(()))
    report = csv(project, lines(range(400, 500)))
    assert (report["outcome"], counts(report)) == ("held_back", {})
    assert "100 missing keys have come back in another spelling" in report["reasons"][0]
    assert counts(csv(project, lines(range(10)))) == {"unchanged": 990, "new": 10, "deleted": 10}


@pytest.mark.parametrize(
    ("spell", "respell"),
    [
        ("K{:05}".format, str.lower),
        (lambda n: f"{'kK'[n % 2]}{n:05}", str.swapcase),
        (lambda n: f"{n:0{4 + n % 2}}", lambda key: key[1:] if len(key) == 5 else f"0{key}"),
        ("я{:05}".format, str.upper),
    ],
    ids=["a new shape", "known case", "known zeros", "cyrillic"],
)
def test_respelled_keys_late_in_a_large_snapshot_are_not_published(
    project, monkeypatch, spell, respell
):
    monkeypatch.setattr("streams.stages.poller.guard.breaker.WHOLE_BYTES", 0)
    monkeypatch.setattr("streams.stages.poller.batcher.BATCH_ROWS", 1000)
    keys = list(map(spell, range(4200)))
    project.poll([{"id": key} for key in keys])
    report = project.poll([{"id": key} for key in (*keys[:-11], *map(respell, keys[-11:]))])
    assert (report["outcome"], report["new"]) == ("held_back", 0)
    report = project.poll([{"id": spell(n)} for n in (*range(4200, 4220), *range(20, 4200))])
    assert counts(report) == {"new": 20, "unchanged": 4180, "deleted": 20}


def test_respelled_keys_of_a_known_shape_on_a_late_page_publish_nothing(project, server):
    table = Paged(project, server, 100)
    table.rows = [{"id": f"{'kK'[n % 2]}{n:02}"} for n in range(100)]
    project.poll()
    table.rows[70:] = [{"id": row["id"].upper()} for row in table.rows[70:]]
    assert project.poll()["outcome"] == "held_back"
    assert len(project.ledger()) == 100


def test_keys_that_merely_turn_over_pass(embedded):
    embedded.poll(rows(1000))
    assert counts(embedded.poll(rows(100, 1100))) == {"unchanged": 900, "new": 100, "deleted": 100}


def test_a_partial_source_neither_deletes_nor_withholds(project):
    from_file(project, "rows.jsonl", "partial = true")
    project.poll(rows(100))
    report = project.poll([{"id": 100}, {"id": 99, "rate": 99}], allow_deletes=True)
    assert (counts(report), report["reasons"]) == ({"new": 1, "unchanged": 1}, [])
    assert counts(project.poll([{"id": 101}])) == {"new": 1}


def test_a_part_that_has_gone_withholds_deletes(project):
    from_file(project, "part-*.jsonl", "parts = true")
    project.write(rows(3), "part-0.jsonl")
    project.write(rows(3, 100), "part-1.jsonl")
    project.poll()
    (project.folder / "part-0.jsonl").unlink()
    assert counts(project.poll()) == {"unchanged": 97, "missing": 3}


def test_any_part_may_be_cut(project):
    from_file(project, "part-*.csv", "parts = true")
    first = [f"{n},12345" for n in range(50)]
    csv(project, [f"{n},1" for n in range(50, 100)], "part-1.csv")
    csv(project, first, "part-0.csv")
    assert counts(csv(project, first[:35], "part-0.csv")) == {"unchanged": 85, "missing": 15}
    assert counts(csv(project, first, "part-0.csv")) == {"unchanged": 100}
    cut = csv(project, [*first[:-1], "49,12"], "part-0.csv", end="")
    assert counts(cut) == {"unchanged": 99, "quarantined": 1}
    assert counts(csv(project, first[15:], "part-0.csv")) == {"unchanged": 85, "deleted": 15}


@pytest.mark.slow
def test_an_approval_does_not_outlive_a_sound_poll_and_its_304s(project, server):
    def reply(request):
        status = 304 if request.headers["If-None-Match"] == '"whole"' else 200
        return Reply(rows(100), status, {"ETag": '"whole"'})

    from_server(project, server)
    server.on("/rows", rows(100), rows(3), reply, reply, reply, rows(3))
    project.poll()
    assert project.poll()["missing"] == 97
    project.poll(progress=lambda _: project.call("deletes approve"))
    assert [project.poll()["outcome"] for _ in range(2)] == ["not_modified"] * 2
    assert counts(project.poll()) == {"unchanged": 3, "missing": 97}
