import datetime
import gzip
import io
from pathlib import Path
from typing import Any

import openpyxl
import pytest
from sources.rig import read_file

from streams.core.errors import PollFailed, SettingsError
from streams.sources.formats import content
from streams.sources.formats.csv_dialect import Dialect
from streams.sources.formats.items import Unreadable

CLEAN = [{"id": "007", "note": "a, b;\nc"}, {"id": "2", "note": ""}]


@pytest.fixture(autouse=True, params=[5, content.CHUNK_BYTES])
def _chunk_size(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(content, "CHUNK_BYTES", request.param)
    monkeypatch.setattr("streams.sources.formats.delimited.HEADER_SEARCH_ROWS", 4)


@pytest.mark.parametrize(
    "text",
    [
        'id,note\n007,"a, b;\nc"\n2,\n',
        'id,note\n007,"a, b;\nc"\n2,',
        '\ufeff"id";"note"\r\n007;"a, b;\r\nc"\r\n2;\r\n',
        'note\tid\r"a, b;\rc"\t007\r\t2\r',
        'Stock, "as of" March\n\n ID ,note \n\n007,"a, b;\nc"\n,\n  \n2\n',
        'id, note\n007, "a, b;\nc"\n2, \n',
        'sep=;\nid;note;;\n007;"a, b;\nc";;\n2;;;\n',
        'Sorted by,ID,\nnote,,id\n"a, b;\nc",,007\n,,2\n',
        'ID,\nid,note\n007,"a, b;\nc",\nid,note\n2,\n',
    ],
)
def test_every_way_to_save_gives_the_same_rows(tmp_path: Path, text: str) -> None:
    poll = read_file(tmp_path, "rows.csv", text)
    assert (poll.rows, poll.of(Unreadable)) == (CLEAN, [])


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-8-sig"])
def test_a_pinned_charset(tmp_path: Path, encoding: str) -> None:
    packed = gzip.compress("id\tv\n1\t€ é\n".encode(encoding))
    poll = read_file(tmp_path, "rows.tsv.gz", packed, f'encoding = "{encoding}"')
    assert poll.rows == [{"id": "1", "v": "€ é"}]


def test_declared_columns_take_the_spelling_of_the_feed(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.csv", "Id,SEEN,Other,\n1,2,3,4\n", '[policy]\nignore = ["seen"]')
    assert poll.rows == [{"id": "1", "seen": "2", "Other": "3", "column 4": "4"}]


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (b"5,caf\xe9", "encoding"),
        (b"5,a,b", "3 cells"),
        (b'5,"open', "quote"),
        (b'5,"a"b', "quote"),
    ],
)
@pytest.mark.parametrize("last", [b"7,c\n", b'7,"c"\n'])
def test_a_bad_row_stops_no_other(tmp_path: Path, bad: bytes, says: str, last: bytes) -> None:
    poll = read_file(tmp_path, "a.csv", b"id,v\n1,a\n2,a\n3,a\n4,a\n" + bad + b"\n6,b\n" + last)
    [unreadable] = poll.of(Unreadable)
    assert poll.ids == list("123467")
    assert (unreadable.raw, unreadable.line) == (bad, 6)
    assert says in unreadable.reason


def test_a_bad_row_keeps_its_bytes_in_another_charset(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.csv", b"id,v\n1,\xe9\x81\n2,b\n", 'encoding = "cp1252"')
    assert (poll.ids, poll.of(Unreadable)[0].raw) == (["2"], b"1,\xe9\x81")


def test_the_rest_of_a_broken_cell_is_no_row(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.csv", 'id,v\n1,"a "b" c\nmore\n2,d\n')
    assert (poll.ids, len(poll.of(Unreadable))) == (["2"], 2)


def test_a_cut_file(tmp_path: Path) -> None:
    poll = read_file(tmp_path, "a.csv", "id,a,b\n1,x,y\n2,x")
    assert poll.ids == ["1"]
    assert "cut" in poll.of(Unreadable)[0].reason


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"number,name\n1,a\n", "a.csv: there is no column `id`.*'number', 'name'"),
        (b"", "empty"),
        (b"id,caf\xe9\n1,2\n", "encoding"),
        (b'id,"v\n1,2\n', "quote"),
        ("id,v\n".encode("utf-16"), "utf-16"),
        ("id,v\n".encode("utf-16-le"), "encoding"),
        (gzip.compress(b"id,v\n1,2\n", mtime=0)[:-6], "cut short"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path: Path, data: bytes, says: str) -> None:
    with pytest.raises(PollFailed, match=says):
        read_file(tmp_path, "a.csv", data)


def workbook(**sheets: list[list[Any]]) -> bytes:
    book = openpyxl.Workbook()
    del book["Sheet"]
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_workbook_gives_text(tmp_path: Path) -> None:
    rows: list[list[Any]] = [
        [],
        [None, "Stock"],
        [None, "ID", "n", "on", "ok"],
        [None, 7, 1.5, datetime.date(2026, 3, 4), True],
        [],
        [None, "007", 1e16, datetime.datetime.fromisoformat("2026-03-04T05:06:07")],
    ]
    data = workbook(Notes=[["nothing"]], Stock=rows)
    assert read_file(tmp_path, "a.xlsx", data, 'sheet = "Stock"').rows == [
        {"id": "7", "n": "1.5", "on": "2026-03-04", "ok": "TRUE"},
        {"id": "007", "n": "10000000000000000", "on": "2026-03-04T05:06:07", "ok": ""},
    ]


@pytest.mark.parametrize(
    ("data", "more", "says"),
    [
        (workbook(A=[["x"]]), "", "no column `id`.*`sheet`"),
        (workbook(A=[]), "", "empty"),
        (workbook(A=[]), 'sheet = "B"', "no sheet 'B'; found A"),
        (workbook(A=[["id"]])[:-30], "", "cut short"),
        (workbook(A=[["id"], ["x" * 30_000]]), "[limits]\nsource_bytes = 20000", "source_bytes"),
    ],
    ids=range(5),
)
def test_a_workbook_that_cannot_be_read(tmp_path: Path, data: bytes, more: str, says: str) -> None:
    with pytest.raises(PollFailed, match=says):
        read_file(tmp_path, "a.xlsx", data, more)


def test_a_stray_cell_in_a_far_corner(tmp_path: Path) -> None:
    book = openpyxl.Workbook()
    book["Sheet"]["A1"], book["Sheet"]["XFD4000"] = "id", "x"
    book.save(file := io.BytesIO())
    with pytest.raises(PollFailed, match="XFD4000"):
        read_file(tmp_path, "a.xlsx", file.getvalue())


def test_a_cell_that_holds_the_name_of_the_key_is_no_header(tmp_path: Path) -> None:
    assert read_file(tmp_path, "a.csv", "id;v\n1;x,id,y\n2;id\n").ids == ["1", "2"]


@pytest.mark.parametrize("text", ["ID,state\n1,ID,\n2,WA,\n", "id,state,\n1,ID,x\n2,WA,\n"])
def test_a_row_from_idaho_is_no_header(tmp_path: Path, text: str) -> None:
    assert read_file(tmp_path, "a.csv", text).ids == ["1", "2"]


@pytest.mark.parametrize("first", ["1, a", "1,a", "1,"])
def test_one_row_does_not_change_how_another_is_read(tmp_path: Path, first: str) -> None:
    assert read_file(tmp_path, "a.csv", f"id, v\n{first}\n2, b\n").rows[1]["v"] == "b"


def test_a_header_with_none_of_the_compared_columns(tmp_path: Path) -> None:
    only = '[policy]\nonly = ["rate", "stock"]'
    assert read_file(tmp_path, "a.csv", "id,Rate\n1,2\n", only).ids == ["1"]
    with pytest.raises(PollFailed, match="no column `rate` or `stock`"):
        read_file(tmp_path, "a.csv", "id,price\n1,2\n", only)


def test_a_workbooks_numbers_take_the_decimal_mark_of_the_policy(tmp_path: Path) -> None:
    data = workbook(A=[["id", "Rate"], [1.5, 1.234], [2, "1.234"]])
    poll = read_file(tmp_path, "a.xlsx", data, '[policy]\nnumbers = ["rate"]\ndecimal = ","')
    assert poll.rows == [{"id": "1.5", "rate": "1,234"}, {"id": "2", "rate": "1.234"}]


def test_a_workbooks_errors_durations_totals_and_second_sheet(tmp_path: Path) -> None:
    rows = [["id", "v"], [1, "#DIV/0!"], [2, datetime.timedelta(1, 43_500)], ["Total", 5]]
    poll = read_file(tmp_path, "a.xlsx", workbook(Notes=[["Read me"]], Rows=rows))
    assert [row["v"] for row in poll.rows] == ["#DIV/0!", "36:05:00"]
    assert "skip_lines" in poll.of(Unreadable)[0].reason
    with pytest.raises(PollFailed, match="'A' and 'B' both have"):
        read_file(tmp_path, "a.xlsx", workbook(Notes=[["Read me"]], A=rows, B=rows))


def test_columns_with_one_name(tmp_path: Path) -> None:
    [row] = read_file(tmp_path, "a.csv", "id,n,n,n 2,n,50%\n1,a,b,c,d,%b\n").rows
    assert row == {"id": "1", "n": "a", "n 3": "b", "n 2": "c", "n 4": "d", "50%": "%b"}


@pytest.mark.parametrize(
    ("text", "more", "ids", "set_aside"),
    [
        ("```csv\nid,v\n1,a\n```", "", ["1"], 0),
        ("id\n1\n(1 row)\n", "", ["1"], 0),
        ("id,v,n\n1,a,5\nGrand total:,,$1 200.50\nSource: us\n", "", ["1"], 2),
        ("id,v,n\n1,a,5\nTotal,,12\n", 'skip_lines = ""', ["1", "Total"], 0),
        ("id,v,n\n1,a,5\nSubtotal,,5 kr\nTotal (1 row),1 items,5E+0\n~~~\n", "", ["1"], 2),
        ("id,n\nBP,7\nShell,5\nTotal,12\n", "", ["BP", "Shell"], 1),
        ("id,n\nBP,7\nShell,5\nTotal,8\n", "", ["BP", "Shell", "Total"], 0),
        ("id,v,n\nBP,,7\nShell,,50\nTotal,,8\n", "", ["BP", "Shell", "Total"], 0),
        ("id,v,n\n1,a,5\nTotal sales,,5\n", "", ["1"], 1),
        ("id,v,n\nBP,,5\nTotal Energies,,7\n", "", ["BP", "Total Energies"], 0),
        ("id,v,n\n1,a,5\n2;b;6\n=======\n<html>\nORA-01555: too old\n", "", ["1"], 4),
        ("id,v\nNew York\n10:30\n", "", ["New York", "10:30"], 0),
        ("id,v\nIsle of Man\n", 'skip_lines = ""', ["Isle of Man"], 0),
        ('id,v\n1,a\n\ufeff"id",v\n2,b\n', "", ["1", "2"], 0),
        ("id\nShell\nTotal\n", "", ["Shell", "Total"], 0),
        ('id,v\nA,"pipe\nB2,nut\nC,bolt 4"\nD,cap\n', "", ["D"], 1),
        ('id\tv\tw\n1\t"pipe\t4"\n2\t"a\tb"\tc\n', "", ["2"], 1),
        ("id,v,n\nTotal,,12\n1,a,5\n", "", ["Total", "1"], 0),
        ("id,v,n\n1,a,5\nTotal,France,12\n", "", ["1", "Total"], 0),
        ('# id,x,y\nid,v\n# a "quote\n1,"a\n# b"\n#,end', 'skip_lines = "^#"', ["1"], 0),
    ],
)
def test_lines_that_are_no_rows(
    tmp_path: Path, text: str, more: str, ids: list[str], set_aside: int
) -> None:
    poll = read_file(tmp_path, "a.csv", text, more)
    assert (poll.ids, len(poll.of(Unreadable))) == (ids, set_aside)


@pytest.mark.parametrize("mark", ["\t", ",", "¦"])
def test_two_stray_quotes_swallow_no_rows(tmp_path: Path, mark: str) -> None:
    text = 'id,v\n1,"pipe\n2,nut\n3,bolt 4"\n4,cap\n'.replace(",", mark)
    more = f'delimiter = "{mark}"\n'
    poll = read_file(tmp_path, "a.csv", text, more)
    assert poll.ids == ["4"]
    assert "quote = false" in poll.of(Unreadable)[0].reason
    assert read_file(tmp_path, "a.csv", text, more + "quote = false").ids == list("1234")
    assert read_file(tmp_path, "a.csv", text, more + "quote = true").ids == list("14")


@pytest.mark.parametrize("cell", ["Main St\nBergen, NO", "Main St\nBergen,NO", "a\n1,2,3"])
def test_an_address_is_not_taken_for_swallowed_rows(tmp_path: Path, cell: str) -> None:
    assert read_file(tmp_path, "a.csv", f'id,v\n1,"{cell}"\n').rows == [{"id": "1", "v": cell}]


def test_quotes_that_never_close_are_scanned_once(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    usual, lines = Dialect.ending, []

    def counted(dialect: Dialect, line: bytes, **options: bool) -> str:
        lines.append(line)
        return usual(dialect, line, **options)

    monkeypatch.setattr(Dialect, "ending", counted)
    poll = read_file(tmp_path, "a.csv", "id,a,b\n" + '1,12","pipe\n' * 500)
    assert len(poll.of(Unreadable)) == 500
    assert len(lines) <= 1000


@pytest.mark.parametrize(
    ("pattern", "says"), [("(", "no regular expression"), (".*", "every line")]
)
def test_a_wrong_pattern(tmp_path: Path, pattern: str, says: str) -> None:
    with pytest.raises(SettingsError, match=f"`skip_lines`.*{says}"):
        read_file(tmp_path, "a.csv", "", f'skip_lines = "{pattern}"')
