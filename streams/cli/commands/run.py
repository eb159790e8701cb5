"""Run all three stages and the sinks, creating what is missing.

Example: streams run feed.toml --once
"""

from contextlib import ExitStack
from dataclasses import replace
from threading import Event
from typing import Annotated

import typer

from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort, OnlyScope, Why
from streams.cli.stages import (
    AllowDeletes,
    Once,
    Rewind,
    each_once,
    refuse_port,
    report,
    serve_stages,
)
from streams.core.errors import SettingsError
from streams.feed.file import Feed
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.queries.page import feed_time
from streams.runtime.pipeline import run_once
from streams.runtime.services import SERVICES
from streams.stages.poller.poll import PollOptions


def command(
    feeds: FeedFiles,
    once: Once = False,
    allow_deletes: AllowDeletes = False,
    rewind: Rewind = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    console: Annotated[
        int | None,
        typer.Option(
            "--console", min=0, max=65535, metavar="PORT", help="Serve the console on loopback."
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option("--at", metavar="TIME", help="With --once: poll as of this past time."),
    ] = None,
    scope: OnlyScope = None,
    reason: Why = "",
) -> None:
    if not once and (at, scope) != (None, None):
        raise SettingsError("--at and --scope are for one poll: pass --once too")
    if once and console is not None:
        raise SettingsError("--console is for services: after --once, use `streams console`")
    if reason and at is None and not allow_deletes:
        raise SettingsError("--reason is recorded with --at or --allow-deletes: pass one too")
    options = PollOptions(allow_deletes=allow_deletes, rewind=rewind, reason=reason)

    def poll(feed: Feed, mode: Mode, given: PollOptions, stop: Event) -> int:
        timed = given if at is None else replace(given, at=feed_time(feed, at))
        return report(run_once(feed, mode, timed, stop, only_scope=scope), json)

    if once:
        refuse_port(metrics_port)
        each_once(feeds, options, poll, sinks=True)
    with ExitStack() as stack:
        if console is not None:
            from streams.web.server import serving

            stack.enter_context(serving(FeedFolder(feeds), choose_mode(), LOOPBACK, console))
        serve_stages(feeds, [*SERVICES, "declared auditor"], metrics_host, metrics_port, options)
