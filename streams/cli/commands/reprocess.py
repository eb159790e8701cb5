"""Run the retained snapshots again under another policy or key, into a new feed.

With --dry-run and no --into, FEED's own settings are tried.

Example: streams reprocess feed.toml --into stricter.toml --dry-run
"""

from pathlib import Path
from typing import Annotated

import typer

from streams.admin.reprocess import reprocess
from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import DryRun, FeedFile, Json
from streams.cli.output import brief, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.service.log import hushed
from streams.service.poll_log import POLL_EVENTS


def command(
    feed: FeedFile,
    into: Annotated[
        Path | None,
        typer.Option("--into", metavar="FEED", help="A feed file with the new name and settings."),
    ] = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    hushed.update(POLL_EVENTS)
    live, target = load_feed(feed).name, load_feed(into or feed)
    mode = choose_mode()
    done = reprocess(live, target, mode, stop_on_signal(), dry_run=dry_run)
    if json:
        print_json([done])
    else:
        gave = "would give" if dry_run else "gave"
        say(
            (done.feed, "bold"),
            f": {done.polls:,} polls since {brief(done.first_polled_at)} {gave} {done.new:,} new, "
            f"{done.changed:,} changed, {done.deleted:,} deleted",
        )
        say(
            f"  after the first poll: {done.later_deltas:,} deltas, where {live} had "
            f"{done.live_later_deltas:,}"
        )
        if done.quarantined or done.conflicts:
            say(f"  {done.quarantined:,} quarantined, {done.conflicts:,} duplicates that differ")
    raise typer.Exit(LOOK if done.quarantined or done.conflicts else DONE)
