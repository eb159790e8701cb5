"""Every source, format, reader, sink and Python function, in units of a plain loop."""

import json
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from ops.bench import catalog
from ops.bench.environment import CONTESTANTS, BenchFeed
from ops.bench.measure import Usage, check, run
from ops.bench.results import Result, Target

NO_SERVERS = True
_WEBHOOK_SHARE = 20
"""A webhook takes a request for each delta, so it gets one row in so many."""


class Source(NamedTuple):
    extension: str
    settings: str = 'type = "file"\npath = "{file}"'
    most: tuple[float, float] | None = (2, 1)
    """The targets for a first load and for a second snapshot."""
    shape: Callable[[int, bool], catalog.Row] = catalog.plain
    share: int = 1
    """It gets one row in so many, since its rows are large."""


_FILE = Source("jsonl").settings
SOURCES = {
    "JSON Lines": Source("jsonl"),
    "CSV": Source("csv"),
    "Parquet": Source("parquet"),
    "SQL": Source("db", 'type = "sql"\nurl = "sqlite:///{file}"\nquery = "select * from items"'),
    "Paged HTTP": Source(
        "replies", 'type = "http"\nurl = "{url}"\nrows_at = "rows"\npaging.type = "page"'
    ),
    "With `[transform]`": Source(
        "jsonl", f'{_FILE}\n[transform]\nrename.title = "name"\ndrop = ["supplier"]'
    ),
    "With `numbers` and `timestamps`": Source(
        "csv", f'{_FILE}\n[policy]\nnumbers = ["price", "stock"]\ntimestamps = ["updated_at"]'
    ),
    "XML": Source("xml", f'{_FILE}\nrows_at = "catalog.item"', (3.5, 2.5)),
    "One JSON document": Source("json", f'{_FILE}\nrows_at = "rows"', None),
    "A workbook": Source("xlsx", most=None, share=5),
    "A command": Source(
        "jsonl", 'type = "command"\ncommand = ["cat", "{file}"]\nformat = "jsonl"', None
    ),
    "A Python function": Source("jsonl", 'type = "python"\nfunction = "listing:rows"', None),
    "300 columns": Source("jsonl", most=None, shape=catalog.wide, share=20),
    "Nested 12 deep": Source("jsonl", most=None, shape=catalog.deep, share=5),
    "Texts of 15 kB": Source("jsonl", most=None, shape=catalog.long, share=20),
}
_LISTING = """import json, pathlib

def rows():
    with pathlib.Path(__file__).with_name("rows.jsonl").open(encoding="utf-8") as file:
        yield from map(json.loads, file)
"""
_SINKS = {
    "The SQL sink's first load": 'type = "sql"\nurl = "sqlite:///mirror.db"\ntable = "items"',
    "The Parquet sink's first load": 'type = "files"\npath = "parquet"\nformat = "parquet"',
    "The JSON Lines sink's first load": 'type = "files"\npath = "lines"',
}
_MOST = {
    **dict.fromkeys(("`export`", "`changes`", "`subscribe`", "`tail`", "`ledger verify`"), 1.25),
    "`reconcile`": 1.9,
    "The SQL sink's first load": 2,
    "The Parquet sink's first load": 2,
    **{
        f"{name}, {poll}": most
        for name, source in SOURCES.items()
        for poll, most in zip(("first load", "second snapshot"), source.most or (), strict=False)
    },
}


class Timed(NamedTuple):
    seconds: float
    units: float


def race(_settings: dict[str, str], count: int, repeats: int) -> Result:
    runs: defaultdict[str, list[Timed]] = defaultdict(list)
    for _ in range(repeats):
        units: dict[Path, float] = {}
        for name, seconds, rows in measured({}, count // 2):
            if rows not in units or name.endswith(", first load"):
                units[rows] = _plain_loop(rows)
            runs[name].append(Timed(seconds, seconds / units[rows]))
    medians = {name: Timed(*map(median, zip(*each, strict=True))) for name, each in runs.items()}
    lines = [f"| Embedded, {count // 2:,} rows | Seconds | Units | Target |", "|---|--:|--:|--:|"]
    for name, (seconds, units) in medians.items():
        lines.append(f"| {name} | {seconds:.2f} | {units:.2f} | {_MOST.get(name, '')} |")
    targets = [
        Target(f"{name}: time, over the plain loop's", timed.units, most=_MOST[name])
        for name, timed in medians.items()
        if name in _MOST
    ]
    return Result("\n".join(lines), targets)


def measured(settings: dict[str, str], count: int) -> Iterator[tuple[str, float, Path]]:
    """Run each case in the mode that `settings` choose. Gives its seconds, and its rows' file."""
    for name, source in SOURCES.items():
        rows = max(count // source.share, 10)
        with _server() as server:
            feed = _Catalog(settings, source, rows, server)
            cases = [(f"{name}, first load", feed.load(1))]
            if name == "JSON Lines":
                cases += [*_readers(feed), *_sinks(feed), *_python_functions(feed)]
            cases.append((f"{name}, second snapshot", feed.load(2)))
        feed.discard()
        for case, usage in cases:
            print(f"{case}: {usage.wall:.2f} s", file=sys.stderr)
            yield case, usage.wall, catalog.written(rows, 1, "jsonl", source.shape)
    rows = max(count // _WEBHOOK_SHARE, 10)
    seconds = _webhook(settings, rows).wall
    yield "The webhook sink's first load", seconds, catalog.written(rows, 1, "jsonl")


def _plain_loop(file: Path) -> float:
    """The unit: the seconds that it takes to parse, write sorted and hash each row."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        with file.open(encoding="utf-8") as lines:
            for line in lines:
                sha256(json.dumps(json.loads(line), sort_keys=True).encode()).digest()
        times.append(time.perf_counter() - began)
    return median(times)


class _Server(ThreadingHTTPServer):
    """Serves a file's lines as the pages of an API, and counts what is posted to it."""

    pages: tuple[bytes, ...] = ()
    posts = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True
    server: _Server

    def do_GET(self) -> None:
        (page,) = map(int, parse_qs(urlsplit(self.path).query).get("page", ["1"]))
        self._answer(b"".join(self.server.pages[page - 1 : page]) or b'{"rows":[]}')

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts += 1
        self._answer(b"{}")

    def _answer(self, body: bytes) -> None:
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def _server() -> Iterator[_Server]:
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Catalog(BenchFeed):
    def __init__(self, settings: dict[str, str], source: Source, count: int, server: _Server):
        super().__init__(settings)
        self.count, self._source, self._server = count, source, server
        self._rows = self.folder / f"rows.{source.extension}"
        table = source.settings.format(file=self._rows, url=server.url)
        self.text = f'name = "{self.name}"\nkey = ["id"]\n[source]\n{table}\n'
        self.file.write_text(self.text)
        (self.folder / "listing.py").write_text(_LISTING)

    def load(self, snapshot: int) -> Usage:
        served = catalog.written(self.count, snapshot, self._source.extension, self._source.shape)
        self.point_at(served, self._rows.name)
        if self._source.extension == "replies":
            self._server.pages = tuple(served.read_bytes().splitlines())
        usage, (report,) = self.call("run", "--once")
        counts = {"new": self.count} if snapshot == 1 else {"changed": catalog.changed(self.count)}
        check(self.text, report, counts | {"rows": self.count})
        return usage

    def sink(self, table: str) -> Usage:
        """Add a sink for one run."""
        self.file.write_text(f'{self.text}[[sink]]\nname = "s{time.monotonic_ns()}"\n{table}\n')
        usage, (outcome,) = self.call("sink", "--once")
        check(table, outcome, {"caught_up": True})
        self.file.write_text(self.text)
        return usage


def _readers(feed: _Catalog) -> Iterator[tuple[str, Usage]]:
    for words, *flags in (
        ("export",),
        ("changes", "--since", "1d", "--json"),
        ("tail", "--from-start", "--no-follow", "--json"),
    ):
        yield f"`{words}`", run(feed.command(words, *flags), feed.environment, feed.count)[0]
    yield "`subscribe`", _from_python(feed, "subscribe", feed.count, feed.name)
    usage, (verdict,) = feed.call("ledger verify")
    check("ledger verify", verdict, {"ok": True, "entries": feed.count})
    yield "`ledger verify`", usage
    usage, (*_, summary) = feed.call("reconcile")
    check("reconcile", summary, {"ok": True, "rows": feed.count})
    yield "`reconcile`", usage


def _sinks(feed: _Catalog) -> Iterator[tuple[str, Usage]]:
    for name, table in _SINKS.items():
        yield name, feed.sink(table)
    shutil.rmtree(feed.folder / "parquet")  # which fails if the sink wrote nothing


def _python_functions(feed: _Catalog) -> Iterator[tuple[str, Usage]]:
    old, new = (catalog.written(feed.count, snapshot, "jsonl") for snapshot in (1, 2))
    for function, count, *arguments in (
        ("export", feed.count, feed.file),
        ("changes", feed.count, feed.name),
        ("compare", catalog.changed(feed.count), old, new),
        ("push", feed.count, f"{feed.name}-pushed", old),
    ):
        yield f"`streams.{function}`", _from_python(feed, function, count, *arguments)


def _from_python(feed: _Catalog, function: str, count: int, *arguments: Any) -> Usage:
    command = [sys.executable, CONTESTANTS / "from_python.py", function, *arguments]
    usage, (counted,) = run(command, feed.environment)
    check(function, counted, {"count": count})
    return usage


def _webhook(settings: dict[str, str], count: int) -> Usage:
    with _server() as server:
        feed = _Catalog(settings, Source("jsonl"), count, server)
        feed.load(1)
        usage = feed.sink(f'type = "webhook"\nurl = "{server.url}"')
        check("the webhook", {"posts": server.posts}, {"posts": count})
    feed.discard()
    return usage
