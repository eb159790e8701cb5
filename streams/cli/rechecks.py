"""The commands that take a second look: `reconcile` and `reprocess`."""

from pathlib import Path
from typing import Annotated

import typer

from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import FeedFile, Json
from streams.cli.subscribers import DryRun

_SHOWN_MAX = 100


def reconcile(
    feed: FeedFile,
    documents: Annotated[
        bool, typer.Option("--documents", help="Fetch the documents again, and compare hashes.")
    ] = False,
    json: Json = False,
) -> None:
    """Compare the source, the ledger and the state, changing nothing. Exits 3 if they differ.

    Example: streams reconcile feed.toml
    """
    from itertools import chain, islice

    from streams.cli.json_lines import print_json
    from streams.cli.output import key_label, say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.stages.findings import DISCREPANCIES
    from streams.stages.reconcile import reconcile

    connections = Connections.from_environment()
    found = reconcile(load_feed(feed), connections, stop_on_signal(), documents=documents)
    summary = found.summary()
    status = DONE if summary["ok"] else LOOK
    if json:
        print_json(chain(found, [summary]))
        raise typer.Exit(status)
    listed = iter(sorted(found, key=lambda item: item.kind not in DISCREPANCIES))
    for item in islice(listed, _SHOWN_MAX):
        style = "red" if item.kind in DISCREPANCIES else "dim"
        say((f"{item.kind:15}", style), key_label(item.scope, item.key), f"  {item.detail}")
    if more := sum(1 for _ in listed):
        say(f"and {more:,} more: --json lists them all")
    name, ok, rows = (summary.pop(field) for field in ("feed", "ok", "rows"))
    counts = "".join(f", {count:,} {kind}" for kind, count in summary.items() if count)
    verdict = ("no discrepancy", "green") if ok else ("discrepancies", "red")
    say((name, "bold"), ": ", verdict, f": {rows:,} rows read{counts}")
    raise typer.Exit(status)


def reprocess(
    feed: FeedFile,
    into: Annotated[
        Path | None,
        typer.Option("--into", metavar="FEED", help="A feed file with the new name and settings."),
    ] = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Run the retained snapshots again under another policy or key, into a new feed.

    With --dry-run and no --into, FEED's own settings are tried.

    Example: streams reprocess feed.toml --into stricter.toml --dry-run
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import brief, say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.log import hushed
    from streams.stages.reporting import POLL_EVENTS
    from streams.stages.reprocess import reprocess

    hushed.update(POLL_EVENTS)
    live, target = load_feed(feed).name, load_feed(into or feed)
    connections = Connections.from_environment()
    done = reprocess(live, target, connections, stop_on_signal(), dry_run=dry_run)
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
