"""Load dated files, or the source file's git history, oldest first. It can be run again.

Example: streams backfill feed.toml exports/rooms-*.csv
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from streams.admin.backfill import Loaded, backfill, dated_files, git_versions
from streams.cli.exits import DONE, FAILED, LOOK, exit_with_worst, stop_on_signal
from streams.cli.options import FeedFile, Json, OnlyScope, Why
from streams.cli.output import brief, print_json, say
from streams.cli.stages import catch_up_sinks
from streams.cli.views import print_summary
from streams.core.errors import SettingsError, StreamsError
from streams.core.rows.instants import time_text
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.sources.scopes import declared_scopes, is_scope_name
from streams.stages.poller.poll import PollOptions


def command(
    feed: FeedFile,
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
    if git == bool(files):
        raise SettingsError("name some dated files, or pass --git, but not both")
    loaded = load_feed(feed)
    if scope is not None and not (loaded.scopes and is_scope_name(scope)):
        raise SettingsError(f"{loaded.name} has no scope {scope!r}")
    if scope is None and loaded.scopes and (files or loaded.scopes.feed):
        raise SettingsError(f"{loaded.name} has scopes: name one with --scope")
    if files:
        versions = dated_files(loaded, scope or "", files)
    else:
        versions = git_versions(loaded, [scope] if scope else declared_scopes(loaded))
    options = PollOptions(allow_deletes=allow_deletes, reason=reason)
    statuses, skipped, now = [], 0, time_text(datetime.now(UTC))
    mode, stop = choose_mode(), stop_on_signal()
    for one in backfill(loaded, versions, mode, options, stop, skip_failed=skip_failed):
        if one.summary is None:
            skipped += 1
            continue
        _print(one, json)
        failed = not (one.summary.complete or skip_failed)
        statuses.append(FAILED if failed else LOOK if one.summary.needs_attention else DONE)
    if not json:
        say(f"{len(statuses):,} polled, {skipped:,} loaded before, of {len(versions):,} versions")
    if FAILED in statuses:
        raise StreamsError("a version failed: fix it and run this again, or pass --skip-failed")
    exit_with_worst([*statuses, *catch_up_sinks([loaded], mode, stop, now).values()])


def _print(one: Loaded, json: bool) -> None:
    version, summary = one
    if summary and json:
        where = {"version": version.label, "scope": version.scope, "polled_at": version.at}
        print_json([summary.as_json() | where])
    elif summary:
        say((f"{brief(version.at)} {version.label}", "dim"))
        print_summary(summary)
