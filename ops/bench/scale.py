"""Ten times the rows, in each mode."""

from collections.abc import Iterator

from ops.bench.environment import Inventory
from ops.bench.measure import Usage, check, run
from ops.bench.results import Result, Target

_POLLS = ("first load", "second snapshot")


def race(settings: dict[str, str], count: int, _repeats: int) -> Result:
    lines = [
        f"| {10 * count:,} rows | Seconds | × the time of {count:,} | CPU s | MiB |",
        "|---|--:|--:|--:|--:|",
    ]
    Inventory(settings, count).warm_up()
    small, large, targets = dict(_work(settings, count)), dict(_work(settings, 10 * count)), []
    for name, usage in large.items():
        growth = usage.wall / small[name].wall
        cells = f"{usage.wall:.1f} | {growth:.1f} | {usage.cpu:.1f} | {usage.mebibytes:.0f}"
        lines.append(f"| {name} | {cells} |")
        targets += (
            Target(f"{name}, ten times the rows: time", growth, most=12),
            Target(f"{name}, ten times the rows: memory", usage.mebibytes, most=400, unit=" MiB"),
        )
    return Result("\n".join(lines), targets)


def _work(settings: dict[str, str], count: int) -> Iterator[tuple[str, Usage]]:
    embedded, kafka = Inventory({}, count), Inventory(settings, count)
    for mode, feed in (("Embedded", embedded), ("Kafka mode", kafka)):
        for snapshot, name in enumerate(_POLLS, 1):
            yield f"{mode}, {name}", feed.run_once(snapshot)
    yield "`reconcile`", _reconcile(embedded)
    yield "`reprocess`", _reprocess(kafka)
    yield "`check`", _check(Inventory({}, count))
    yield "`export`", _export(embedded)
    embedded.discard()


def _reconcile(feed: Inventory) -> Usage:
    usage, (*_, summary) = feed.call("reconcile")
    check("reconcile", summary, {"ok": True, "rows": feed.count})
    return usage


def _reprocess(feed: Inventory) -> Usage:
    usage, (found,) = feed.call("reprocess", "--dry-run")
    check("reprocess", found, {"polls": 2, "changed": feed.count // 100})
    return usage


def _check(feed: Inventory) -> Usage:
    feed.serve(1)
    usage, (found,) = feed.call("check")
    check("check", found["poll"], {"new": feed.count})
    return usage


def _export(feed: Inventory) -> Usage:
    return run(feed.command("export"), feed.environment, lines=feed.count)[0]
