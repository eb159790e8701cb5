"""The console's pages, on SQLite and PostgreSQL, over ten entries for each of the usual rows."""

import html
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from statistics import median
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import orjson

from ops.bench import workload
from ops.bench.environment import Inventory
from ops.bench.measure import check, environment_with, run
from ops.bench.results import Result, Target

_POLLS, _SCOPES, _KEYLESS, _PAGE, _REQUESTS = 20, 20, 300, 50, 5
_NET_ROWS, _NET_COUNT = "Compare dates, first rows", "Compare dates, all counted"
_CHANGE = '<li id="delta-'
_open = build_opener(ProxyHandler({}), HTTPCookieProcessor()).open


def _fill(feed: Inventory) -> None:
    """Twenty daily polls that each change every row, and one that leaves much to review."""
    scopes, share = [f"region-{number}" for number in range(_SCOPES)], feed.count // _SCOPES
    feed.configure(f'[source]\ntype = "file"\npath = "{{scope}}.jsonl"\n[scopes]\nlist = {scopes}')
    snapshots = []
    for snapshot in (1, workload.ALL_CHANGED):
        lines = (orjson.dumps(row) + b"\n" for row in workload.rows(feed.count, snapshot))
        snapshots.append([b"".join(islice(lines, share)) for _ in scopes])
    for poll in range(_POLLS):
        for scope, text in zip(scopes, snapshots[poll % 2], strict=True):
            (feed.folder / f"{scope}.jsonl").write_bytes(text)
        feed.call("run", "--once", "--at", f"{_POLLS - poll}d")
    check("status", feed.call("status")[1][0], {"ledger_entries": _POLLS * feed.count})
    file = feed.folder / "region-0.jsonl"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[::2]))
    with (feed.folder / "region-1.jsonl").open("ab") as other:
        other.writelines(b'{"rate":%d}\n' % number for number in range(_KEYLESS))
    run(feed.command("run", "--once"), feed.environment, exit_status=3)


def _pages(feed: Inventory) -> dict[str, tuple[str, str, int]]:
    """Each page's address, a text on it, and how often that must occur."""
    home, first = f"/feeds/{feed.name}", workload.row(0, 1)
    row = urlencode([("scope", "region-0"), *(("key", first[name]) for name in workload.KEY)])
    filters = {
        "no filter": ("", _PAGE),
        "the oldest poll": (f"until={_POLLS * 24 - 12}h", _PAGE),
        "one scope, op and field": ("scope=region-7&op=changed&field=rate", _PAGE),
        "a field that never changed": ("op=changed&field=currency", 0),
        "a whole key": (row, _POLLS),
        "part of a key": (f"key=stay_date={first['stay_date']}", _PAGE),
        "part of a key that no row has": ("key=stay_date=none", 0),
    }
    return {
        "Feeds": ("/", "<article", 1),
        "A feed": (home, f"{_POLLS * feed.count:,} entries", 1),
        **{
            f"Changes: {label}": (f"{home}/changes?{query}", _CHANGE, items)
            for label, (query, items) in filters.items()
        },
        "A row, as it stood five days ago": (
            f"{home}/row?{row}&as_of=5d",
            "<small>version",
            _POLLS,
        ),
        "A key that is nearly a row's": (f"{home}/row?{row}+", "These are near it", 1),
        "Part of a key, misspelled, in any scope": (
            f"{home}/row?key=stay_date=1.1.2027",
            "No key is near it",
            1,
        ),
        "Columns": (f"{home}/columns", "currency</a>", 1),
        "Review: withheld deletes and quarantine": (
            f"{home}/review",
            f"Approve {feed.count // _SCOPES // 2:,} deletes",
            1,
        ),
        "Review: 50 withheld rows": (
            f"{home}/review?scope=region-0",
            '<li class="beside">',
            min(_PAGE, feed.count // _SCOPES // 2),
        ),
    }


@contextmanager
def _console(feed: Inventory) -> Iterator[str]:
    command, settings = feed.command("console", "--port", "0"), environment_with(feed.environment)
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not process.stdout or not (line := process.stdout.readline()):
                sys.exit("the console did not start")
            _open(line.split()[-1], timeout=60).close()  # which signs in
            address = line.split()[-1].partition("/?")[0]
            _open(f"{address}/api/v1/feeds", timeout=60).close()  # until it has the feed's health
            yield address
        finally:
            process.terminate()


def _milliseconds(address: str, text: str, times: int) -> float:
    began = time.perf_counter()
    with _open(address, timeout=60) as answer:
        page = answer.read().decode()
    seconds = time.perf_counter() - began
    check(address, {text: page.count(text)}, {text: times})
    return seconds * 1000


def _net_spans(feed: Inventory) -> dict[str, tuple[str, int]]:
    """Each span's query, and how many rows differ. A relative time is never answered twice."""
    return {
        f"{feed.count:,} entries, one for each row": ("since=36h&until=12h", feed.count),
        f"{feed.count:,} entries, twenty for each row": (
            f"since={_POLLS + 1}d&scope=region-7",
            feed.count // _SCOPES,
        ),
    }


def _net_milliseconds(address: str, rows: int) -> tuple[float, float]:
    """Time the net view's first page, and then its whole count, asking as its script does."""
    began, first = time.perf_counter(), 0.0
    while True:
        with _open(address, timeout=60) as answer:
            page = answer.read().decode()
        elapsed = (time.perf_counter() - began) * 1000
        first = first or elapsed * ('class="key"' in page)
        if not (again := re.search(r'data-from="([^"]*)"', page)):
            check(address, {"counted": f"{rows:,} rows differ" in page}, {"counted": True})
            return first, elapsed
        address = urljoin(address, html.unescape(again[1]))


def _measure(feed: Inventory) -> dict[str, Sequence[float]]:
    _fill(feed)
    with _console(feed) as address:
        times = {
            label: [_milliseconds(address + path, *expected) for _ in range(_REQUESTS)]
            for label, (path, *expected) in _pages(feed).items()
        }
        for label, (query, rows) in _net_spans(feed).items():
            net = f"{address}/feeds/{feed.name}/net?{query}"
            pairs = [_net_milliseconds(net, rows) for _ in range(_REQUESTS)]
            times[f"{_NET_ROWS}: {label}"], times[f"{_NET_COUNT}: {label}"] = zip(
                *pairs, strict=True
            )
    feed.discard()
    return times


def race(settings: dict[str, str], count: int, _repeats: int) -> Result:
    ledgers = {"SQLite": {}, "PostgreSQL": settings}
    times = {name: _measure(Inventory(given, count // 2)) for name, given in ledgers.items()}
    entries = f"{_POLLS * count // 2:,} entries"
    lines = [f"| Page, over {entries}: median, slowest | {' | '.join(times)} |", "|---|--:|--:|"]
    for label in times["SQLite"]:
        cells = (f"{median(ms[label]):,.0f}, {max(ms[label]):,.0f} ms" for ms in times.values())
        lines.append(f"| {label} | {' | '.join(cells)} |")
    targets = []
    for name, pages in times.items():
        usual = max(max(ms) for label, ms in pages.items() if not label.startswith("Compare"))
        net = max(max(ms) for label, ms in pages.items() if label.startswith(_NET_ROWS))
        targets += [
            Target(
                f"The console over {entries}, {name}: slowest page", usual, most=300, unit=" ms"
            ),
            Target(f"{_NET_ROWS} of {count // 2:,} entries, {name}", net, most=1000, unit=" ms"),
        ]
    return Result("\n".join(lines), targets)
