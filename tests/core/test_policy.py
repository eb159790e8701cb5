import json

import pytest
from core.json_values import rows, spelled, typed
from hypothesis import given
from hypothesis import strategies as st

from streams.core.errors import BadRow
from streams.core.rows.canonical import parse
from streams.core.rows.policy import (
    CHANGED_FIELDS_CHARS_MAX,
    CompiledPolicy,
    Policy,
    changed_fields,
    compiled_policy,
)


def fields(row):
    return parse(json.dumps(row).encode())


@pytest.mark.parametrize(
    ("policy", "row", "same", "other"),
    [
        (Policy(ignore=("t",)), {"a": 1, "t": 1}, {"a": 1}, {"a": 2, "t": 1}),
        (Policy(ignore=("m.t",)), {"m": {"t": 1}}, {"m": {"t": 2}}, {"m": {"t": 1}, "t": 1}),
        (Policy(ignore=("l.*.t",)), {"l": [{"t": 1}]}, {"l": [{"t": 2}]}, {"l": [{"t": 1}, {}]}),
        (Policy(ignore=("l.*",)), {"l": [1, 2]}, {"l": [3]}, {"l": 1}),
        (Policy(only=("m.a",)), {"m": {"a": 1, "b": 1}}, {"m": {"a": 1}, "c": 1}, {"m": {"b": 1}}),
        (
            Policy(timestamps=("t",)),
            {"t": "2026-01-01T01:00:00.10+01:00"},
            {"t": "2026-01-01T00:00:00.1Z"},
            {"t": "2026-01-01T00:00:00.1000000001Z"},
        ),
        (Policy(numbers=("n",)), {"n": "142.0"}, {"n": 142}, {"n": "142.01"}),
        (Policy(numbers=("n",), decimal=","), {"n": "1.234,5"}, {"n": 1234.5}, {"n": "1,2345"}),
        (Policy(unordered=("l",)), {"l": [1, "a", 1]}, {"l": ["a", 1.0, 1]}, {"l": ["a", 1]}),
        (
            Policy(unordered=("l", "l.*")),
            {"l": [[3, 1], [2]]},
            {"l": [[2], [1, 3]]},
            {"l": [[1], [2, 3]]},
        ),
        (Policy(), {"l": [1, 2], "n": "1"}, {"n": "1", "l": [1, 2]}, {"l": [2, 1], "n": "1"}),
    ],
)
def test_what_a_policy_takes_for_a_change(policy, row, same, other):
    comparer = CompiledPolicy(policy)
    ours, equal, unequal = (
        comparer.fingerprint(comparer.view(fields(r))) for r in (row, same, other)
    )
    assert ours == equal != unequal


def test_an_ambiguous_date_is_refused_in_a_new_row_and_stays_text_in_an_old_one():
    comparer, row = CompiledPolicy(Policy(timestamps=("t",))), b'{"t":"03/04/2026 10:00"}'
    with pytest.raises(BadRow, match=r"^t: "):
        comparer.view(parse(row))
    assert comparer.view_of(row) == {"t": "03/04/2026 10:00"}


def test_ignore_and_only_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        Policy(ignore=("a",), only=("b",))


def test_a_policy_comes_back_from_its_text():
    policy = Policy(only=("a.b",), numbers=("é",), decimal=",", date_order="dmy", currency="EUR")
    assert compiled_policy(CompiledPolicy(policy).text).policy == policy


@pytest.mark.parametrize(
    ("before", "after", "paths"),
    [
        ({"a": 1, "b": 1, "c": 1}, {"b": 1.0, "c": True, "d": None}, ["a", "c", "d"]),
        ({"m": {"a": 1, "b": 1}}, {"m": {"a": 2, "b": 1}}, ["m.a"]),
        ({"l": [{"a": 1}, {"a": 1}]}, {"l": [{"a": 2}, {"a": 3}]}, ["l.*.a"]),
        ({"l": [{"a": 1}]}, {"l": [{"a": 1}, {"a": 1}]}, ["l"]),
        ({"a": "1.5"}, {"a": 1.5}, ["a"]),
    ],
)
def test_changed_fields_are_named_as_in_a_feed_file(before, after, paths):
    assert changed_fields(fields(before), fields(after)) == paths


@given(rows, rows, st.randoms(use_true_random=True))
def test_some_field_has_changed_exactly_when_the_row_has(before, change, random):
    after = before | change
    views = (parse(spelled(row, random).encode()) for row in (before, after))
    assert bool(changed_fields(*views)) == (typed(before) != typed(after))


def test_changed_fields_are_bounded():
    paths = changed_fields({}, {f"field{number:05}": 1 for number in range(5000)})
    assert CHANGED_FIELDS_CHARS_MAX - 20 < len(",".join(paths)) < CHANGED_FIELDS_CHARS_MAX
