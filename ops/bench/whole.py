"""A whole `run --once` in each mode, beside dlt and a DuckDB join."""

import shutil

from ops.bench import workload
from ops.bench.environment import CONTESTANTS, FOLDER, Inventory, peers_python, scratch
from ops.bench.measure import Figures, check, run
from ops.bench.results import Result, Target

EMBEDDED, KAFKA, DLT, JOIN = "Embedded", "Kafka mode", "dlt `scd2`", "DuckDB join"


def race(settings: dict[str, str], count: int, repeats: int) -> Result:
    Inventory(settings, count).warm_up()
    figures, python = Figures(), peers_python()
    files = {snapshot: workload.written(FOLDER, count, snapshot) for snapshot in (1, 2)}
    for _ in range(repeats):
        for who, servers in ((EMBEDDED, {}), (KAFKA, settings)):
            feed = Inventory(servers, count)
            for snapshot in files:
                figures.add(who, snapshot, feed.run_once(snapshot))
            feed.discard()
        folder = scratch()
        for snapshot, file in files.items():
            usage, _ = run([python, CONTESTANTS / "dlt_scd2.py", folder, file])
            _, (counts,) = run([python, CONTESTANTS / "dlt_counts.py", folder])
            check(DLT, counts, workload.expected(count, snapshot))
            figures.add(DLT, snapshot, usage)
        usage, (counts,) = run([python, CONTESTANTS / "duckdb_join.py", *files.values()])
        check(JOIN, counts, workload.expected(count, 2))
        figures.add(JOIN, 2, usage)
        shutil.rmtree(folder)

    first, second = (
        {who: figures.median(who, snapshot).wall for who in contestants}
        for snapshot, contestants in (
            (1, (EMBEDDED, KAFKA, DLT)),
            (2, (EMBEDDED, KAFKA, DLT, JOIN)),
        )
    )
    targets = [
        Target(f"{who}, {name}: speed beside dlt", seconds[DLT] / seconds[who], least=least)
        for who, name, seconds, least in (
            (EMBEDDED, "first load", first, 2.2),
            (EMBEDDED, "second snapshot", second, 6.5),
            (KAFKA, "first load", first, 1.3),
            (KAFKA, "second snapshot", second, 4.5),
        )
    ]
    return Result(figures.table(), targets, {"First load": first, "1% changed": second})
