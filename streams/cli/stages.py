"""The commands that run stages."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from streams.cli.exits import DONE, FAILED, LOOK, complain, exit_with_worst, stop_on_signal
from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort
from streams.core.errors import SettingsError, StreamsError

if TYPE_CHECKING:
    from threading import Event

    from streams.connections import Connections
    from streams.core.summary import Summary
    from streams.feed import Feed
    from streams.stages.pipeline import Stage
    from streams.stages.poller import Orders

Once = Annotated[bool, typer.Option("--once", help="Poll each scope once, report, and exit.")]
AllowDeletes = Annotated[
    bool,
    typer.Option("--allow-deletes", help="Let the first poll delete what the guard would keep."),
]
Rewind = Annotated[
    bool,
    typer.Option("--rewind", help="Let the first poll forget the cursor, and ask for no 304."),
]


def run(
    feeds: FeedFiles,
    once: Once = False,
    allow_deletes: AllowDeletes = False,
    rewind: Rewind = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run all three stages, creating what is missing.

    Example: streams run feed.toml --once
    """
    from streams.stages.pipeline import STAGES, run_once
    from streams.stages.poller import Orders

    orders = Orders(allow_deletes=allow_deletes, rewind=rewind)
    if once:
        _refuse_port(metrics_port)
        _each_once(feeds, orders, lambda *given: report(run_once(*given), json))
    _serve(feeds, STAGES, metrics_host, metrics_port, orders)


def poll(
    feeds: FeedFiles,
    once: Once = False,
    allow_deletes: AllowDeletes = False,
    rewind: Rewind = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run the poller alone. In embedded mode this is the same as `run`.

    Example: streams poll feeds/
    """
    from streams.connections import Connections
    from streams.stages.poller import Orders

    if Connections.from_environment().embedded:
        return run(feeds, once, allow_deletes, rewind, json, metrics_port, metrics_host)
    orders = Orders(allow_deletes=allow_deletes, rewind=rewind)
    if once:
        _refuse_port(metrics_port)
        _each_once(feeds, orders, lambda *given: _publish(*given, json=json))
    _serve(feeds, ["poller"], metrics_host, metrics_port, orders)


def diff(
    feeds: FeedFiles,
    rebuild: Annotated[
        bool,
        typer.Option("--rebuild", help="First drop the state in Redis, so that it is rebuilt."),
    ] = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run one differ. Start more to share a feed's partitions.

    Example: streams diff feed.toml
    """
    _serve(feeds, ["differ"], metrics_host, metrics_port, rebuild=rebuild)


def write_ledger(
    feeds: FeedFiles,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run the ledger writer.

    Example: streams ledger write feed.toml
    """
    _serve(feeds, ["ledger writer"], metrics_host, metrics_port)


def _refuse_port(port: int | None) -> None:
    if port is not None:
        raise SettingsError("--metrics-port is for services: after --once, use `streams monitor`")


def _serve(
    paths: list[Path],
    stages: "Collection[Stage]",
    host: str,
    port: int | None,
    orders: "Orders | None" = None,
    rebuild: bool = False,
) -> None:
    from streams.connections import Connections
    from streams.feed import load_feeds
    from streams.stages.pipeline import serve
    from streams.stages.poller import Orders

    feeds, connections = load_feeds(paths), Connections.from_environment()
    given = feeds, stages, connections, orders or Orders(), stop_on_signal()
    if port is None:
        return serve(*given, rebuild=rebuild)
    from streams.monitor.endpoint import serving
    from streams.monitor.metrics import StageMetrics
    from streams.stages.reporting import listening

    metrics = StageMetrics()
    with serving(host, port, metrics.registry, metrics.obstacles), listening(metrics.count_poll):
        serve(*given, rebuild=rebuild, on_stage=metrics.add_stage, on_rows=metrics.count_rows)


def _each_once(
    paths: list[Path], orders: "Orders", work: "Callable[[Feed, Connections, Orders, Event], int]"
) -> NoReturn:
    """One feed's failure does not keep the others from their poll."""
    from dataclasses import replace

    from streams.cli.progress import row_progress
    from streams.connections import Connections
    from streams.feed import load_feeds
    from streams.log import hushed
    from streams.stages.reporting import POLL_EVENTS

    if sys.stderr.isatty():
        hushed.update(POLL_EVENTS)
    connections, stop, statuses = Connections.from_environment(), stop_on_signal(), []
    for feed in load_feeds(paths):
        try:
            with row_progress(feed.name) as progress:
                statuses.append(work(feed, connections, replace(orders, progress=progress), stop))
        except StreamsError as error:
            statuses.append(complain(error))
    exit_with_worst(statuses)


def report(summary: "Summary", json: bool) -> int:
    """Print a run's report. Gives its exit status."""
    if json:
        from streams.cli.json_lines import print_json

        print_json([summary.as_json()])
    else:
        from streams.cli.views import print_summary

        print_summary(summary)
    if summary.outcome not in ("finished", "not_modified", "lost"):
        return complain(StreamsError(f"{summary.feed}: poll {summary.outcome}: {summary.cause}"))
    return LOOK if summary.needs_attention else DONE


def _publish(
    feed: "Feed", connections: "Connections", orders: "Orders", stop: "Event", *, json: bool
) -> int:
    from streams.cli.json_lines import print_json
    from streams.cli.output import say
    from streams.sources import list_scopes
    from streams.stages.pipeline import open_poller
    from streams.stages.schedule import poll_once

    with open_poller(feed, connections, stop) as poller:
        polls = poll_once(poller, list_scopes(feed), orders)
    status = DONE
    for polled in polls:
        name = f"{feed.name} {polled.scope}".strip()
        if json:
            print_json([{"feed": feed.name, **vars(polled)}])
        else:
            doubt = f"; deletes withheld: {polled.reason}" if polled.reason else ""
            doubt = doubt if polled.outcome == "finished" else f"; {polled.outcome}"
            say(f"{name}: {polled.rows:,} rows published, {polled.invalid:,} invalid{doubt}")
        if polled.outcome == "failed":
            status = complain(StreamsError(f"{name}: poll failed: {polled.reason}"))
        elif (polled.reason or polled.invalid) and status != FAILED:
            status = LOOK
    return status
