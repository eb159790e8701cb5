"""Give up a cursor feed's quarantined rows, so that they are no longer a finding.

The rows stay in `quarantine list --all`. To deliver them instead, fix them at the source, or
fix the feed file and poll once with --rewind.

Example: streams quarantine dismiss feed.toml 1042 --reason "a test record"
"""

from typing import Annotated

import typer

from streams.cli.options import FeedFile, Json
from streams.cli.output import print_json, say
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import named_key
from streams.store.ledger import epochs
from streams.store.tables import quarantine


def command(
    feed: FeedFile,
    reason: Annotated[str, typer.Option("--reason", help="Why; it is kept in the ledger.")],
    parts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY]...", help="Each key field's value, or as name=value."),
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Every undelivered row, also those without a key.")
    ] = False,
    scope: Annotated[str | None, typer.Option("--scope", help="Only in this scope.")] = None,
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    if not loaded.cursor:
        raise SettingsError(
            f"{loaded.name} has no [cursor]: a row leaves its quarantine with the first snapshot "
            "that has it fixed, or lacks it"
        )
    if every == bool(parts):
        raise SettingsError("name one row's key, or pass --all")
    if not reason.strip():
        raise SettingsError("give a reason with --reason")
    key = named_key(loaded, scope or "", parts) if parts else None
    with choose_mode().open_database() as database:
        waiting = quarantine.listed(database, epochs.required(database, loaded.name))
        rows = [
            row
            for row in (subject.latest for subject in waiting)
            if scope in (None, row.scope) and key in (None, row.key)
        ]
        if key and not rows:
            raise SettingsError("no undelivered row has this key: see `streams quarantine list`")
        if rows:
            quarantine.dismiss(database, loaded.name, rows, reason)
    if json:
        print_json([{"feed": loaded.name, "dismissed": len(rows)}])
    else:
        say(f"{loaded.name}: {len(rows):,} dismissed")
