"""What `hold add` and `hold release` share."""

import getpass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from streams.cli.output import key_label, print_json, say
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import named_key
from streams.store import moves
from streams.store.db.database import Database, NoLedger
from streams.store.ledger import entries, epochs, holds

Reason = Annotated[str, typer.Option("--reason", help="Why; it is kept in the ledger's database.")]


def _open_ledger() -> Database:
    """Open the ledger, and create none: a hold in a store that no poller reads holds nothing."""
    mode = choose_mode()
    try:
        return mode.open_database()
    except NoLedger as error:
        raise NoLedger(
            f"nothing was recorded, since {error}. To hold a key before the first poll, run "
            "`streams ledger migrate` first, with the same STREAMS_* settings as the poller"
        ) from None


def record_hold(
    action: Literal["add", "release"],
    path: Path,
    parts: list[str],
    reason: str,
    scope: str,
    *,
    json: bool,
) -> None:
    feed = load_feed(path)
    key = named_key(feed, scope, parts)
    if not reason.strip():
        raise SettingsError("give a reason with --reason")
    event = holds.HoldEvent(
        action=action, scope=scope, key=key, reason=reason, by=getpass.getuser()
    )
    with _open_ledger() as database:
        if epoch := epochs.latest(database, feed.name):
            moves.refuse_sealed(database, feed.name, epoch.number)
        holds.record(database, feed.name, event)
        known = entries.knows(database, feed.name, scope, key)
    if json:
        return print_json([{"feed": feed.name, **msgspec.structs.asdict(event), "known": known}])
    say(f"{feed.name}: {key_label(scope, key)} is {'held' if action == 'add' else 'released'}")
    if epoch is None:
        warning = "  this ledger does not know the feed: see that its poller has these STREAMS_*"
        say((f"{warning} settings", "yellow"))
    elif not known and action == "add":
        say(("  the ledger has no row with this key yet: check its spelling", "yellow"))
