"""The console's pages, over a ledger with ten entries for each row."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from statistics import median
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import orjson

from ops.bench import workload
from ops.bench.environment import Inventory
from ops.bench.measure import check, environment_with, run
from ops.bench.results import Result, Target

NO_SERVERS = True
_POLLS, _SCOPES, _KEYLESS, _PAGE, _REQUESTS = 10, 20, 300, 50, 5
_CHANGE = '<li id="delta-'
_open = build_opener(ProxyHandler({})).open


def _fill(feed: Inventory) -> None:
    """Ten daily polls that each change every row, and one that leaves much to review."""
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
            address = line.split()[-1]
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


def race(_settings: dict[str, str], count: int, _repeats: int) -> Result:
    feed = Inventory({}, count)
    _fill(feed)
    with _console(feed) as address:
        times = {
            label: [_milliseconds(address + path, *expected) for _ in range(_REQUESTS)]
            for label, (path, *expected) in _pages(feed).items()
        }
    entries = f"{_POLLS * count:,} entries"
    lines = [f"| Page, over {entries} | Median | Slowest |", "|---|--:|--:|"]
    lines += (f"| {it} | {median(ms):.0f} ms | {max(ms):.0f} ms |" for it, ms in times.items())
    slowest = max(map(max, times.values()))
    target = Target(f"The console over {entries}: slowest page", slowest, most=300, unit=" ms")
    return Result("\n".join(lines), [target])
