"""The commands that go over a feed's past again."""

from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from streams.admin.backfill import Loaded, backfill, dated_files, git_versions
from streams.admin.reconcile import DISCREPANCIES, reconcile
from streams.admin.reprocess import reprocess
from streams.cli.commands.stages import catch_up_sinks
from streams.cli.context import FeedFile, for_each_feed
from streams.cli.exits import DONE, FAILED, LOOK, exit_with_worst, stop_on_signal
from streams.cli.options import DryRun, Json, OnlyScope, Why
from streams.cli.output import brief, print_json, print_summary, say
from streams.core.errors import SettingsError, StreamsError
from streams.core.rows.keys import key_label
from streams.feed.file import load_feed
from streams.service.deadline import now_text
from streams.service.log import hushed
from streams.service.poll_log import POLL_EVENTS
from streams.service.processes import spare_process
from streams.service.progress import progress
from streams.sources.scopes import declared_scopes, is_scope_name
from streams.stages.poller.poll import PollOptions

_SHOWN_MAX = 100


def backfill_command(
    context: FeedFile,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Files with a date in their names, or folders."),
    ] = None,
    git: Annotated[
        bool, typer.Option("--git", help="Load each commit of the source's file instead.")
    ] = False,
    scope: OnlyScope = None,
    allow_deletes: Annotated[
        bool, typer.Option("--allow-deletes", help="Delete whatever each version lacks.")
    ] = False,
    skip_failed: Annotated[
        bool, typer.Option("--skip-failed", help="Go on past a version that cannot be read.")
    ] = False,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Load dated files, or the source file's git history, oldest first. It can be run again.

    Example: streams backfill feed.toml exports/rooms-*.csv
    """
    if git == bool(files):
        raise SettingsError("name some dated files, or pass --git, but not both")
    feed = context.feed
    if scope is not None and not (feed.scopes and is_scope_name(scope)):
        raise SettingsError(f"{feed.name} has no scope {scope!r}")
    if scope is None and feed.scopes and (files or feed.scopes.feed):
        raise SettingsError(f"{feed.name} has scopes: name one with --scope")
    if files:
        versions = dated_files(feed, scope or "", files)
    else:
        versions = git_versions(feed, [scope] if scope else declared_scopes(feed))
    options = PollOptions(allow_deletes=allow_deletes, reason=reason, progress=progress.advance)
    statuses, skipped, now = [], 0, now_text()
    mode, stop = context.mode, stop_on_signal()
    for one in backfill(feed, versions, mode, options, stop, skip_failed=skip_failed):
        if one.summary is None:
            skipped += 1
            continue
        _print_loaded(one, json)
        failed = not (one.summary.complete or skip_failed)
        statuses.append(FAILED if failed else LOOK if one.summary.needs_attention else DONE)
    if not json:
        say(f"{len(statuses):,} polled, {skipped:,} loaded before, of {len(versions):,} versions")
    if FAILED in statuses:
        raise StreamsError("a version failed: fix it and run this again, or pass --skip-failed")
    exit_with_worst([*statuses, *catch_up_sinks([feed], mode, stop, now).values()])


def _print_loaded(one: Loaded, json: bool) -> None:
    version, summary = one
    if summary and json:
        where = {"version": version.label, "scope": version.scope, "polled_at": version.at}
        print_json([summary.as_json() | where])
    elif summary:
        say((f"{brief(version.at)} {version.label}", "dim"))
        print_summary(summary)


def reprocess_command(
    context: FeedFile,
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
    hushed.update(POLL_EVENTS)
    live, target = context.name, load_feed(into) if into else context.feed
    mode = context.mode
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


@for_each_feed
def reconcile_command(
    context: FeedFile,
    documents: Annotated[
        bool, typer.Option("--documents", help="Fetch the documents again, and compare hashes.")
    ] = False,
    json: Json = False,
) -> None:
    """Compare the source, the ledger and the state, changing nothing. Exits 3 if they differ.

    Example: streams reconcile feed.toml
    """
    mode = context.mode
    with spare_process():
        findings = reconcile(context.feed, mode, stop_on_signal(), documents=documents)
    summary = findings.summary()
    status = DONE if summary["ok"] else LOOK
    if json:
        print_json(chain(findings, [summary]))
        raise typer.Exit(status)
    listed = iter(sorted(findings, key=lambda item: item.kind not in DISCREPANCIES))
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
