import gzip
import os
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from sources.rig import make_feed, read, read_file, reading

from streams.core.errors import PollFailed, SettingsError
from streams.sources.formats.blocks import RowBlock
from streams.sources.registry import open_source
from streams.sources.scopes import declared_scopes

SCOPED = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n[scopes]\n'


def test_an_fsspec_address(tmp_path: Path) -> None:
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.csv", "id\n1\n")
    source = f'[source]\ntype = "file"\npath = "zip://a.csv::{tmp_path}/all.zip"'
    assert read(make_feed(tmp_path, source)).ids == ["1"]
    with pytest.raises(PollFailed, match=r"b\.csv"):
        read(make_feed(tmp_path, source.replace("a.csv", "b.csv")))


def test_a_name_that_tells_no_format(tmp_path: Path) -> None:
    with pytest.raises(SettingsError, match="set format"):
        read_file(tmp_path, "a.dat", "id|v\n1|2\n")
    assert read_file(tmp_path, "a.dat", "id|v\n1|2\n", 'format="csv"\ndelimiter="|"').ids == ["1"]


def test_a_long_cell(tmp_path: Path) -> None:
    cell = "line\n" * 200_000
    assert read_file(tmp_path, "a.csv", f'id,v\n1,"{cell}"\n').rows == [{"id": "1", "v": cell}]


def test_the_size_limit_counts_unpacked_bytes(tmp_path: Path) -> None:
    with pytest.raises(PollFailed, match="source_bytes"):
        read_file(tmp_path, "a.jsonl.gz", gzip.compress(b"\n" * 9999), "[limits]\nsource_bytes=999")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_a_row_too_long_to_hold(tmp_path: Path, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    for module in ("json_scanner", "delimited", "xml_document", "content"):
        monkeypatch.setattr(f"streams.sources.formats.{module}.HELD_BYTES_MAX", 1000)
    with pytest.raises(PollFailed, match="a row is longer"):
        read_file(tmp_path, name, '[{"id":"' + "x" * 1_000_000)


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [("a.json", "[", '{"id":"%s"},', '{"id":1}]'), ("a.csv", "id\n", "%s\n", "1\n")],
)
def test_rows_stream(tmp_path: Path, name: str, head: str, row: str, tail: str) -> None:
    (tmp_path / name).write_text(head + row % ("x" * 2000) * 12_000 + tail)
    source = open_source(make_feed(tmp_path, f'[source]\ntype = "file"\npath = "{name}"'))
    tracemalloc.start()
    rows = sum(len(it.records) for it in source.read(reading()) if isinstance(it, RowBlock))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 12_001
    assert peak < 6 << 20


def test_no_row_is_read_from_a_file_that_was_written_to_meanwhile(tmp_path: Path) -> None:
    (tmp_path / "a.jsonl").write_text('{"id":"old"}\n' * 100_000)
    items = open_source(make_feed(tmp_path, SCOPED + 'list = ["a"]')).read(reading("a"))
    assert set(next(items).records) == {b'{"id":"old"}'}
    with (tmp_path / "a.jsonl").open("r+") as file:
        file.write('{"id":"new"}\n' * 100_000)
    os.utime(tmp_path / "a.jsonl", (1, 1))  # the clock may not have moved yet
    with pytest.raises(PollFailed, match="written to while it was read"):
        next(items)


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"scope": "b"}, r"b\.jsonl: cannot read: no such file"),
        ({"scope": "../a"}, "cannot be part of a path"),
        ({"scope": "a", "seconds": -1}, "poll_time"),
    ],
)
def test_a_poll_that_fails(tmp_path: Path, asked: dict[str, object], says: str) -> None:
    (tmp_path / "a.jsonl").write_text('{"id":1}\n')
    with pytest.raises(PollFailed, match=says):
        read(make_feed(tmp_path, SCOPED + 'list = ["a"]'), **asked)


def test_scopes_from_a_list_or_a_file(tmp_path: Path) -> None:
    (tmp_path / "all.txt").write_bytes("\ufeff# hotels\r\nb \r\n\r\n7\r\nb".encode())
    for setting in ('file = "all.txt"', 'list = ["b", 7, "b"]'):
        assert declared_scopes(make_feed(tmp_path, SCOPED + setting)) == ["b", "7"]
    assert declared_scopes(make_feed(tmp_path, '[source]\ntype = "file"\npath = "a.csv"')) == [""]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (SCOPED, "one of `list`"),
        (SCOPED + "list = []", "from 1 to"),
        (SCOPED + 'list = ["a\\nb"]', "control character"),
        (SCOPED + 'file = "none.txt"', "cannot read the scopes"),
        (SCOPED + 'query = "select 1"', "`url`"),
        (SCOPED.replace("{scope}", "a") + 'list = ["a"]', "put {scope}"),
        (SCOPED.replace("[scopes]", ""), r"add a \[scopes\]"),
    ],
)
def test_wrong_scopes(tmp_path: Path, settings: str, says: str) -> None:
    with pytest.raises(SettingsError, match=says):
        _ = open_source(feed := make_feed(tmp_path, settings)), declared_scopes(feed)


def test_a_file_feed_imports_no_heavy_library() -> None:
    code = "import sys, streams.sources.file; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"httpx2", "jsonschema", "sqlalchemy", "fsspec"} & set(loaded)
