"""What the brokers and Redis are asked for, and how long a rebuild takes."""

import redis

from ops.bench.environment import FOLDER, Inventory
from ops.bench.measure import check


def race(settings: dict[str, str], count: int, _repeats: int) -> str:
    client, feed = redis.Redis.from_url(settings["STREAMS_REDIS_URL"]), Inventory(settings, count)
    feed.run_once(1)
    figures = {}
    for kind in ("snapshots", "deltas"):
        logs = FOLDER.glob(f"scratch/*/kafka/**/{feed.name}.{kind}-*/*.log")
        size = sum(file.stat().st_size for file in logs)
        figures[f"Broker bytes for a row on the {kind} topic"] = f"{size / count:.0f}"

    before = client.info("persistence")["rdb_changes_since_last_save"]
    check("an unchanged poll", feed.call("run", "--once", "--rewind")[1][0], {"unchanged": count})
    writes = client.info("persistence")["rdb_changes_since_last_save"] - before
    figures[f"Redis writes for an unchanged poll of {count:,} rows"] = str(writes)

    client.delete(*client.scan_iter(f"*{feed.name}*"))
    usage, (report,) = feed.call("run", "--once", "--rewind")
    check("a poll after the loss of Redis", report, {"unchanged": count})
    figures[f"A rebuild of {count:,} keys from an empty Redis, with a poll"] = f"{usage.wall:.1f} s"
    lines = (f"| {name} | {figure} |" for name, figure in figures.items())
    return "\n".join(["| Kafka mode | |", "|---|--:|", *lines])
