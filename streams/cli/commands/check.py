"""Show what a poll would emit, writing nothing.

It tests the settings and each connection first.

Example: streams check feed.toml
"""

from typing import Annotated

import typer

from streams.admin.check import CheckResult, check_feed
from streams.cli.exits import DONE, LOOK, exit_with_worst, status_of, stop_on_signal
from streams.cli.options import FeedFiles, Json
from streams.cli.output import print_json, say
from streams.cli.progress import row_progress
from streams.cli.views import print_delta, print_summary
from streams.core.protocol.records import delta_object
from streams.feed.folder import load_feeds
from streams.modes import choose_mode
from streams.stages.poller.poll import PollOptions


def command(
    feeds: FeedFiles,
    scope: Annotated[
        list[str] | None,
        typer.Option("--scope", help="Read this scope, not the first ten. Repeatable."),
    ] = None,
    json: Json = False,
) -> None:
    mode, stop, statuses = choose_mode(), stop_on_signal(), []
    for feed in load_feeds(feeds):
        with row_progress(feed.name) as progress:
            found = check_feed(feed, mode, scope or [], PollOptions(progress=progress), stop)
        (_print_json if json else _print)(feed.name, found)
        statuses += [status_of(check.error) for check in found.checks if check.error]
        statuses.append(LOOK if found.summary and found.summary.needs_attention else DONE)
    exit_with_worst(statuses)


def _print_json(feed: str, found: CheckResult) -> None:
    checks = [{"check": c.what, "ok": not c.error, "detail": c.detail} for c in found.checks]
    # Where a delta would stand in the log is not known until it is made.
    shown = ("scope", "key", "op", "version", "before", "after", "changed_fields")
    deltas = [{name: delta[name] for name in shown} for delta in map(delta_object, found.deltas)]
    ok = not any(check.error for check in found.checks)
    poll = found.summary and found.summary.as_json()
    about = {"checks": checks, "poll": poll, "deltas": deltas, "notes": found.notes}
    print_json([{"feed": feed, "ok": ok, **about}])


def _print(feed: str, found: CheckResult) -> None:
    say(("ok      ", "green"), f"settings: the feed is named {feed}")
    for one in found.checks:
        mark = ("failed  ", "bold red") if one.error else ("ok      ", "green")
        say(mark, f"{one.what}: {one.detail}")
    for note in found.notes:
        say(("note    ", "yellow"), note)
    if found.summary:
        say()
        say(("Nothing was written. A poll now would give:", "dim"))
        print_summary(found.summary)
        for delta in found.deltas:
            print_delta(delta)
        if found.summary.deltas > len(found.deltas):
            say((f"and {found.summary.deltas - len(found.deltas):,} more", "dim"))
