from pathlib import Path

import pytest
from sources.rig import make_feed, read

from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.sources.formats.items import Unreadable


def python_feed(folder: Path, code: str, more: str = "") -> Feed:
    (folder / "portal.py").write_text(f"from decimal import Decimal\n{code}")
    return make_feed(folder, f'[source]\ntype = "python"\nfunction = "portal:rows"\n{more}')


def test_a_function_gets_what_it_asks_for(tmp_path: Path) -> None:
    code = "def rows(scope, cursor, n): yield {'id': [scope, cursor, n, Decimal('1.10')]}"
    feed = python_feed(tmp_path, code, 'options = {n = 3}\n[scopes]\nlist = ["a"]')
    assert read(feed, scope="a", cursor="c").of(bytes) == [b'{"id":["a","c",3,1.10]}']


@pytest.mark.parametrize(
    "bad", ["7", "{'id': [float('inf')]}", "{'id': Decimal('Inf')}", "{'id': object()}", "{1: 2}"]
)
def test_a_bad_row_stops_no_other(tmp_path: Path, bad: str) -> None:
    poll = read(python_feed(tmp_path, f"def rows(): return [{bad}, {{'id': 2}}]"))
    assert (poll.ids, [row.line for row in poll.of(Unreadable)]) == ([2], [1])


def test_a_failure_names_its_line_and_no_secret(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("KEY", "hunter22")
    code = "def rows(key):\n yield {'id': 1}\n raise ValueError(f'bad {key}')"
    with pytest.raises(PollFailed, match=r"ValueError: bad \*\*\* \(portal.py, line 4\)"):
        read(python_feed(tmp_path, code, 'options = {key = "${KEY}"}'))


def test_a_function_that_returns_nothing_is_no_empty_snapshot(tmp_path: Path) -> None:
    with pytest.raises(PollFailed, match="must yield rows"):
        read(python_feed(tmp_path, "def rows(): pass"))


@pytest.mark.parametrize(
    ("code", "says"),
    [("", "no attribute 'rows'"), ("def", "SyntaxError"), ("def rows(a): ...", "'a'")],
)
def test_a_function_that_cannot_be_used(tmp_path: Path, code: str, says: str) -> None:
    with pytest.raises(SettingsError, match=says):
        read(python_feed(tmp_path, code))
