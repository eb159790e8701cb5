"""`streams init` on the files and APIs that people bring. Each result must run as it is."""

import bz2
import gzip
import io
import json
import os
import re
import threading
import tomllib
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import openpyxl
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from streams.admin.drafting.draft import Vault, without_secrets
from streams.admin.drafting.layout import reads_like_a_row
from streams.cli.app import app
from streams.core.errors import StreamsError
from streams.feed.connections import Connections
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.runtime.pipeline import run_once
from streams.stages.poller.poll import PollOptions


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `init` puts secrets there


def init(*arguments, status=0):
    done = CliRunner().invoke(app, ["init", *arguments, "--wait", "0"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    text = Path("feed.toml").read_text()
    return tomllib.loads(text) | {"text": text, "said": done.output}


def poll(path="feed.toml"):
    return run_once(
        load_feed(path), choose_mode(Connections()), PollOptions(), threading.Event()
    ).counts


def save(name, content):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def export(number):
    """As a map server makes one: two ids that are new each time, and one that is not."""
    features = [
        {
            "id": f"depots.fid-{number}f3a_{at}",
            "geometry": {"coordinates": [at / 7, at / 3]},
            "properties": {"objectid": 100 * number + at, "DEPOT_ID": 7 * at, "NAME": f"D{at}"},
        }
        for at in range(15)
    ]
    return {"timeStamp": number, "totalFeatures": 15, "features": features[:: (-1) ** number]}


def test_ids_that_change_on_every_export_are_ignored_and_not_chosen():
    feed = init(save("old.json", export(1)), save("new.json", export(2)))
    assert feed["key"] == ["properties.DEPOT_ID"]
    assert feed["policy"] == {"ignore": ["id", "properties.objectid"]}
    assert poll().new == 15
    save("new.json", export(3))
    assert poll().unchanged == 15


def test_one_unchanging_file_gets_a_key_by_its_looks_and_nothing_is_ignored_unseen():
    feed = init(save("depots.json", export(1)))
    assert (feed["name"], feed["key"], feed["policy"]) == ("depots", ["properties.DEPOT_ID"], {})
    assert '# ignore = ["id", "properties.objectid"]' in feed["text"]
    assert "Both reads were the same" in feed["said"]


def test_an_id_that_is_only_the_rows_position_is_not_chosen():
    def numbered(names):
        return [{"id": at, "name": name, "town": name * 2} for at, name in enumerate(names)]

    feed = init(save("a.json", numbered("bcdefghijk")), save("b.json", numbered("abcdefghijk")))
    assert (feed["key"], feed["policy"]) == (["name"], {"ignore": ["id"]})


def test_a_composite_key_beats_a_price_that_happens_to_be_unique():
    cells = [(h, r, d) for h in "AB" for r in ("twin", "king") for d in range(1, 6)]
    lines = [f"{90 + n}.50,{h},{r},2026-05-0{d}" for n, (h, r, d) in enumerate(cells)]
    feed = init(save("rates.csv", "\n".join(["rate,hotel,room,night", *lines])))
    assert feed["key"] == ["hotel", "room", "night"]


def test_noise_is_ignored_respelling_is_declared_and_a_price_is_left_to_the_user():
    def rows(turn):
        return [
            {
                "sku": f"S{n}",
                "price": n + turn,
                "at": f"2026-01-0{turn}T10:00:00Z",
                "tags": ["a", "b"][:: (-1) ** turn],
                "weight": "1.5" + "0" * turn,
            }
            for n in range(12)
        ]

    feed = init(save("a.json", rows(1)), save("b.json", rows(2)))
    assert feed["policy"] == {"ignore": ["at"], "unordered": ["tags"], "numbers": ["weight"]}
    assert '# ignore = ["at", "price"]' in feed["text"]


TABLE = "Code,Städte,Menge\n" + "".join(f"K{n},Köln {n % 3},{n % 4}\n" for n in range(9))
LINES = "".join(json.dumps({"Code": f"K{n}", "a": 1}) + "\n" for n in range(9))
ELEMENTS = "".join(f"<r><Code>K{n}</Code>{'<t>ö</t>' * (n % 3)}</r>" for n in range(9))


def zipped(name, text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FILES = {
    "bom.csv": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": TABLE.replace(",", ";").encode("windows-1252"),
    "unicode.txt": TABLE.replace(",", "\t").encode("utf-16"),
    "pipes.txt": TABLE.replace(",", "|"),
    "titled.csv": "Stock report,,\nPrinted in May,,\n\n" + TABLE,
    "spaced.csv": TABLE.replace(",", ", "),
    "one column.csv": "Code\n" + "".join(f"K{n}\n" for n in range(9)),
    "packed.csv.gz": gzip.compress(TABLE.encode(), mtime=0),
    "packed.csv.bz2": bz2.compress(TABLE.encode()),
    "packed.zip": zipped("rows.jsonl", LINES),
    "table.parquet": parquet([{"Code": f"K{n}", "a": 1} for n in range(9)]),
    "latin.xml": f'<?xml version="1.0" encoding="ISO-8859-1"?><all>{ELEMENTS}</all>'.encode(
        "latin-1"
    ),
    "service": f"<Reply><Head>x</Head><Rows>{ELEMENTS}</Rows></Reply>",
    "lines.json": LINES,
    "no-extension": LINES,
    "nested.json": {
        "fields": [{"name": str(n)} for n in range(20)],
        "result": {"records": [json.loads(line) for line in LINES.splitlines()]},
    },
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_programs_save_them(name):
    assert init(save(name, FILES[name]))["key"] == ["Code"]
    counts = poll()
    assert (counts.rows, counts.new) == (9, 9)


def test_an_xml_child_that_repeats_is_named_as_a_list():
    assert init(save("a.xml", f"<all>{ELEMENTS}</all>"))["source"]["lists"] == ["t"]


def test_a_workbook_with_a_title_and_a_feed_file_in_another_folder():
    book = openpyxl.Workbook()
    for cells in [["Stock"], [], *(line.split(",") for line in TABLE.splitlines())]:
        book.active.append(cells)
    book.save("stock.xlsx")
    done = CliRunner().invoke(app, ["init", "stock.xlsx", "-o", "feeds/stock.toml"])
    assert (done.exit_code, poll("feeds/stock.toml").new) == (0, 9)


def test_names_with_quotes_and_control_characters_stay_text():
    name = 'a "b"\n\x1b[2J\x7f id'
    feed = init(save("odd.json", [{name: n} for n in range(5)]))
    assert feed["key"] == [name]
    assert "\x1b" not in feed["text"] + feed["said"]


def test_without_a_unique_key_it_says_so():
    feed = init(
        save("log.csv", "id,note\n1,a\n2,a\n" + "".join(f"1,b{n}\n" for n in range(30))),
        "--key",
        "id",
        status=3,
    )
    assert "The key is not unique" in feed["said"]
    assert "noise" not in feed["said"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "empty"),
        ("<html></html>", "HTML"),
        ("[]", "no rows"),
        ("[1, 2]", "not a JSON object"),
        ('{"a": 1}', "no list of objects"),
        ('{"rows": [{"a": 1}, {', "cut short"),
        (b"%PDF-1.7", "export it"),
    ],
)
def test_what_holds_no_rows_is_refused(content, said):
    with pytest.raises(StreamsError, match=said):
        init(save("thing", content))
    assert not Path("feed.toml").exists()


def test_a_feed_file_is_replaced_only_on_request():
    save("feed.toml", "# mine")
    with pytest.raises(StreamsError, match="--force"):
        init(save("a.csv", TABLE))
    assert init("a.csv", "--force")["key"] == ["Code"]


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, style = dict(parse_qsl(url.query)), url.path[1:]
        start = int(query.get("cursor") or query.get("offset") or 0)
        start += 10 * (int(query.get("page", 1)) - 1)
        rows = [{"id": n, "etag": os.urandom(9).hex()} for n in range(start, min(start + 10, 25))]
        following = start + 10 if start < 15 else None
        link = following and f"/{style}?offset={following}"
        replies = {
            "header": rows,
            "link": {"count": 25, "next": link, "results": rows},
            "cursor": {"data": rows, "meta": {"next_cursor": following and str(following)}},
            "page": {"items": rows, "total": 25},
            "offset": {"items": rows, "offset": start, "has_more": bool(following)},
            "unknown": {"items": [{"id": n} for n in range(10)], "total": 25},
            "private": rows,
        }
        given = query.get("api_key"), self.headers["X-Team"], self.headers["Authorization"]
        refused = style == "private" and given != ("s3/cret", "t0psecret", "Basic YW5uOnB3IWE=")
        self.send_response(401 if refused else 200)
        if style == "header" and link:
            self.send_header("Link", f'<{link}>; rel="next"')
        self.end_headers()
        self.wfile.write(json.dumps(replies[style]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("style", ["header", "link", "cursor", "page", "offset"])
def test_an_apis_paging_and_noise_are_found(api, style):
    feed = init(f"http://{api}/{style}")
    assert (feed["key"], feed["policy"]) == (["id"], {"ignore": ["etag"]})
    assert (poll().new, poll().unchanged) == (25, 25)


def test_paging_that_cannot_be_guessed_is_owned_up_to(api):
    feed = init(f"http://{api}/unknown", status=3)
    assert "Only the first page is read" in feed["said"]
    assert feed["source"]["total_at"] == "total"


def test_secrets_are_sent_but_neither_written_nor_shown(api):
    address = f"http://ann:pw%21a@{api}/private?api_key=s3%2Fcret&limit=10#access_token=abc123"
    feed = init(address, "--header", "X-Team: t0psecret")
    for secret in ("ann:", "pw%21a", "pw!a", "cret&", "s3/", "t0psecret", "abc123"):
        assert secret not in feed["text"] + feed["said"]
    assert feed["source"]["url"].endswith("/private?api_key=${SOURCE_API_KEY}&limit=10")
    assert poll().new == 10


@pytest.mark.parametrize(
    ("rest", "secret"),
    [
        ("/a?sv=2024-01-01&sig=abc", "abc"),
        ("/a?k=swordfish", "swordfish"),
        ("/a?whatever=hunter2", "hunter2"),
        ("/a?appid=12345", "12345"),
        ("/a?q=ghp_16C7e42F292c6912E7710c838347", "16C7"),
        ("/a?9f8e7d6c", "9f8e"),
        ("/v6/4f9a8b7c6d5e4f3a2b1c/latest.json", "4f9a"),
        ("/bot1234:AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw/updates", "AAHd"),
        ("/feeds/123e4567-e89b-12d3-a456-426614174000.csv", "e89b"),
        ("/token/opensesame/rows", "opensesame"),
        ("/rows;jsessionid=abc", "abc"),
    ],
)
def test_whatever_may_be_a_secret_leaves_the_address(rest, secret):
    assert secret not in without_secrets(f"https://api.example{rest}", Vault())


@pytest.mark.parametrize(
    "rest",
    [
        "/v2/constituents-financials_2024.csv",
        "/FeatureServer/0/query?where=1%3D1&outFields=*&f=geojson",
        "/issues?state=open&per_page=100&token=${MINE}",
    ],
)
def test_a_plain_address_stays_as_it_is(rest):
    assert without_secrets(f"https://api.example{rest}", Vault()) == f"https://api.example{rest}"


def test_a_table_without_a_header_needs_its_columns_named():
    save("a.csv", "101,red,5\n102,blue,6\n103,green,7\n")
    with pytest.raises(StreamsError, match=r"line 1 reads like a row.*3 columns with --columns"):
        init("a.csv")
    written = init("a.csv", "--columns", "id, colour,n")
    assert (written["key"], written["source"]["columns"]) == (["id"], ["id", "colour", "n"])
    assert poll().new == 3


@pytest.mark.parametrize(
    ("text", "is_row"),
    [
        ("A-1|red\nA-2|blue\n", True),
        ("ann,red\nbob,red\n", True),
        ("2026-01-01;1,5\n2026-01-02;2\n", True),
        ("2001,ann\n7,bob\n", True),
        ("country,2019,2020\nFR,5,6\nDE,7,8\n", False),
        ("size,1,2,3\nS,5,6,9\nM,7,8,2\n", False),
        ("id,500,1000\n1,5,6\n2,7,8\n", False),
        ("name,q1\nann,5\nbob,6\n", False),
        ("name,address1\nann,12b\nbob,Elm\n", False),
        ("name,city\nann,Oslo\nname,city\n", False),
    ],
)
def test_which_first_lines_read_like_a_row(text, is_row):
    first, *below = (re.split("[;|]" if re.search("[;|]", text) else ",", n) for n in text.split())
    assert reads_like_a_row(first, below) is is_row


@pytest.mark.parametrize("address", ["out", "out/*.csv", "out/part-00001-c000.csv"])
def test_an_export_in_parts(address):
    Path("out").mkdir()
    for name in ("_SUCCESS", ".part-00000-c000.csv.crc"):
        save(f"out/{name}", "")
    for number in range(2):
        save(f"out/part-0000{number}-c000.csv", f"id,n\n{number}1,5\n{number}2,5\n")
    assert init(address)["source"]["parts"] is True
    assert poll().new == 4


def test_the_sheet_is_written_down_where_there_are_several():
    for name, order in (("old.xlsx", "AB"), ("new.xlsx", "BA")):
        book = openpyxl.Workbook()
        del book["Sheet"]
        for title in order:
            book.create_sheet(title).append(["id"])
            book[title].append([title])
        book.save(name)
    written = init("old.xlsx", "new.xlsx")
    assert written["source"]["sheet"] == "A"
    assert "for --sheet: B" in written["said"]


def test_a_news_feed_is_partial():
    save("a.rss", "<rss><channel><item><guid>1</guid></item></channel></rss>")
    assert init("a.rss")["source"]["partial"] is True


@pytest.mark.parametrize(("second", "rows"), [("3,5\n4,5\n", 4), ("2,6\n3,5\n", 2)])
def test_files_are_parts_if_they_share_no_key(second, rows):
    save("north.csv", "id,n\n1,5\n2,5\n")
    save("south.csv", f"id,n\n{second}")
    init("*.csv")
    assert poll().new == rows
