"""Old and new values, as the pages show them."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streams.queries.field_changes import field_changes
from streams.web.values import cells, edits, summary
from streams.web.wording import chart_top, runnable


def shown(old, new):
    rows = {"before": json.dumps({"a": old}), "after": json.dumps({"a": new})}
    [edit] = edits(SimpleNamespace(**rows, changed_fields=["a"]), 1, 160).shown
    return tuple("".join(f"[{t}]" if marked else t for t, marked in side) for side in edit[1:3])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("120.00", "129.50", ("120.00", "129.50")),
        ("Smurfit WestRock", "Smurfit Westrock", ("Smurfit [WestRock]", "Smurfit [Westrock]")),
        ("1", 1, ('"1"', "1")),
        ("null", None, ('"null"', "null")),
        ("", " ", ('""', '" "')),
        ("東京\u3000本店", "a\u200db\nc", ("東京\u3000本店", "a\u200db\nc")),
        ("10 km", "10\u00a0km", ("10 [km]", "10[⟨no-break space⟩km]")),
        ("ab", "a\u202eb", ("ab", "a\\u202eb")),
        (
            "Pay 120.00 within 14 days of arrival",
            "Pay 129.00 within 14 days of leaving",
            (
                "Pay [120.00] within 14 days of [arrival]",
                "Pay [129.00] within 14 days of [leaving]",
            ),
        ),
    ],
)
def test_a_difference_can_be_seen(old, new, expected):
    assert shown(old, new) == expected


def test_a_very_long_text_is_cut_around_its_difference():
    old, new = shown(*(f"{'word ' * 9999}{middle}{' word' * 9999}" for middle in ("cat", "dog")))
    assert ("[cat]" in old, "[dog]" in new, len(old) < 160) == (True, True, True)


def test_every_edit_of_a_long_text_is_marked():
    text = "{} word " + "word " * 2000 + "{} " + "and more " * 500 + "{}"
    old, new = shown(text.format("a", "cat", "one"), text.format("the", "dog", "two"))
    assert re.findall(r"\[(.*?)]", old + new) == ["a", "cat", "one", "the", "dog", "two"]
    assert len(old) < 160


@pytest.mark.parametrize(
    ("name", "order", "paths"),
    [
        ("sku", 1, ["lines[sku=A].n", "lines[sku=B].n"]),
        ("sku", -1, ["lines[sku=B].n", "lines[sku=A].n"]),
        ("colour", 1, ["lines[#1].n", "lines[#2].n"]),
    ],
)
def test_a_value_that_moves_between_items_names_them(name, order, paths):
    before = json.dumps({"lines": [{name: "A", "n": 10}, {name: "B"}, {name: "C", "n": 1}]})
    after = json.dumps({"lines": [{name: "A"}, {name: "B", "n": 10}, {name: "C", "n": 1}][::order]})
    moved = [("10", None), (None, "10")][::order]
    assert field_changes(before, after, ["lines.*.n"]) == [
        (path, *values) for path, values in zip(paths, moved, strict=True)
    ]


@given(st.text(" a1.é東", min_size=25, max_size=60), st.text(" a1.é東", max_size=60))
def test_marking_loses_no_character(old, new):
    plain = [text.replace("[", "").replace("]", "").strip('"') for text in shown(old, new)]
    assert plain == [old, new]


NESTED = '{"type":"Feature","meta":{"at":1},"it":{"id":7,"note":null,"rate":1.10,"tags":{ }}}'


def test_a_nested_row_is_shown_field_by_field():
    assert cells(NESTED, 64)[1:] == [
        ("meta.at", "1"),
        ("it.id", "7"),
        ("it.note", "null"),
        ("it.rate", "1.10"),
        ("it.tags", "{ }"),
    ]


def test_a_summary_begins_beside_the_key_and_leaves_out_what_is_ignored():
    feed = SimpleNamespace(key=("it.id",), policy=SimpleNamespace(ignore=("meta",)))
    row = NESTED.replace("{ }", "[]")
    assert summary(row, feed, 2) == ([("rate", "1.10"), ("type", "Feature")], 2)


@pytest.mark.parametrize(
    ("named", "whole"),
    [
        ("streams ledger verify", "streams ledger verify 'my feed.toml'"),
        ("streams diff FEED --rebuild", "streams diff 'my feed.toml' --rebuild"),
        ("streams replay", "streams replay --help"),
        ("streams ledger migrate", "streams ledger migrate"),
        ("max_fraction", "max_fraction"),
    ],
)
def test_a_command_in_a_message_is_made_whole(named, whole):
    assert runnable(named, SimpleNamespace(path=Path("my feed.toml"))) == whole


def test_a_first_load_does_not_flatten_the_chart():
    assert [chart_top(c) for c in ([0], [3, 0, 9000, 5], [9000, 8000])] == [1, 5, 9000]
