"""A lost, renamed or retyped column holds the poll back. Accepted changes are on record."""

import pytest
from harness import counts

from streams.queries.columns import column_events


def rows(count=30, **fields):
    return [{"id": n} | {name: value(n) for name, value in fields.items()} for n in range(count)]


def held_back(report):
    assert (report["outcome"], counts(report)) == ("held_back", {})
    return report["reasons"][0]


def events(project):
    with project.database() as database:
        return [str(event.changes) for event in column_events(database, project.name)]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (rows(), "most known rows have a value in `rate`, and now no row has"),
        (rows(rate=lambda n: ""), "now no row has"),
        (rows(rate=lambda n: None), "now no row has"),
        (rows(price=int), 'rename = { price = "rate" }'),
        (rows(rate=str), "`rate` went from number to text in every row. If that is noise, add it"),
        (rows(rate=lambda n: "NULL" * (n % 2)), "went from number to NULL as text in every row"),
        ([{"ID": n, "rate": n} for n in range(30)], "a value in `id`"),
    ],
)
def test_one_bad_export_publishes_nothing_and_the_next_passes(project, bad, said):
    project.poll(rows(rate=int))
    reason = held_back(project.poll([*bad, {**bad[0], "id": 99}] if "id" in bad[0] else bad))
    assert said in reason
    assert "ignore" not in reason
    assert counts(project.poll(rows(rate=int))) == {"unchanged": 30}
    assert (len(project.ledger()), events(project)) == (30, [])


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (lambda n: {"a": n, "b": n}, lambda n: {"a": n}, "`m.b`"),
        (lambda n: {"old": n}, lambda n: {"new": n}, 'rename = { "m.new" = "m.old" }'),
        (lambda n: [{"a": 1, "b": 2}] * 2, lambda n: [{"a": 1}] * 2, "`m.*.b`"),
        (lambda n: {"a": n}, lambda n: "none", "`m` went from object to text in every row"),
        (lambda n: [n], lambda n: [], "`m`"),
    ],
)
def test_nested_fields_count(embedded, before, after, said):
    embedded.poll(rows(m=before))
    assert said in held_back(embedded.poll(rows(m=after)))


@pytest.mark.parametrize("null", ["NULL", "\\N", "nan", "#N/A"])
def test_a_text_column_that_turns_into_a_word_for_null_is_held_back(embedded, null):
    embedded.poll(rows(note=lambda n: null))
    assert counts(embedded.poll(rows(note=lambda n: "x" if n else null)))["changed"] == 29
    assert "from text to NULL as text" in held_back(embedded.poll(rows(note=lambda n: null)))


def test_a_column_that_one_part_loses_is_held_back(project, monkeypatch):
    def poll(*notes):
        for part, note in enumerate(notes):
            some = [{"id": f"{part}-{n}", "note": note} for n in range(20)]
            project.write(some, f"part-{part}.jsonl")
        return project.poll()

    project.configure(source='[source]\ntype = "file"\npath = "part-*.jsonl"\nparts = true')
    poll("x", "x", "", "x")
    assert "rows of the part `part-1.jsonl` have a value" in held_back(poll("y", "", "", "x"))
    assert "in every row of the part `part-3.jsonl`" in held_back(poll("x", "x", "", 5))
    monkeypatch.delattr("streams.stages.poller.guard.breaker._Rehearsal")  # a sound poll needs none
    assert counts(poll("y", "x", "", "x")) == {"changed": 20, "unchanged": 60}


def test_a_cursor_feed_is_held_back_if_the_rows_that_it_gives_have_lost_a_column(project):
    def poll(at, count=20, **fields):
        return project.poll([{"id": n, "at": at} | fields for n in range(count)])

    project.configure('[cursor]\norder = "at"\ndeleted = "gone"')
    poll(1, 100, rate=1)
    assert 'rename = { price = "rate" }' in held_back(poll(2, price=1))
    assert counts(poll(2, rate=2)) == {"changed": 20}
    held_back(poll(3, price=2))
    project.call("breaker approve")
    assert counts(poll(3, price=2)) == {"changed": 20}
    assert counts(poll(4, 100, gone=True)) == {"deleted": 100}


@pytest.mark.parametrize(("value", "nothing"), [({"name": "ana"}, None), ("ana", "None")])
def test_a_cursor_feed_may_clear_a_field_in_up_to_half_of_its_rows(project, value, nothing):
    def poll(at, *bounds, owner):
        return project.poll([{"id": n, "at": at, "owner": owner} for n in range(*bounds)])

    project.configure('[cursor]\norder = "at"')
    poll(1, 100, owner=value)
    held_back(poll(2, 51, owner=nothing))
    assert counts(poll(2, 50, owner=nothing)) == {"changed": 50}


def test_the_line_to_paste_lets_a_renamed_column_through(project):
    project.configure('[transform]\nrename = { x = "y" }')
    project.poll(rows(x=str, rate=lambda n: n + 0.5))
    line = held_back(project.poll(rows(x=str, price=lambda n: n + 0.5))).rpartition(": ")[2]
    project.configure(f"[transform]\n{line}")
    assert counts(project.poll()) == {"unchanged": 30}


@pytest.mark.parametrize(
    ("policy", "sound", "bad"),
    [("numbers", "5", "n/a"), ("numbers", "5", "1,234"), ("timestamps", "2026-03-01", "####")],
)
def test_a_column_that_no_longer_reads_as_declared_is_held_back(embedded, policy, sound, bad):
    embedded.configure(f'[policy]\n{policy} = ["v"]')
    embedded.poll(rows(v=lambda n: sound))
    assert "to text in every row" in held_back(embedded.poll(rows(v=lambda n: bad)))


@pytest.mark.parametrize(
    ("known", "filled", "is_held"),
    [(10, 10, False), (11, 11, True), (40, 20, False), (40, 21, True)],
)
def test_more_than_half_and_more_than_ten_rows_must_have_had_a_value(
    embedded, known, filled, is_held
):
    embedded.poll(rows(known, note=lambda n: "x" if n < filled else ""))
    assert (embedded.poll(rows(known))["outcome"] == "held_back") == is_held


def test_a_scope_knows_a_column_that_its_first_rows_lack(embedded):
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"'
    embedded.configure('[scopes]\nlist = ["rows"]', source=source)
    embedded.poll(rows(100, note=lambda n: "x" if n >= 49 else None))
    held_back(embedded.poll(rows(100)))
    embedded.poll(rows(100, note=lambda n: "x" if n >= 49 else None, tag=str))
    assert events(embedded) == ["`tag` was added"]


def test_one_value_in_the_last_of_many_rows_keeps_a_column(embedded):
    embedded.poll(rows(6000, note=lambda n: "x" if n > 2000 else None))
    held_back(embedded.poll(rows(6000, note=lambda n: None)))
    report = embedded.poll(rows(6000, note=lambda n: "x" if n == 5999 else None))
    assert counts(report) == {"changed": 3998, "unchanged": 2002}


@pytest.mark.parametrize(
    "tables",
    [
        '[policy]\nignore = ["rate"]',
        '[policy]\nonly = ["id"]',
        '[columns]\nlost = "accept"',
        '[transform]\nrename = { rate = "price" }',
    ],
)
def test_what_the_feed_file_asks_for_is_not_held_back(embedded, tables):
    embedded.poll(rows(rate=int))
    embedded.configure(tables)
    assert embedded.poll(rows(price=int))["outcome"] == "finished"


def test_a_new_column_can_be_held_back_too(embedded):
    embedded.configure('[columns]\nadded = "hold"')
    embedded.poll(rows(3000))
    assert "`note` is new" in held_back(embedded.poll([*rows(2999), {"id": 2999, "note": "x"}]))
    embedded.call("breaker approve")
    assert embedded.poll()["changed"] == 1
    assert events(embedded) == ["`note` was added"]


def test_a_rename_back_to_an_earlier_name_is_told_as_one(embedded):
    embedded.poll(rows(rate=int))
    embedded.poll(rows(price=int), allow_deletes=True)
    assert 'rename = { rate = "price" }' in held_back(embedded.poll(rows(rate=int)))


def test_accepted_changes_are_on_record_and_each_field_has_its_history(project):
    project.poll(rows(rate=int))
    project.poll(rows(rate=int, note=str))
    assert project.poll(rows(note=int), allow_deletes=True)["changed"] == 30
    assert counts(project.poll()) == {"unchanged": 30}
    assert events(project) == [
        "`rate` was lost, `note` went from text to number",
        "`note` was added",
    ]
    key, rate, note = project.results("feed columns")
    assert [(one["field"], one["type"], one["gone"]) for one in (key, rate, note)] == [
        ("id", "number", False),
        ("rate", "number", True),
        ("note", "number", False),
    ]
    assert rate["first_seen"] < note["first_seen"] == rate["last_seen"] < note["last_seen"]
    assert "columns.changed" in project.call("ledger events").stdout


def test_a_poll_of_the_past_accepts_a_change_of_columns_and_says_so(embedded):
    embedded.poll(rows(rate=int), at="2020-01-01T00:00:00.000000Z")
    report = embedded.poll(rows(price=int), at="2020-01-02T00:00:00.000000Z")
    assert counts(report) == {"changed": 30}
    assert report["reasons"] == ["the columns changed: `price` was added, `rate` was lost"]


def test_a_scope_that_an_earlier_release_polled_is_judged_by_its_rows(project):
    project.poll(rows(rate=int))
    with project.database() as database:
        sql = "UPDATE scopes SET memory = replace(memory, ?, ?) WHERE feed = ?"
        for name in ("columns", "source"):
            database.execute(sql, f'"{name}"', f'"no {name}"', project.name)
    held_back(project.poll(rows()))
    assert (project.poll(rows(rate=int))["unchanged"], events(project)) == (30, [])


def test_check_shows_the_changes_and_says_that_they_would_be_held_back(embedded):
    embedded.poll(rows(rate=int))
    embedded.write(rows(price=int))
    shown = embedded.call("check", status=3).stdout
    assert "30 changed" in shown
    assert "would be held back" in shown
