"""The commands that show how feeds are doing."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from streams.cli.context import FeedOrName, FeedsOrNames, for_each_feed, open_folder
from streams.cli.exits import DONE, LOOK, reload_on_signal, stop_on_signal
from streams.cli.options import (
    LOOPBACK,
    EpochNumber,
    Interval,
    Json,
    MetricsHost,
    MetricsPort,
    OnlyScope,
)
from streams.cli.output import (
    brief,
    console,
    count_parts,
    line,
    print_heading,
    print_json,
    say,
    show,
)
from streams.core.health import NOTICES, Code, Status, moment, span
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.monitor.watcher import Watchers, require_a_feed, rounds
from streams.queries.page import ITEMS_MAX, every_item
from streams.queries.polls import Poll, polls
from streams.queries.status import BAD_STATES, STALEST_SCOPES, feed_status, state_of
from streams.service.log import log
from streams.service.progress import progress

_PARTITIONS_SHOWN = 12
_PAUSES_SHOWN = 5
_PLOT_POINTS = 40
_BARS = "▁▂▃▄▅▆▇█"
_MONITOR_PORT = 9464
_ROUND_SECONDS_MAX = 120
_NAMES = ("feed", "code", "group", "subject")
_TEXT = ("began", "scope", "outcome")


class Plots:
    """The last few looks at each feed."""

    def __init__(self) -> None:
        self._points: defaultdict[tuple[str, str], deque[float]] = defaultdict(
            lambda: deque(maxlen=_PLOT_POINTS)
        )
        self._entries: dict[str, tuple[float, int]] = {}

    def add(self, status: Status) -> None:
        self._points[status.feed, "lag"].append(sum(group.rows for group in status.groups))
        if status.polls:
            if before := self._entries.get(status.feed):
                rate = (status.polls.entries - before[1]) / max(status.at - before[0], 0.001)
                self._points[status.feed, "changes"].append(max(rate, 0))
            self._entries[status.feed] = status.at, status.polls.entries

    def lines(self, feed: str) -> Iterator[Text]:
        for name, unit in (("lag", "rows"), ("changes", "a second")):
            if points := self._points[feed, name]:
                now = f"  {round(points[-1], 1):,} {unit}, at most {round(max(points), 1):,}"
                yield line((f"  {name:11}", "dim"), (sparkline(points), "cyan"), now)


def sparkline(points: Sequence[float]) -> str:
    """Draw a bar for each point. Only zero gets the lowest."""
    top = max(points)
    return "".join(_BARS[1 + int(point / top * 6)] if point else _BARS[0] for point in points)


def shown(status: Status, plots: Plots | None = None) -> Iterator[RenderableType]:
    verdict = ("healthy", "bold green") if status.healthy else ("needs attention", "bold red")
    yield line((status.feed, "bold"), ": ", verdict)
    for halt in [status.removed] if status.removed else status.pauses[:_PAUSES_SHOWN]:
        label = "removed" if status.removed else "paused"
        scope, why = (
            f"scope {halt.scope}, " if halt.scope else "",
            halt.reason and f": {halt.reason}",
        )
        ago = span(status.at - moment(halt.at))
        yield line((f"  {label:11}", "yellow"), f"{scope}{ago} ago by {halt.by}{why}")
    if polls := status.polls:
        if polls.last and polls.finished_at:
            ago = f"{span(status.at - polls.finished_at)} ago, "
            yield line(("  last poll  ", "dim"), ago, *count_parts(polls.last))
        if (due := status.next_poll_at) is not None:
            when = f"in {span(due - status.at)}" if due > status.at else "due now"
            yield line(("  next poll  ", "dim"), when)
        if any(scope.name for scope in polls.scopes):
            ages = (
                f"{s.name} ({span(status.at - s.finished_at) if s.finished_at else 'never'})"
                for s in polls.stalest[:STALEST_SCOPES]
            )
            yield line(("  stalest    ", "dim"), ", ".join(ages))
        yield line(("  ledger     ", "dim"), f"{polls.entries:,} entries")
    if plots:
        yield from plots.lines(status.feed)
    if status.groups:
        yield Padding(_table(status), (0, 0, 0, 2), expand=False)
    for finding in status.findings:
        mark = ("  note: ", "yellow") if finding.code in NOTICES else ("  problem: ", "bold red")
        yield line(mark, finding.message)
        yield line(("    cause: ", "dim"), finding.cause)
        yield line(("    next:  ", "dim"), (finding.next, "cyan"))


def _fleet(statuses: list[Status], plots: Plots | None) -> Iterator[RenderableType]:
    """A line for each feed, and then the details of those that need a person."""
    width = max((len(status.feed) for status in statuses), default=0)
    for status in statuses:
        word, style = "healthy", "green"
        if not status.healthy:
            word, style = "needs attention", "bold red"
        elif status.removed or status.paused:
            word, style = "removed" if status.removed else "paused", "yellow"
        name = f"{status.feed:{width}}  "
        yield line((name, "bold"), (f"{word:15}  ", style), _gist(status))
    for status in statuses:
        if not status.healthy:
            yield line()
            yield from shown(status, plots)


def _gist(status: Status) -> str:
    polls = status.polls
    if status.worst:
        return status.worst.message
    if not (polls and polls.last and polls.finished_at):
        return ""
    behind = max((group.seconds for group in status.groups if group.messages), default=None)
    return (
        f"polled {span(status.at - polls.finished_at)} ago: {polls.last.counts.rows:,} rows, "
        f"{polls.last.deltas:,} deltas{'' if behind is None else f'; {span(behind)} behind'}"
    )


def _table(status: Status) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("consumer", overflow="fold")
    table.add_column("state")
    for heading in ("members", "lag", "oldest", "catch-up", "retention"):
        table.add_column(heading, justify="right")
    for group in status.groups:
        state = state_of(status, group)
        style = "red" if state in BAD_STATES.values() else "yellow" if group.messages else "green"
        table.add_row(
            line(group.name if group.role in ("subscriber", "sink") else group.role),
            line((state, style)),
            "-" if group.members is None else str(group.members),
            f"{group.rows:,}",
            *(
                _span(seconds) if group.messages else "-"
                for seconds in (group.seconds, group.catch_up_seconds, group.retention_left)
            ),
        )
        behind = [lag for lag in group.partitions if lag.messages]
        behind.sort(key=lambda lag: -lag.seconds)
        for lag in behind[:_PARTITIONS_SHOWN] if len(group.partitions) > 1 else []:
            name = f"  {lag.topic.rpartition('.')[2]} {lag.partition}"
            cells = f"{lag.rows:,}", span(lag.seconds), "", _span(lag.retention_left)
            table.add_row(name, "", "", *cells, style="dim")
    return table


def _span(seconds: float | None) -> str:
    return "-" if seconds is None else span(seconds)


def _watched(feeds: list[str], mode: Mode) -> FeedFolder:
    require_a_feed(folder := open_folder(feeds, mode), mode)
    return folder


def status_command(
    feeds: FeedsOrNames,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep looking, and plot lag and change rate.")
    ] = False,
    interval: Interval = 2,
    json: Json = False,
) -> None:
    """Say whether each feed is idle, behind or dead. Exits 3 if one is not healthy.

    Several feeds get a line each, the worst first, and details only where a person is needed.

    Example: streams status feed.toml --watch
    """
    mode, stop = choose_mode(), stop_on_signal()
    folder = _watched(feeds, mode)
    if watch:
        statuses = _watch(rounds(folder, mode, interval, stop), json)
    else:
        with progress.showing("status"):
            statuses = Watchers(folder, mode).look(stop)
        _watch(iter([statuses]), json, plotted=False)
    raise typer.Exit(DONE if all(one.healthy for one in statuses) else LOOK)


def _watch(looks: Iterator[list[Status]], json: bool, plotted: bool = True) -> list[Status]:
    """Show each round: on a terminal, in place of the one before. Gives the last."""
    plots = Plots() if plotted else None
    in_place = plotted and not json and sys.stdout.isatty()
    statuses: list[Status] = []
    with Live(console=console(), auto_refresh=False) if in_place else nullcontext() as live:
        for look in looks:
            statuses = sorted(look, key=lambda status: status.urgency)
            if json:
                print_json(map(feed_status, statuses))
                continue
            if plots:
                for one in statuses:
                    plots.add(one)
            parts = list(
                shown(statuses[0], plots) if len(statuses) == 1 else _fleet(statuses, plots)
            )
            if live:
                live.update(Group(*parts), refresh=True)
            else:
                show(parts)
    return statuses


def monitor_command(
    feeds: FeedsOrNames,
    metrics_port: MetricsPort = _MONITOR_PORT,
    metrics_host: MetricsHost = LOOPBACK,
    interval: Interval = 10,
) -> None:
    """Export lag and health to Prometheus. It logs each new finding too.

    Example: streams monitor feeds/ --metrics-port 9464
    """
    from streams.monitor.metrics import MonitorMetrics, serving  # which `status` need not load

    log.hand_to_structlog()
    mode = choose_mode()
    folder = _watched(feeds, mode)
    looks = rounds(folder, mode, interval, stop_on_signal(), reload_on_signal())
    metrics = MonitorMetrics(interval + _ROUND_SECONDS_MAX)
    standing: set[tuple[str, Code, str | None, str]] = set()
    with serving(metrics_host, metrics_port or 0, metrics.registry, metrics.obstacles):
        for statuses in looks:
            metrics.statuses = statuses
            findings = {
                (s.feed, f.code, f.group, f.subject): f for s in statuses for f in s.findings
            }
            for name in findings.keys() - standing:
                new = findings[name]
                about = {"reason": new.message, "cause": new.cause, "next": new.next}
                log.warning("finding.raised", **dict(zip(_NAMES, name, strict=True)), **about)
            for name in standing - findings.keys():
                log.info("finding.cleared", **dict(zip(_NAMES, name, strict=True)))
            standing = set(findings)


@for_each_feed
def polls_command(
    context: FeedOrName,
    scope: OnlyScope = None,
    limit: Annotated[int, typer.Option("--limit", min=1, help="How many polls.")] = 50,
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    """List past polls, the latest first.

    Example: streams polls feed.toml --limit 5
    """
    feed = context.feed
    chosen = context.epoch(epoch)
    pages = partial(polls, context.database, chosen, scope=scope, limit=min(limit, ITEMS_MAX))
    latest = islice(every_item(lambda cursor: pages(cursor=cursor)), limit)
    if json:
        return print_json(map(_flat, latest))
    listed = list(latest)
    if not listed:
        return say(f"{feed.name}: no poll is in the ledger")
    _print_polls(listed)


def _print_polls(listed: list[Poll]) -> None:
    """A table without its empty columns, and each reason on a line of its own."""
    rows = list(map(_cells, listed))
    widths = {
        name: max(len(name), *(len(row[name]) for row in rows))
        for name in rows[0]
        if any(row[name] for row in rows)
    }

    def aligned(cells: dict[str, str]) -> str:
        return "  ".join(
            format(cells[n], f"{'<' if n in _TEXT else '>'}{widths[n]}") for n in widths
        )

    print_heading()
    say((aligned({name: name for name in widths}), "bold"))
    for poll, row in zip(listed, rows, strict=True):
        say(aligned(row))
        if poll.reason:
            say("  ", (poll.reason, "yellow"))


def _flat(poll: Poll) -> dict[str, Any]:
    """Give a poll with its counts beside `rows`, as `run --once --json` prints them."""
    fields = msgspec.structs.asdict(poll)
    del fields["counts"]
    return fields | msgspec.structs.asdict(poll.counts)


def _cells(poll: Poll) -> dict[str, str]:
    counts, began = poll.counts, poll.backfilled_at or poll.polled_at
    return {
        "began": brief(poll.polled_at),
        "scope": poll.scope,
        "outcome": poll.outcome.replace("_", " ") + ("" if poll.whole else " (so far)"),
        "took": f"{max(moment(poll.finished_at) - moment(began), 0):,.1f}s",
        "rows": f"{poll.rows:,}",
        **{name: f"{getattr(counts, name):,}" for name in ("new", "changed", "deleted")},
        "withheld": f"{counts.missing:,}" if counts.missing else "",
        "quarantined": f"{counts.quarantined:,}" if counts.quarantined else "",
    }


def console_command(
    feeds: FeedsOrNames,
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 is any free one.")
    ] = 8470,
    host: Annotated[
        str,
        typer.Option(
            "--host", metavar="ADDRESS", help="Any but loopback needs STREAMS_CONSOLE_TOKENS."
        ),
    ] = LOOPBACK,
) -> None:
    """Serve the console: pages that show what changed, and an HTTP API.

    Without STREAMS_CONSOLE_TOKENS, it makes a token and prints an address that signs in.

    Example: streams console feed.toml --port 8470
    """
    from streams.cli.commands.stages import open_console  # which `status` need not load

    log.hand_to_structlog()
    mode, stop = choose_mode(), stop_on_signal()
    folder = _watched(feeds, mode)
    with open_console(folder, mode, host, port):
        while not stop.wait(1):  # a signal that comes as a wait begins does not end that wait
            pass
