"""Run the feeds' sinks, as a service of their own.

Example: streams sink feed.toml
"""

from datetime import UTC, datetime
from typing import Annotated

import typer

from streams.cli.exits import complain, exit_with_worst, stop_on_signal
from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort
from streams.cli.output import print_json, say
from streams.cli.stages import catch_up_sinks, refuse_port, serve_stages
from streams.core.errors import SettingsError
from streams.core.rows.instants import time_text
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode


def command(
    feeds: FeedFiles,
    once: Annotated[bool, typer.Option("--once", help="Exit when they have caught up.")] = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    folder = FeedFolder(feeds)
    if not folder.broken and not any(feed.sink for feed in folder.feeds.values()):
        raise SettingsError("no feed has a sink: add a [[sink]] table to a feed file")
    if not once:
        return serve_stages(feeds, ["sinks"], metrics_host, metrics_port)
    refuse_port(metrics_port)
    statuses = [complain(file.error) for file in folder.broken]
    now = time_text(datetime.now(UTC))
    outcomes = catch_up_sinks(folder.feeds.values(), choose_mode(), stop_on_signal(), now)
    for (feed, name), status in outcomes.items():
        if json:
            print_json([{"feed": feed, "sink": name, "caught_up": not status}])
        elif not status:
            say((feed, "bold"), f": {name} has caught up")
    exit_with_worst([*statuses, *outcomes.values()])
