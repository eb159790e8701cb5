"""The commands that run the stages and the sinks."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated, NoReturn

import typer

from streams.cli.exits import (
    DONE,
    FAILED,
    LOOK,
    complain,
    exit_with_worst,
    of_feed,
    on_reload,
    reload_on_signal,
    stop_on_signal,
)
from streams.cli.options import LOOPBACK, FeedFiles, Json, MetricsHost, MetricsPort, OnlyScope, Why
from streams.cli.output import print_json, print_summary, say
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.summary import Summary
from streams.feed.file import Feed
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.queries.page import feed_time
from streams.runtime.pipeline import catch_up, open_poller, run_once
from streams.service.deadline import now_text
from streams.service.log import hushed, log
from streams.service.poll_log import POLL_EVENTS, listening
from streams.service.processes import spare_process
from streams.service.progress import progress
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import poll_once, unpaused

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


@contextmanager
def open_console(
    folder: FeedFolder, mode: Mode, host: str, port: int, json: bool = False
) -> Iterator[None]:
    """Serve the console, and print its address. That may hold a token, so it is never logged."""
    from streams.web.access import Access
    from streams.web.server import serving

    access = Access.from_environment(host)
    on_reload(access.reload)
    with serving(folder, mode, host, port, access) as address:
        if json:
            print_json([{"console": address}])
        else:
            say("The console is at ", (address, "bold"))
        yield


def serve_stages(
    paths: list[Path],
    kinds: Collection[str],
    host: str,
    port: int | None,
    options: PollOptions | None = None,
    rebuild: bool = False,
) -> None:
    from streams.admin.auditor import AUDIT_SERVICES
    from streams.runtime.serve import serve
    from streams.runtime.services import SERVICES

    log.hand_to_structlog()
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
    began_at = now_text()
    # Beside other feeds, one whose rows are pushed has only its sinks run.
    polled = {name: feed for name, feed in folder.feeds.items() if feed.source} or folder.feeds
    for feed in _leaders_first(polled):
        try:
            with progress.showing(feed.name):
                statuses.append(work(feed, mode, replace(options, progress=progress.advance), stop))
        except StreamsError as error:
            statuses.append(complain(of_feed(feed.name, error) if len(polled) > 1 else error))
    if sinks:
        statuses += catch_up_sinks(folder.feeds.values(), mode, stop, began_at).values()
    exit_with_worst(statuses)


def catch_up_sinks(
    feeds: Iterable[Feed], mode: Mode, stop: Event, now: str
) -> dict[tuple[str, str], int]:
    """Run the feeds' sinks to the end. Returns an exit status for each, by feed and name."""
    with progress.showing("sinks"):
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


def run_command(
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
    """Run all three stages and the sinks, creating what is missing.

    Example: streams run feed.toml --once
    """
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

    with ExitStack() as stack:
        choose_mode()  # so that the spare has its modules
        stack.enter_context(spare_process())
        if once:
            refuse_port(metrics_port)
            each_once(feeds, options, poll, sinks=True)
        if console is not None:
            folder = FeedFolder(feeds)
            stack.enter_context(open_console(folder, choose_mode(), LOOPBACK, console, json))
        from streams.runtime.services import SERVICES

        serve_stages(feeds, [*SERVICES, "declared auditor"], metrics_host, metrics_port, options)


def poll_command(
    feeds: FeedFiles,
    once: Once = False,
    allow_deletes: AllowDeletes = False,
    rewind: Rewind = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    reason: Why = "",
) -> None:
    """Run the poller alone. In embedded mode this is the same as `run`.

    Example: streams poll feeds/
    """
    if "differ" not in choose_mode().stages:
        return run_command(
            feeds, once, allow_deletes, rewind, json, metrics_port, metrics_host, reason=reason
        )
    options = PollOptions(allow_deletes=allow_deletes, rewind=rewind, reason=reason)
    if once:
        refuse_port(metrics_port)
        each_once(feeds, options, lambda *given: _publish(*given, json=json))
    serve_stages(feeds, ["poller"], metrics_host, metrics_port, options)


def _publish(feed: Feed, mode: Mode, options: PollOptions, stop: Event, *, json: bool) -> int:
    with open_poller(feed, mode, stop) as poller:
        scopes, pauses = unpaused(poller, poller.scopes.to_poll(poller.epoch, stop))
        polls = poll_once(poller, scopes, options)
    for note in pauses:
        log.info("poll.paused", feed=feed.name, reason=note)
    status = DONE
    for polled in polls:
        name = f"{feed.name} {polled.scope}".strip()
        if json:
            print_json([{"feed": feed.name, **vars(polled)}])
        else:
            doubt = f"; deletes withheld: {polled.reason}" if polled.reason else ""
            doubt = doubt if polled.outcome == "finished" else f"; {polled.outcome}"
            doubt += f": {polled.reason}" if polled.outcome == "held_back" else ""
            say(f"{name}: {polled.rows:,} rows published, {polled.invalid:,} invalid{doubt}")
        if polled.outcome == "failed":
            status = complain(StreamsError(f"{name}: poll failed: {polled.reason}"))
        elif (polled.reason or polled.invalid) and status != FAILED:
            status = LOOK
    return status


def diff_command(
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
    serve_stages(feeds, ["differ"], metrics_host, metrics_port, rebuild=rebuild)


def sink_command(
    feeds: FeedFiles,
    once: Annotated[bool, typer.Option("--once", help="Exit when they have caught up.")] = False,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run the feeds' sinks, as a service of their own.

    Example: streams sink feed.toml
    """
    folder = FeedFolder(feeds)
    if not folder.broken and not any(feed.sink for feed in folder.feeds.values()):
        raise SettingsError("no feed has a sink: add a [[sink]] table to a feed file")
    if not once:
        return serve_stages(feeds, ["sinks"], metrics_host, metrics_port)
    refuse_port(metrics_port)
    statuses = [complain(file.error) for file in folder.broken]
    now = now_text()
    outcomes = catch_up_sinks(folder.feeds.values(), choose_mode(), stop_on_signal(), now)
    for (feed, name), status in outcomes.items():
        if json:
            print_json([{"feed": feed, "sink": name, "caught_up": not status}])
        elif not status:
            say((feed, "bold"), f": {name} has caught up")
    exit_with_worst([*statuses, *outcomes.values()])


def ledger_write_command(
    feeds: FeedFiles,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
) -> None:
    """Run the ledger writer.

    Example: streams ledger write feed.toml
    """
    serve_stages(feeds, ["ledger writer"], metrics_host, metrics_port)
