"""`streams.push` of a frame, beside `streams.poll` of the same rows in a file."""

import sys
from collections import defaultdict, deque
from statistics import median

from ops.bench import catalog
from ops.bench.environment import CONTESTANTS, BenchFeed
from ops.bench.measure import check, run
from ops.bench.results import Result, Target

NO_SERVERS = True
PUSH, PARQUET = "`push` of a Polars frame", "`poll` of its Parquet file"
_EXTENSIONS = {PUSH: "parquet", PARQUET: "parquet", "`poll` of JSON Lines": "jsonl"}


def race(_settings: dict[str, str], count: int, repeats: int) -> Result:
    rows, runs = 5 * count, defaultdict[str, list[list[float]]](list)
    order = deque(_EXTENSIONS)
    for _ in range(repeats):
        for who in order:
            feed = BenchFeed({})
            runs[who].append([_seconds(who, feed, rows, snapshot) for snapshot in (1, 2)])
            feed.discard()
        order.rotate()  # the gaps are so small that none should always run first
    medians = {who: list(map(median, zip(*each, strict=True))) for who, each in runs.items()}
    lines = [f"| {rows:,} rows | First load, s | Second snapshot, s |", "|---|--:|--:|"]
    lines += (f"| {who} | {first:.2f} | {second:.2f} |" for who, (first, second) in medians.items())
    targets = [
        Target(f"{PUSH}, {poll}: time, over that of its file", pushed / polled, most=1)
        for poll, pushed, polled in zip(
            ("first load", "second snapshot"), medians[PUSH], medians[PARQUET], strict=True
        )
    ]
    return Result("\n".join(lines), targets)


def _seconds(who: str, feed: BenchFeed, rows: int, snapshot: int) -> float:
    served = catalog.written(rows, snapshot, _EXTENSIONS[who])
    link = feed.point_at(served, f"rows{served.suffix}")
    source = f'[source]\ntype = "file"\npath = "{link.name}"\n'
    feed.file.write_text(f'name = "{feed.name}"\nkey = ["id"]\n{source}')
    command = [sys.executable, CONTESTANTS / "timed_poll.py", feed.file]
    _, (found,) = run([*command, link] if who == PUSH else command, feed.environment)
    check(who, found, {"new": rows} if snapshot == 1 else {"changed": catalog.changed(rows)})
    return float(found["seconds"])
