"""What must be no slower, and no larger, than in the last release."""

import json
import random
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from statistics import median, quantiles
from typing import Any

import psycopg
import redis

from ops.bench import workload
from ops.bench.environment import CONTESTANTS, Inventory, last_release, with_new_database
from ops.bench.measure import check, run, start
from ops.bench.results import Result, Target

Settings = dict[str, str]
Figures = dict[str, float]
"""By name. Less is better."""
_DELAYS = 60
_NOISE = 1.05
"""Two runs of one release differ by about this much, so a time may too."""


def race(settings: Settings, count: int, repeats: int) -> Result:
    earlier = last_release(settings)
    compared: dict[str, dict[str, tuple[float, float]]] = {}
    Inventory(settings, count).warm_up()
    for mode, releases in (
        ("Embedded", ({"PYTHONPATH": earlier["PYTHONPATH"]}, {})),
        ("Kafka mode", (earlier, with_new_database(settings))),  # indexes fill by what they hold
    ):
        for measure in (_sizes, _small_poll, _many_scopes, _other_rows, _delay):
            then, now = (measure(release, count, repeats) for release in releases)
            compared.setdefault(mode, {}).update({name: (then[name], now[name]) for name in now})
    return judged(compared)


def judged(compared: dict[str, dict[str, tuple[float, float]]]) -> Result:
    """By mode and name, the last release's figure and today's."""
    lines = ["| | " + " | ".join(f"{mode}: last release | Now" for mode in compared) + " |"]
    lines.append("|---|" + "--:|--:|" * len(compared))
    targets = []
    for name in dict.fromkeys(name for pairs in compared.values() for name in pairs):
        cells = []
        for mode, pairs in compared.items():
            digits = 2 if name.endswith(", s") else 0
            cells += [f"{figure:,.{digits}f}" for figure in pairs.get(name, ())] or ["", ""]
            if name in pairs:
                work, _, unit = name.rpartition(", ")
                ratio, most = pairs[name][1] / pairs[name][0], 1.01 if unit == "bytes" else _NOISE
                targets.append(Target(f"{mode}, beside the last release. {work}", ratio, most=most))
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return Result("\n".join(lines), targets)


def _sizes(settings: Settings, count: int, _repeats: int) -> Figures:
    count //= 4
    feed, figures = Inventory(settings, count), {}
    (feed.folder / "rows.jsonl").touch()
    feed.call("run", "--once")  # so that the tables are there
    for snapshot, kind in ((1, "new"), (workload.ALL_CHANGED, "changed")):
        before = _ledger_bytes(feed)
        feed.run_once(snapshot)
        figures[f"The ledger for a {kind} row, bytes"] = (_ledger_bytes(feed) - before) / count
        if url := settings.get("STREAMS_REDIS_URL"):
            with redis.Redis.from_url(url) as client:
                names = client.scan_iter(f"*{feed.name}*", 1000)
                used = sum(client.memory_usage(name, samples=0) for name in names)
            figures[f"Redis for a key with a {kind} row, bytes"] = used / count
    feed.discard()
    return figures


def _ledger_bytes(feed: Inventory) -> int:
    """The entries, their indexes and what is kept beside them, without the differ's state."""
    tables = "'stored_entries', 'entry_runs', 'entry_blocks'"
    if url := feed.environment.get("STREAMS_DATABASE_URL"):
        sql = f"SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname IN ({tables})"
        with psycopg.connect(url) as connection:
            return int(next(connection.execute(sql))[0])
    with closing(sqlite3.connect(feed.folder / "home/streams.db")) as file:
        names = f"SELECT name FROM sqlite_schema WHERE tbl_name IN ({tables})"
        sql = f"SELECT sum(pgsize) FROM dbstat WHERE aggregate = 1 AND name IN ({names})"
        return int(next(file.execute(sql))[0])


def _write(feed: Inventory, name: str, rows: Any) -> None:
    (feed.folder / name).write_text("\n".join(map(json.dumps, rows)))


def _polled(feed: Inventory, expected: dict[str, int]) -> float:
    usage, (report,) = feed.call("run", "--once")
    check(feed.file.read_text(), report, expected)
    return usage.wall


def _small_poll(settings: Settings, _count: int, repeats: int) -> Figures:
    feed, seconds = Inventory(settings, 10), []
    for turn in range(2 * repeats + 2):
        _write(feed, "rows.jsonl", (workload.row(n, 1) | {"available": turn} for n in range(10)))
        seconds.append(_polled(feed, {"changed" if turn else "new": 10}))
    return {"A poll of 10 rows, s": median(seconds[1:])}


def _many_scopes(settings: Settings, count: int, _repeats: int) -> Figures:
    size, feed, figures = 100, Inventory(settings, count), {}
    scopes = [f"H{number:05}" for number in range(count // 500)]
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"'
    feed.configure(f"{source}\n[scopes]\nlist = {json.dumps(scopes)}")
    for snapshot, name, changes in (
        (1, "first load", {"new": size * len(scopes)}),
        (2, "1% changed", {"changed": len(scopes)}),
    ):
        for index, scope in enumerate(scopes):
            rows = (workload.row(index * size + n, snapshot) for n in range(size))
            _write(feed, f"{scope}.jsonl", rows)
        figures[f"{len(scopes)} scopes of {size} rows: {name}, s"] = _polled(feed, changes)
    feed.discard()
    return figures


def _shuffled(count: int, snapshot: int) -> Iterator[dict[str, Any]]:
    numbers = random.Random(snapshot).sample(range(count), count)
    return (workload.row(number, snapshot) for number in numbers)


def _nested(count: int, snapshot: int) -> Iterator[dict[str, Any]]:
    for row in (workload.row(number, snapshot) for number in range(count)):
        price = {"amounts": [row.pop("rate"), 0.5], "currency": row.pop("currency")}
        yield row | {"offer": {"price": price, "rules": [{"stay": row.pop("min_stay")}]}}


def _varying(count: int, snapshot: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        extras = {f"extra_{n}": n for n in (number % 53, number % 7 + 100)}
        yield workload.row(number, snapshot) | extras


_OTHER_ROWS: dict[str, Callable[[int, int], Iterator[dict[str, Any]]]] = {
    "rows in another order each time": _shuffled,
    "nested rows": _nested,
    "rows whose fields vary": _varying,
}


def _other_rows(settings: Settings, count: int, _repeats: int) -> Figures:
    count, figures = count // 4, {}
    for name, rows in _OTHER_ROWS.items():
        feed = Inventory(settings, count)
        for snapshot, poll, changes in (
            (1, "first load", {"new": count}),
            (2, "1% changed", {"changed": len(range(7, count, 100))}),
        ):
            _write(feed, "rows.jsonl", rows(count, snapshot))
            figures[f"{count:,} {name}: {poll}, s"] = _polled(feed, changes)
        feed.discard()
    return figures


def _delay(settings: Settings, count: int, _repeats: int) -> Figures:
    feed = Inventory(settings, workload.ROWS_PER_PROPERTY)
    rows = [workload.row(number, 1) for number in range(feed.count)]
    (feed.folder / "ticking.py").write_text(
        f"import time\nROWS = {rows!r}\n\n"
        "def rows():\n    return [ROWS[0] | {'available': time.time_ns()}, *ROWS[1:]]\n"
    )
    feed.configure('every = "150ms"\n[source]\ntype = "python"\nfunction = "ticking:rows"')
    feed.call("run", "--once")
    with ExitStack() as stack:
        start(stack, feed.command("run"), feed.environment)
        polls = min(_DELAYS, count // 200)
        subscriber = [sys.executable, CONTESTANTS / "delays.py", feed.name, polls]
        _, (heard,) = run(subscriber, feed.environment)
    cuts = quantiles(heard["delays"], n=2)
    return {"From the start of a 500-row poll to a subscriber: the median, ms": cuts[0] * 1000}
