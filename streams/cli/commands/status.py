"""Say whether each feed is idle, behind or dead. Exits 3 if one is not healthy.

Example: streams status feed.toml --watch
"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live

from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import FeedFiles, Interval, Json
from streams.cli.output import console, print_json, show
from streams.cli.status_view import Plots, shown
from streams.core.health import Status
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.monitor.watcher import Watchers, require_a_feed, rounds
from streams.queries.status import feed_status


def command(
    feeds: FeedFiles,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep looking, and plot lag and change rate.")
    ] = False,
    interval: Interval = 2,
    json: Json = False,
) -> None:
    folder, mode, stop = FeedFolder(feeds), choose_mode(), stop_on_signal()
    require_a_feed(folder, mode)
    if watch:
        statuses = _watch(rounds(folder, mode, interval, stop), json)
    else:
        statuses = Watchers(folder, mode).look(stop)
        _watch(iter([statuses]), json, plotted=False)
    raise typer.Exit(DONE if all(one.healthy for one in statuses) else LOOK)


def _watch(looks: Iterator[list[Status]], json: bool, plotted: bool = True) -> list[Status]:
    """Show each round: on a terminal, in place of the one before. Gives the last."""
    plots = Plots() if plotted else None
    in_place = plotted and not json and sys.stdout.isatty()
    statuses: list[Status] = []
    with Live(console=console(), auto_refresh=False) if in_place else nullcontext() as live:
        for statuses in looks:
            if json:
                print_json(map(feed_status, statuses))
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
