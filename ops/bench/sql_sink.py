"""The SQL sink's first load into PostgreSQL, beside the ledger writer's for the same rows."""

import os
import subprocess
import time
from collections.abc import Callable
from statistics import median

import psycopg

from ops.bench.environment import Inventory
from ops.bench.measure import check
from ops.bench.results import Result, Target
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.topics import END, Admin
from streams.feed.connections import Connections

_PATIENCE_SECONDS = 1800
_SINK = '[[sink]]\nname = "mirror"\ntype = "sql"\nurl = "{url}"\ntable = "public.mirror"\n'


def race(settings: dict[str, str], count: int, repeats: int) -> Result:
    times = [_first_loads(settings, count) for _ in range(repeats)]
    writer, sink = (median(column) for column in zip(*times, strict=True))
    lines = [
        f"| First load of {count:,} rows, alone, from the start of its process | Seconds |",
        "|---|--:|",
        f"| The ledger writer | {writer:.1f} |",
        f"| The SQL sink | {sink:.1f} |",
    ]
    work = "The SQL sink's first load, against the ledger writer's"
    return Result("\n".join(lines), [Target(work, sink / writer, most=1)])


def _first_loads(settings: dict[str, str], count: int) -> tuple[float, float]:
    url = settings["STREAMS_DATABASE_URL"]
    feed = Inventory(settings, count, tables=_SINK.format(url=url))
    feed.serve(1)
    feed.call("poll", "--once")
    admin = Admin(Cluster(Connections(kafka=settings["STREAMS_KAFKA"])))
    topic = f"{feed.name}.deltas"
    partitions = range(admin.deltas_topic(feed.name).partitions)

    def differ_is_done() -> bool:
        return sum(admin.offsets(topic, partitions, END).values()) >= count

    with psycopg.connect(url, autocommit=True) as database:

        def entries() -> int:
            sql = """SELECT sum((SELECT coalesce(max(seq), 0) FROM streams.stored_entries
                WHERE feed = %s AND epoch = 1 AND partition = n)) FROM generate_series(0, 63) n"""
            return int(next(database.execute(sql, [feed.name]))[0])

        _until(feed, "diff", differ_is_done)
        writer = _until(feed, "ledger write", lambda: entries() == count)
        usage, (outcome,) = feed.call("sink", "--once")
        ((rows,),) = database.execute("SELECT count(*) FROM public.mirror")
        check("the SQL sink", outcome | {"rows": rows}, {"caught_up": True, "rows": count})
        database.execute("DROP TABLE public.mirror, public.streams_sinks")
    feed.discard()
    return writer, usage.wall


def _until(feed: Inventory, words: str, is_done: Callable[[], bool]) -> float:
    """Run a stage until it is done. Returns the seconds that took."""
    environment = {n: v for n, v in os.environ.items() if "STREAMS_" not in n} | feed.environment
    began = time.monotonic()
    with subprocess.Popen(feed.command(words), env=environment, stderr=subprocess.DEVNULL) as stage:
        try:
            while not is_done():
                if stage.poll() is not None or time.monotonic() - began > _PATIENCE_SECONDS:
                    raise RuntimeError(f"`streams {words}` did not finish")
                time.sleep(0.05)
            return time.monotonic() - began
        finally:
            stage.terminate()
