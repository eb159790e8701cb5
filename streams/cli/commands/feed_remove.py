"""Stop a feed's services, and drop its topics and state. Its ledger stays.

Example: streams feed remove feed.toml --reason "the contract has ended"
"""

import sys
from typing import Annotated

import msgspec
import typer

from streams.admin.feed_life import Removal, plan_removal, remove_feed
from streams.cli.exits import stop_on_signal
from streams.cli.options import DryRun, FeedFile, Json, Why
from streams.cli.output import print_json, say
from streams.core.errors import SettingsError, StreamsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.service.log import printable


def command(
    feed: FeedFile,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Give up polls that have not reached the ledger.")
    ] = False,
    dry_run: DryRun = False,
    reason: Why = "",
    json: Json = False,
) -> None:
    loaded, mode = load_feed(feed), choose_mode()
    with mode.open_database() as database:
        plan = plan_removal(loaded, mode, database)
        for text in [] if json else _lines(plan):
            say(text)
        if not dry_run:
            if not yes:
                _ask(plan, shown=not json)
            remove_feed(loaded, mode, database, stop_on_signal(), force=force, reason=reason)
    if json:
        print_json([msgspec.structs.asdict(plan) | {"removed": not dry_run}])
    elif not dry_run:
        say(f"{loaded.name} is removed. Keep {feed} to read or verify its ledger")


def _lines(plan: Removal) -> list[str]:
    return [
        f"Removing {plan.feed} drops:",
        *(f"  {thing}" for thing in plan.drops),
        *(f"{name} has {count:,} messages still to read" for name, count in plan.unread.items()),
        f"The ledger stays, with its {plan.ledger_entries:,} entries.",
    ]


def _ask(plan: Removal, *, shown: bool) -> None:
    lines = [*([] if shown else _lines(plan)), f"Remove {plan.feed}? [y/N] "]
    print(*map(printable, lines), sep="\n", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise SettingsError("nothing was removed, since there was no answer: pass --yes")
    if answer.strip().lower() not in ("y", "yes", plan.feed.lower()):
        raise StreamsError("nothing was removed")
