"""What the commands that run stages share."""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated, NoReturn

import typer

from streams.cli.exits import (
    DONE,
    LOOK,
    complain,
    exit_with_worst,
    reload_on_signal,
    stop_on_signal,
)
from streams.cli.output import print_json
from streams.cli.progress import row_progress
from streams.cli.views import print_summary
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.summary import Summary
from streams.core.rows.instants import time_text
from streams.delivery.sinks.runner import catch_up
from streams.feed.file import Feed
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.serve import serve
from streams.runtime.services import SERVICES
from streams.service.log import hushed
from streams.service.poll_log import POLL_EVENTS, listening
from streams.stages.poller.poll import PollOptions

Once = Annotated[bool, typer.Option("--once", help="Poll each scope once, report, and exit.")]


AllowDeletes = Annotated[
    bool,
    typer.Option("--allow-deletes", help="Let the first poll delete what the guard would keep."),
]


Rewind = Annotated[
    bool,
    typer.Option("--rewind", help="Let the first poll forget the cursor, and ask for no 304."),
]


def refuse_port(port: int | None) -> None:
    if port is not None:
        raise SettingsError("--metrics-port is for services: after --once, use `streams monitor`")


def serve_stages(
    paths: list[Path],
    kinds: Collection[str],
    host: str,
    port: int | None,
    options: PollOptions | None = None,
    rebuild: bool = False,
) -> None:
    from streams.admin.auditor import AUDIT_SERVICES

    chosen = {kind: (SERVICES | AUDIT_SERVICES)[kind] for kind in kinds}
    given = FeedFolder(paths), chosen, choose_mode(), options or PollOptions(), stop_on_signal()
    run = partial(serve, *given, reload=reload_on_signal(), rebuild=rebuild)
    if port is None:
        return run()
    from streams.monitor.metrics import StageMetrics, serving

    metrics = StageMetrics()
    with serving(host, port, metrics.registry, metrics.obstacles), listening(metrics.count_poll):
        run(on_stage=metrics.add_stage, on_rows=metrics.count_rows)


def each_once(
    paths: list[Path],
    options: PollOptions,
    work: Callable[[Feed, Mode, PollOptions, Event], int],
    *,
    sinks: bool = False,
) -> NoReturn:
    """One feed's failure does not keep the others from their poll. Sinks come after all polls."""
    if sys.stderr.isatty():
        hushed.update(POLL_EVENTS)
    mode, stop, folder = choose_mode(), stop_on_signal(), FeedFolder(paths)
    statuses = [complain(file.error) for file in folder.broken]
    began_at = time_text(datetime.now(UTC))
    for feed in _leaders_first(folder.feeds):
        try:
            with row_progress(feed.name) as progress:
                statuses.append(work(feed, mode, replace(options, progress=progress), stop))
        except StreamsError as error:
            named = len(folder.feeds) == 1 or feed.name in str(error)
            kind = SettingsError if isinstance(error, SettingsError) else StreamsError
            statuses.append(complain(error if named else kind(f"{feed.name}: {error}")))
    if sinks:
        statuses += catch_up_sinks(folder.feeds.values(), mode, stop, began_at).values()
    exit_with_worst(statuses)


def catch_up_sinks(
    feeds: Iterable[Feed], mode: Mode, stop: Event, now: str
) -> dict[tuple[str, str], int]:
    """Run the feeds' sinks to the end. Returns an exit status for each, by feed and name."""
    outcomes = catch_up(((feed, sink) for feed in feeds for sink in feed.sink), mode, stop, now)
    for (feed, name), reason in outcomes.items():
        if reason:
            complain(StreamsError(f"{feed}: the sink {name} has not caught up: {reason}"))
    return {names: LOOK if reason else DONE for names, reason in outcomes.items()}


def _leaders_first(feeds: dict[str, Feed]) -> list[Feed]:
    """The feeds in their order, except that each comes after the one whose keys are its scopes."""

    def depth(feed: Feed) -> int:
        for steps in range(len(feeds)):
            if feed.scopes is None or feed.scopes.feed not in feeds:
                return steps
            feed = feeds[feed.scopes.feed]
        return len(feeds)

    return sorted(feeds.values(), key=depth)


def report(summary: Summary, json: bool) -> int:
    """Print a run's report. Gives its exit status."""
    if json:
        print_json([summary.as_json()])
    else:
        print_summary(summary)
    if summary.outcome not in ("finished", "not_modified", "lost", "held_back"):
        return complain(StreamsError(f"{summary.feed}: poll {summary.outcome}: {summary.cause}"))
    return LOOK if summary.needs_attention else DONE
