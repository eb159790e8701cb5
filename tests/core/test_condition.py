"""`when`: CEL, with nulls as SQL has them."""

import json
from types import SimpleNamespace

import pytest

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import ConditionFailed, condition

AFTER = {"state": "closed", "rate": "12.5", "n": 5, "none": None, "blank": "", "a b": 1}
AFTER |= {"id": 2**53 + 1, "huge": 2**70, "inner": {"none": None}, "secret": "n/a 4711"}
NEW = SimpleNamespace(
    op="new", scope="", key={"id": "7"}, before=None, after=json.dumps(AFTER), changed_fields=[]
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('after.state == "closed" || double(after.rate) > 1.1 * double(before.rate)', True),
        ("double(after.rate) > 1.1 * double(before.rate)", False),
        ("double(after.rate) > 10 && after.n > 4.5 && after.n == 5.0", True),
        ('op == "new" && key.id == "7" && scope == "" && !("n" in changed_fields)', True),
        ("after.none != 1", False),
        ("!(after.absent > 1)", False),
        ("after.inner.none.deep > 1", False),
        ("double(after.blank) > 1", False),
        ('after.blank == ""', True),
        ("after.none == null && null == after.inner.none && before == null", True),
        ('after["a b"] != null && after != null && before.rate == null', True),
        ('after.state == "after.none == null"', False),
        ("has(after.n) && !has(after.none) && size(after) > 5", True),
        ("after.id == 9007199254740993 && after.id != 9007199254740992", True),
        ("after.huge > 1e21", True),
        ('after.state.upperAscii().startsWith("CL") && math.abs(-after.n) == 5', True),
    ],
)
def test_what_holds(text, expected):
    assert condition(text).holds(NEW) is expected


@pytest.mark.parametrize(
    "text",
    [
        "double(after.secret) > 1",
        "before.rate > 1 || double(after.secret) > 1",
        "after.secret > 1",
        "after.secret",
        "timestamp(after.secret) > timestamp(after.secret)",
    ],
)
def test_any_other_error_is_no_silent_no_and_quotes_no_value(text):
    with pytest.raises(ConditionFailed) as failure:
        condition(text).holds(NEW)
    assert "4711" not in str(failure.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [("after.n = 1", "character 9"), ("aftr.n == 1", "aftr"), ("nope(1)", "nope"), ("", "CEL")],
)
def test_a_mistake_is_refused_at_once(text, words):
    with pytest.raises(SettingsError, match=words):
        condition(text)
