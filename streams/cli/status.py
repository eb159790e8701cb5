"""The commands that watch feeds from outside."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort

if TYPE_CHECKING:
    from streams.monitor.facts import Status

Interval = Annotated[
    float,
    typer.Option("--interval", min=0.1, max=3600, metavar="SECONDS", help="Between two looks."),
]
_MONITOR_PORT = 9464
_ROUND_SECONDS_MAX = 120


def status(
    feeds: FeedFiles,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep looking, and plot lag and change rate.")
    ] = False,
    interval: Interval = 2,
    json: Json = False,
) -> None:
    """Say whether each feed is idle, behind or dead. Exits 3 if one is not healthy.

    Example: streams status feed.toml --watch
    """
    from streams.connections import Connections
    from streams.feed import load_feeds
    from streams.monitor.rounds import examine

    if watch:
        statuses = _watch(_rounds(feeds, interval), json)
    else:
        statuses = examine(load_feeds(feeds), Connections.from_environment(), stop_on_signal())
        _watch(iter([statuses]), json, plotted=False)
    raise typer.Exit(DONE if all(one.healthy for one in statuses) else LOOK)


def monitor(
    feeds: FeedFiles,
    metrics_port: MetricsPort = _MONITOR_PORT,
    metrics_host: MetricsHost = LOOPBACK,
    interval: Interval = 10,
) -> None:
    """Export lag and health to Prometheus. It logs each new finding too.

    Example: streams monitor feeds/ --metrics-port 9464
    """
    from streams.log import log
    from streams.monitor.endpoint import serving
    from streams.monitor.metrics import MonitorMetrics

    looks, metrics = _rounds(feeds, interval), MonitorMetrics(interval + _ROUND_SECONDS_MAX)
    standing: set[tuple[str, str, str | None]] = set()
    with serving(metrics_host, metrics_port or 0, metrics.registry, metrics.obstacles):
        for statuses in looks:
            metrics.statuses = statuses
            found = {(s.feed, f.code, f.group): f for s in statuses for f in s.findings}
            for feed, code, group in found.keys() - standing:
                new = found[feed, code, group]
                about = {"reason": new.message, "cause": new.cause, "next": new.next}
                log.warning("finding.raised", feed=feed, code=code, group=group, **about)
            for feed, cleared, group in standing - found.keys():
                log.info("finding.cleared", feed=feed, code=cleared, group=group)
            standing = set(found)


def _rounds(paths: list[Path], interval: float) -> "Iterator[list[Status]]":
    from streams.connections import Connections
    from streams.feed import load_feeds
    from streams.monitor.rounds import rounds

    return rounds(load_feeds(paths), Connections.from_environment(), interval, stop_on_signal())


def _watch(looks: "Iterator[list[Status]]", json: bool, plotted: bool = True) -> "list[Status]":
    """Show each round: on a terminal, in place of the one before. Gives the last."""
    from contextlib import nullcontext

    from rich.console import Group
    from rich.live import Live

    from streams.cli.json_lines import print_json
    from streams.cli.output import console, show
    from streams.cli.status_view import Plots, as_json, shown

    plots = Plots() if plotted else None
    in_place = plotted and not json and sys.stdout.isatty()
    statuses: list[Status] = []
    with Live(console=console(), auto_refresh=False) if in_place else nullcontext() as live:
        for statuses in looks:
            if json:
                print_json(map(as_json, statuses))
                continue
            if plots:
                for one in statuses:
                    plots.add(one)
            parts = [part for one in statuses for part in shown(one, plots)]
            if live:
                live.update(Group(*parts), refresh=True)
            else:
                show(parts)
    return statuses
