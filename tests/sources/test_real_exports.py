"""Exports as they really come give the right changes, or a message, in both modes."""

import datetime
import io
import json

import openpyxl
import pytest
from harness import counts
from sources.rig import Reply, http_feed, make_feed, read, read_file, reading

import streams
from streams.core.errors import PollFailed, SettingsError
from streams.core.source_memory import SourceMemory
from streams.sources.file_versions import RemoteFiles
from streams.sources.formats.blocks import RowBlock, Unreadable
from streams.sources.registry import open_source

PARTS = 'type = "file"\npath = "out/*.csv"\nparts = true\n'


def use(project, path, more="", tables="", key=("id",)):
    project.configure(tables, key=key, source=f'[source]\ntype = "file"\npath = "{path}"\n{more}\n')


def poll(project, name, content):
    data = content.encode() if isinstance(content, str) else content
    (project.folder / name).write_bytes(data)
    return project.poll()


def write_parts(folder, **parts):
    (folder / "out").mkdir(exist_ok=True)
    for name, ids in parts.items():
        (folder / "out" / f"{name}.csv").write_text("id\n" + "".join(f"{n}\n" for n in ids))


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    del book["Sheet"]
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, code = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = code
    if "Notes" in sheets:
        book["Notes"]["XFD1048576"].number_format = "0"
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("kind", ["http", "file"])
def test_a_status_of_error_fails_the_poll(project, server, kind):
    rows = [{"id": number} for number in range(100)]
    replies = {"status": "ok", "items": rows}, {"status": "error", "items": rows[:85]}
    server.on("/rows", *replies)
    address = f'url = "{server.url}/rows"' if kind == "http" else 'path = "a.json"'
    project.configure(source=f'[source]\ntype = "{kind}"\n{address}\nrows_at = "items"\n')
    first, second = (poll(project, "a.json", json.dumps(reply)) for reply in replies)
    assert (first["new"], second["outcome"], second["deleted"]) == (100, "failed", 0)
    assert "`status`" in second["reasons"][0]


def test_a_line_break_without_quotes_changes_nothing(project):
    use(project, "a.csv")
    text = "id,note,n,state\n6,a,4,open\n7,sea view,5,open\n8,b\n"
    poll(project, "a.csv", text)
    report = poll(project, "a.csv", text.replace("sea ", "sea\n"))
    assert counts(report) == {"unchanged": 2, "quarantined": 1, "missing": 1}


@pytest.mark.parametrize(
    ("lines", "ids", "broken"),
    [
        ("7,a\n\nb\n12,5,x\n9,a,b,c\n", ["9"], [2]),
        ("7,a\r\nb,c\r\nd,e\r\n", [], [2]),
        ("7,a,b\n8,a,b\n9\n", ["7", "8", "9"], []),
        ("7,a\n8,a,b\n9,a\n10,a,b\n", ["7", "8", "9", "10"], []),
        ("7,a,b,sea\nview\n8,a,b,c\n", ["8"], [2]),
        ("7,a,b,sea\r\nview of the bay\r\nApt 4\r\n8,a,b,c\r\n", ["8"], [2]),
        ("7,a\nb,c,sea\nview\n8,a,b,c\n", ["8"], [2]),
        ("7,a,b,c\nA8\n9,a,b,c\n", ["7", "A8", "9"], []),
        ("Hut 7,a,b,c\nHut 8\nHut 9,a,b,c\n", ["Hut 7", "Hut 8", "Hut 9"], []),
        ("x,a,b,c\ny\nz,a,b,c\n", ["x", "y", "z"], []),
        ("7,a,b,c\nError: timed out\n8,a,b,c\nsee the notes below\n", ["7", "8"], [3, 5]),
    ],
)
def test_which_short_lines_are_pieces_of_a_row(tmp_path, lines, ids, broken):
    given = read_file(tmp_path, "a.csv", f"id,a,b,c\n{lines}")
    assert (given.ids, [bad.line for bad in given.of(Unreadable)]) == (ids, broken)


def test_a_break_in_a_first_cell_takes_its_row_along(tmp_path):
    given = read_file(tmp_path, "a.csv", "a,id,n\nx,6,1\nsea\nview,7,1\nx,8,1\n")
    assert (given.ids, [bad.raw for bad in given.of(Unreadable)]) == (
        ["6", "8"],
        [b"sea\nview,7,1"],
    )


def test_parts_are_one_snapshot_in_any_order(project):
    project.configure(source=f"[source]\n{PARTS}")
    write_parts(project.folder, a=[1, 2], b=[3, 4])
    assert counts(project.poll()) == {"new": 4}
    write_parts(project.folder, b=[1, 4], a=[3])
    assert counts(project.poll()) == {"unchanged": 3, "deleted": 1}


@pytest.mark.parametrize("written", ["a", "b", "c"])
def test_a_part_that_is_written_during_the_read_fails_it(tmp_path, written):
    write_parts(tmp_path, a=[1], b=[2])
    items = open_source(make_feed(tmp_path, f"[source]\n{PARTS}")).read(reading())
    assert isinstance(next(items), RowBlock)
    write_parts(tmp_path, **{written: [5, 6]})
    with pytest.raises(PollFailed, match="a part was written to"):
        list(items)


def test_names_like_parts_need_a_choice(tmp_path):
    write_parts(tmp_path, **{"part-00000": [1], "part-00001": [2]})
    source = '[source]\ntype = "file"\npath = "out/*.csv"\n'
    with pytest.raises(SettingsError, match="parts = true"):
        read(make_feed(tmp_path, source))
    assert read(make_feed(tmp_path, source + 'newest = "name"')).ids == ["2"]


def test_a_table_without_a_header(project):
    use(project, "a.csv", 'columns = ["id", "colour", "n"]')
    text = "101;red;5\n102;blue;6\n103;green;7\n"
    assert counts(poll(project, "a.csv", text)) == {"new": 3}
    assert counts(poll(project, "a.csv", text.replace("5", "8"))) == {"changed": 1, "unchanged": 2}
    assert "no line has the 3 cells" in poll(project, "a.csv", "101;red\n")["reasons"][0]


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.xlsx", workbook(A=[["1", "a"]])), ("a.json", '[["1","a"]]'), ("a.tsv", "id\tv\n1\ta\n")],
    ids=["xlsx", "json", "with its header"],
)
def test_other_tables_take_columns(tmp_path, name, data):
    assert read_file(tmp_path, name, data, 'columns = ["id", "v"]').rows == [{"id": "1", "v": "a"}]


def test_a_scope_keeps_to_its_sheet(project):
    use(project, "a.xlsx")
    first, second = [["id"], [1], [2]], [["id"], [3], [4]]
    assert counts(poll(project, "a.xlsx", workbook(A=first, B=second))) == {"new": 2}
    assert counts(poll(project, "a.xlsx", workbook(B=second, A=first))) == {"unchanged": 2}
    assert "`sheet`" in poll(project, "a.xlsx", workbook(B=second, C=first))["reasons"][0]
    assert "'A' has gone" in poll(project, "a.xlsx", workbook(B=second))["reasons"][0]
    assert counts(poll(project, "a.xlsx", workbook(C=first))) == {"unchanged": 2}


def test_a_workbooks_number_formats(tmp_path):
    cells = {
        "id": ((2035, "00000"), "02035"),
        "long": ((1234567, "00000"), "1234567"),
        "dashed": ((12345678, r"000\-00\-0000"), "012-34-5678"),
        "text": (("7", "00000"), "7"),
        "marks": ((5, "0.00 DM"), "5"),
        "built": ((datetime.date(1887, 3, 4), "yyyy-mm-dd"), "1887-03-04"),
        "short": ((datetime.datetime(1878, 3, 4, 6), "mm-dd-yy"), "1878-03-04T06:00:00"),  # noqa: DTZ001
        "day": ((datetime.date(2026, 3, 4), "yyyy-mm-dd"), "2026-03-04"),
        "clock": ((0.5, "h:mm:ss.000"), "12:00:00"),
    }
    data = workbook(A=[list(cells), [cell for cell, _ in cells.values()]], Notes=[["a"]])
    assert read_file(tmp_path, "a.xlsx", data).rows == [{n: text for n, (_, text) in cells.items()}]


def xml_rows(folder, memory, *rows, key="id"):
    spaces = 'xmlns:net="urn:net" xmlns:gross="urn:gross" xmlns:n2="urn:net"'
    (folder / "a.xml").write_text(f"<l {spaces}>{''.join(f'<r>{row}</r>' for row in rows)}</l>")
    feed = make_feed(folder, '[source]\ntype = "file"\npath = "a.xml"\nrows_at = "l.r"', key)
    return read(feed, memory=memory).rows


def test_xml_names_from_other_namespaces_stay_apart(tmp_path):
    memory = SourceMemory()
    for row, expected in [
        ("<net:price>5</net:price>", {"price": "5"}),
        ("<n2:price>5</n2:price>", {"price": "5"}),
        ("<gross:price>5</gross:price>", {"gross:price": "5"}),
        ('<price xmlns="urn:gross">5</price>', {"gross:price": "5"}),
        ("<t>a</t><net:t>b</net:t>", {"t": "a", "net:t": "b"}),
        ("<n2:t>b</n2:t><t>a</t>", {"t": "a", "net:t": "b"}),
        ("<net:t>b</net:t>", {"net:t": "b"}),
        ('<t net:sum="5"/>', {"t": {"@sum": "5"}}),
        ('<t n2:sum="5"/>', {"t": {"@sum": "5"}}),
        ('<t gross:sum="5"/>', {"t": {"@gross:sum": "5"}}),
        ("<price>5</price>", {"price": "5", "price.@xmlns": ""}),
        ("<net:price>5</net:price>", {"price": "5"}),
        ("<price>5</price><net:price>6</net:price>", {"price": "5", "net:price": "6"}),
        ('<t sum="5"/>', {"t": {"@sum": "5", "@sum.@xmlns": ""}}),
        ('<t tax="5"/>', {"t": {"@tax": "5"}}),
        ('<t net:tax="5"/>', {"t": {"@net:tax": "5"}}),
    ]:
        assert xml_rows(tmp_path, memory, row) == [expected]


def test_a_link_beside_an_atom_link_is_a_key(project):
    use(project, "a.rss", key=["link"])
    item = '<item><atom:link href="x"/><link>a</link></item>'
    text = f'<rss xmlns:atom="urn:atom"><channel>{item}</channel></rss>'
    assert counts(poll(project, "a.rss", text)) == {"new": 1}


def test_an_unknown_entity_in_an_attribute_is_named(tmp_path):
    text = '<!DOCTYPE l SYSTEM "l.dtd">\n<l><r id="%s"><![CDATA[<a b="&x;">]]><!-- &y; --></r></l>'
    assert (
        read_file(tmp_path, "a.xml", text % "&amp;&#65;", 'rows_at = "l.r"').rows[0]["@id"] == "&A"
    )
    with pytest.raises(PollFailed, match="line 2: the entity &eacute;"):
        read_file(tmp_path, "a.xml", text % "caf&eacute;", 'rows_at = "l.r"')


@pytest.mark.parametrize("written_in", ["latin1", "utf-8"])
@pytest.mark.parametrize(
    ("media_type", "text", "more"),
    [("text/xml", "<l><r><id>é</id></r></l>", 'rows_at = "l.r"'), ("text/csv", "id\né\n", "")],
)
def test_the_charset_of_a_reply(tmp_path, server, written_in, media_type, text, more):
    headers = {"Content-Type": f"{media_type}; charset=ISO-8859-1"}
    server.on("/rows", Reply(text.encode(written_in), headers=headers))
    assert read(http_feed(tmp_path, server, more)).ids == ["é"]


def test_an_ftp_listing_without_mlsd_is_sorted_by_time():
    from fsspec.implementations.ftp import _mlsd2

    today = datetime.datetime.now(datetime.UTC)
    ages = {"a": 20, "b": 170, "c": 50, "d": 0, "e": 110}
    times = {name: f"{today - datetime.timedelta(age):%b %d %H:%M}" for name, age in ages.items()}

    class Listing:
        def dir(self, _path, add):
            for name, time in (times | {"f": "Sep  9  2019"}).items():
                add(f"-rw-r--r-- 1 ftp ftp 5 {time} {name}")

        def invalidate_cache(self):
            """It has none."""

        def glob(self, _pattern, detail):
            return dict(_mlsd2(self))

    files = sorted(RemoteFiles(Listing()).matching("*"), key=lambda file: file.modified)
    assert [file.name for file in files] == list("fbecad")


NUMBERS = '[policy]\nnumbers = ["rate"]\n'


@pytest.mark.parametrize(
    ("old", "new", "quarantined"),
    [("1.200", "1,2", (0, 1)), ("1,2", "1.200", (0, 1)), ("1.200\n2;3,5", "1,2\n2;3,5", (1, 0))],
)
def test_a_point_is_no_decimal_mark_beside_a_comma(project, old, new, quarantined):
    use(project, "a.csv", tables=NUMBERS)
    first, second = (poll(project, "a.csv", f"id;rate\n1;{rate}\n") for rate in (old, new))
    assert (first["quarantined"], second["quarantined"]) == quarantined
    assert second["unchanged"] == new.count("\n")
    listed = project.results("quarantine list", status=None)
    assert ['decimal = ","' in row["reason"] for row in listed] == [True] * quarantined[1]


def test_numbers_whose_mark_is_clear(embedded):
    use(embedded, "a.csv", tables=NUMBERS)
    poll(embedded, "a.csv", "id;rate;note\n1;1.200;1,5\n2;1.5;\n3;1,234.50;\n")
    assert counts(embedded.poll()) == {"unchanged": 3}
    use(embedded, "a.csv", tables=NUMBERS + 'decimal = ","')
    assert poll(embedded, "a.csv", "id;rate;note\n1;1.200;\n2;1,5;\n3;1;\n")["quarantined"] == 0


@pytest.mark.parametrize(("more", "deleted"), [("", 0), ("partial = false", 2)])
def test_items_that_age_out_of_a_news_feed(project, more, deleted):
    use(project, "a.rss", more, key=["guid"])
    for first in (0, 2):
        items = "".join(f"<item><guid>{n}</guid></item>" for n in range(first, first + 10))
        report = poll(project, "a.rss", f"<rss><channel>{items}</channel></rss>")
    assert (report["new"], report["deleted"], report["deletes_withheld"]) == (2, deleted, False)
    project.call("run", "--once")
    project.call("status")


def test_items_that_age_out_of_a_json_feed(embedded):
    use(embedded, "a.json", 'rows_at = "items"')
    for first in (0, 2):
        items = [{"id": str(n)} for n in range(first, first + 10)]
        document = {"version": "https://jsonfeed.org/version/1.1", "items": items}
        report = poll(embedded, "a.json", json.dumps(document))
    assert counts(report) == {"new": 2, "unchanged": 8}


@pytest.mark.parametrize("names", [("net:p", "p"), ("p", "net:p"), ("net:p", "gross:p")])
def test_compare_keeps_xml_names_apart(tmp_path, names):
    paths = tmp_path / "old.xml", tmp_path / "new.xml"
    for path, name in zip(paths, names, strict=True):
        rows = f"<r><id>1</id><{name}>5</{name}></r><r><id>2</id></r>"
        path.write_text(f'<l xmlns:net="urn:net" xmlns:gross="urn:gross">{rows}</l>')
    changes = streams.compare(*paths, key="id")
    assert (changes.changed, changes.unchanged) == (1, 1)
