"""`streams compare`, beside a DuckDB join."""

import sys

from ops.bench import catalog
from ops.bench.environment import CONTESTANTS, peers_python
from ops.bench.measure import Figures, check, run
from ops.bench.results import Result, Target

NO_SERVERS = True
OURS, PEER = "`streams compare`", "DuckDB join"


def race(_settings: dict[str, str], count: int, repeats: int) -> Result:
    figures, rows = Figures(), 5 * count
    expected = {"new": 0, "changed": catalog.changed(rows), "deleted": 0}
    files = [catalog.written(rows, snapshot, "csv") for snapshot in (1, 2)]
    commands = {
        OURS: [sys.executable, "-m", "streams", "compare", *files, "--json"],
        PEER: [peers_python(), CONTESTANTS / "duckdb_csv_join.py", *files],
    }
    for _ in range(repeats):
        for who, command in commands.items():
            usage, (*_, counts) = run(command)
            check(who, counts, expected)
            figures.add(who, 2, usage)
    lines = [f"| {rows:,} rows of nine columns | Wall s | CPU s | MiB |", "|---|--:|--:|--:|"]
    for who in commands:
        lines.append("| {} | {:.2f} | {:.2f} | {:.0f} |".format(who, *figures.median(who, 2)))
    ratio = figures.median(OURS, 2).wall / figures.median(PEER, 2).wall
    return Result("\n".join(lines), [Target(f"{OURS}: time, over the join's", ratio, most=1.5)])
