import json
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.rig import read_file

from streams.core.errors import PollFailed
from streams.sources.formats import content
from streams.sources.formats.items import Unreadable

TEXT = st.text('id"\\{}[],: \né', max_size=8) | st.just('},{"id')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.just("id") | TEXT, inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(deadline=None, max_examples=150, database=None)
@given(
    rows=st.lists(st.fixed_dictionaries({"id": VALUES, "v": VALUES}), max_size=8),
    beside=VALUES,
    indent=st.sampled_from([None, 1]),
    chunk=st.sampled_from([3, 7, 64, 200, 4096]),
)
@pytest.mark.slow
def test_any_document_splits_into_its_rows(
    tmp_path_factory: pytest.TempPathFactory, rows: Any, beside: Any, indent: int | None, chunk: int
) -> None:
    document = {"a": beside, "data": {"b": rows, "rows": rows, "c": rows}, "d": beside}
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "CHUNK_BYTES", chunk)
        poll = read_file(tmp_path_factory.getbasetemp(), "a.json", text, 'rows_at = "data.rows"')
    assert poll.rows == rows


def test_rows_keep_their_digits(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.json", '\ufeff[{"id":1.10},\r\n{"id":\r\n 1E+400},{"id":-0.0}]')
    assert poll.of(bytes) == [b'{"id":1.10}', b'{"id":1E+400}', b'{"id":-0.0}']


@pytest.mark.parametrize(
    "bad",
    [b'{"id":NaN}', b'{"id":"\xe9"}', b'{"id":1\n2}', b'{"id":"a\nb"}', b'{"id":\n"\xe9"}', b"7"],
)
def test_a_bad_item_stops_no_other(tmp_path: Path, bad: bytes) -> None:
    poll = read_file(tmp_path, "a.json", b'[{"id":1},\n{"id":2},\n%b,\n{"id":3},{"id":4}]' % bad)
    [unreadable] = poll.of(Unreadable)
    assert (poll.ids, unreadable.line) == ([1, 2, 3, 4], 3)
    assert unreadable.raw.replace(b"\n", b"") == bad.replace(b"\n", b"")
    assert ("encoding" in unreadable.reason) == (b"\xe9" in bad)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('{"a.b":[{"id":1},{"id":2}]}', "a.b"),
        ('{"a":[{"b":[{"id":1}]},{"b":[]},{"b":[{"id":2}]}]}', "a.*.b"),
    ],
)
def test_rows_at(tmp_path: Path, text: str, path: str) -> None:
    assert read_file(tmp_path, "a.json", text, f'rows_at = "{path}"').ids == [1, 2]


def test_a_document_cut_anywhere_fails(tmp_path: Path) -> None:
    text = '{"rows":[{"id":1},{"id":"a]"},{"id":[3]}],"n":12}'
    for length in range(len(text)):
        with pytest.raises(PollFailed, match=r"^a\.json: "):
            read_file(tmp_path, "a.json", text[:length], 'rows_at = "rows"')


@pytest.mark.parametrize(
    ("text", "more", "says"),
    [
        ("<html>", "", "HTML"),
        ('{"items":[]}', "", "'items'.*rows_at"),
        ('{"id":1}\n{"id":2}', "", "jsonl"),
        ('[{"id":1}][{"id":2}]', "", "end of the document"),
        ('[{"id":1} {"id":2}]', "", "expected `,`"),
        ('{"error":"later"}', 'rows_at = "rows"', "`rows`.*'error'"),
        ('{"rows":null}', 'rows_at = "rows"', "no list of rows at `rows`"),
        ("[]", 'rows_at = "rows"', "no list of rows at `rows`"),
        ('{"rows":[],"rows":[]}', 'rows_at = "rows"', "more than once"),
    ],
)
def test_a_document_without_rows(tmp_path: Path, text: str, more: str, says: str) -> None:
    with pytest.raises(PollFailed, match=says):
        read_file(tmp_path, "a.json", text, more)


def test_json_lines(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.ndjson", '\ufeff{"id":1}\r\n\r\n \n{"id":\n{"id":"\u2028"}')
    [unreadable] = poll.of(Unreadable)
    assert (poll.ids, unreadable.raw, unreadable.line) == ([1, "\u2028"], b'{"id":', 4)


def test_json_lines_that_are_no_rows(tmp_path: Path) -> None:
    text = '```jsonl\n{"id":1}\n\n{"made":"09:00"}\n{\n```'
    poll = read_file(tmp_path, "a.jsonl", text, "skip_lines = '^.\"made'")
    assert (poll.ids, [bad.line for bad in poll.of(Unreadable)]) == ([1], [5])
