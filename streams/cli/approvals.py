"""What the commands that list and approve withheld deletes and held-back changes share."""

from pathlib import Path
from typing import Annotated

import typer

from streams.admin.approvals import approve, mark_shown
from streams.cli.output import print_json, say
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.feed.file import Feed, load_feed
from streams.modes import choose_mode
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch, required
from streams.store.tables import reviews, scopes
from streams.store.tables.reviews import Kind, Review

Seen = Annotated[
    str | None,
    typer.Option("--id", help="Approve only if this is still the id that the listing gave."),
]
_WORDS = {
    "deletes": ("deletes", "no delete is withheld", "deletes those that it still lacks"),
    "changes": ("changed rows", "no change is held back", "may make these changes"),
}


def show_waiting(database: Database, epoch: Epoch, kind: Kind, scope: str | None) -> list[Review]:
    _check_scope(database, epoch, scope)
    try:
        return mark_shown(database, epoch, kind, scope)
    except (SettingsError, Unavailable):  # a reader's role, or a replica
        waiting = reviews.listed(database, epoch, kind, "waiting", scope)
    if waiting:
        advice = f"to approve exactly these, pass --id {reviews.joint_id(waiting)}"
        log.warning("listing.not_remembered", feed=epoch.feed, advice=advice)
    return waiting


def say_nothing_waits(feed: Feed, kind: Kind) -> None:
    say(f"{feed.name}: {_WORDS[kind][1]}")


def approve_and_say(
    path: Path, kind: Kind, scope: str | None, seen: str | None, reason: str, json: bool
) -> None:
    feed = load_feed(path)
    with choose_mode().open_database() as database:
        _check_scope(database, required(database, feed.name), scope)
        approval = approve(database, feed, kind, scope, seen=seen, reason=reason)
    if not approval.scopes and approval.outdated:
        raise StreamsError("nothing was approved: what is withheld was not listed. List it again")
    if json:
        return print_json([approval])
    if not approval.scopes:
        return say_nothing_waits(feed, kind)
    things, _, effect = _WORDS[kind]
    where = f" in {approval.scopes:,} scopes" if approval.scopes > 1 else ""
    say((feed.name, "bold"), f": {approval.approved:,} {things} are approved{where}")
    say(f"  the next poll {effect}; `streams feed poll` asks for it now")
    if approval.outdated:
        say(("  that is what was listed. What is withheld now differs: list it again", "yellow"))


def _check_scope(database: Database, epoch: Epoch, scope: str | None) -> None:
    if scope is not None and not scopes.ScopeRecord(database, epoch, scope).polled_at():
        raise SettingsError(f"{epoch.feed} has polled no scope {scope!r}: see `streams scope list`")
