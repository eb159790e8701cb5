"""The commands for single rows: those under a legal hold, and those in quarantine."""

from functools import partial
from typing import Annotated, Literal

import msgspec
import typer

from streams.admin.approvals import dismiss
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.options import EpochNumber, Json, KeyParts, OnlyScope, Scope, Why
from streams.cli.output import brief, print_heading, print_json, print_table, say
from streams.core.errors import SettingsError
from streams.core.rows.keys import key_label
from streams.queries.page import every_item, named_key
from streams.queries.quarantine import QuarantinedRow, quarantine
from streams.runtime.context import FeedContext
from streams.store import moves
from streams.store.db.database import Database, NoLedger
from streams.store.ledger import entries, epochs, holds
from streams.store.ledger.decisions import current_user
from streams.store.tables.quarantine import Subject

_EXCERPT_CHARS = 200


def _open_ledger(context: FeedContext) -> Database:
    """Open the ledger, and create none: a hold in a store that no poller reads holds nothing."""
    try:
        return context.database
    except NoLedger as error:
        raise NoLedger(
            f"nothing was recorded, since {error}. To hold a key before the first poll, run "
            "`streams ledger migrate` first, with the same STREAMS_* settings as the poller"
        ) from None


def record_hold(
    action: Literal["add", "release"],
    context: FeedContext,
    parts: list[str],
    reason: str,
    scope: str,
    *,
    json: bool,
) -> None:
    feed = context.feed
    key = named_key(feed, scope, parts)
    if not reason.strip():
        raise SettingsError("give a reason with --reason")
    event = holds.HoldEvent(action=action, scope=scope, key=key, reason=reason, by=current_user())
    database = _open_ledger(context)
    if epoch := epochs.latest(database, feed.name):
        moves.refuse_sealed(database, feed.name, epoch.number)
    holds.record(database, feed.name, event)
    known = entries.knows(database, feed.name, scope, key)
    if json:
        return print_json([{"feed": feed.name, **msgspec.structs.asdict(event), "known": known}])
    outcome = "held: a legal hold, until `streams hold release`" if action == "add" else "released"
    say(f"{feed.name}: {key_label(scope, key)} is {outcome}")
    if epoch is None:
        warning = "  this ledger does not know the feed: see that its poller has these STREAMS_*"
        say((f"{warning} settings", "yellow"))
    elif not known and action == "add":
        say(("  the ledger has no row with this key yet: check its spelling", "yellow"))


def hold_add_command(
    context: FeedFile, key: KeyParts, reason: Why, scope: Scope = "", json: Json = False
) -> None:
    """Hold a key: from the next poll on, none of its changes is delivered.

    Example: streams hold add feed.toml 1042 --reason "case 26-114"
    """
    record_hold("add", context, key, reason, scope, json=json)


def hold_release_command(
    context: FeedFile, key: KeyParts, reason: Why, scope: Scope = "", json: Json = False
) -> None:
    """Release a key: the next poll delivers its latest state.

    Example: streams hold release feed.toml 1042 --reason "case closed"
    """
    record_hold("release", context, key, reason, scope, json=json)


@for_each_feed
def hold_list_command(
    context: FeedOrName,
    history: Annotated[bool, typer.Option("--history", help="Every add and release.")] = False,
    json: Json = False,
) -> None:
    """List the holds in force.

    Example: streams hold list feed.toml
    """
    name = context.name
    events = holds.events(context.database, name)
    events = events if history else list(holds.in_force(events).values())
    if json:
        return print_json(events)
    print_table(
        ("key", "action", "at", "by", "reason"),
        ((key_label(e.scope, e.key), e.action, brief(e.at), e.by, e.reason) for e in events),
    )


@for_each_feed
def quarantine_list_command(
    context: FeedOrName,
    everything: Annotated[
        bool, typer.Option("--all", help="Also the rows that later snapshots no longer had.")
    ] = False,
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    """List the quarantined rows and why, each once however many polls brought it.

    Example: streams quarantine list feed.toml
    """
    feed, count = context.feed, 0
    chosen = context.epoch(epoch)
    pages = partial(quarantine, context.database, feed, chosen, with_fixed=everything)
    for item in every_item(lambda cursor: pages(cursor=cursor)):
        count += 1
        if count == 1 and not json:
            print_heading()
        if json:
            print_json([item])
        else:
            _print_quarantined(item)
    if not count and not json:
        say(f"{feed.name}: no row is in quarantine")


def _print_quarantined(item: QuarantinedRow) -> None:
    label = key_label(item.scope, item.key) + ("" if item.key else " (no key)")
    when = f"  {item.times}× since {brief(item.first_at)}, last {brief(item.last_at)}"
    say((label.strip(), "bold"), (when + (", fixed" if item.fixed else ""), "dim"))
    say("  ", (f"line {item.line}: " if item.line else "") + item.reason)
    say("  ", (item.row[:_EXCERPT_CHARS], "dim"))


def quarantine_dismiss_command(
    context: FeedFile,
    reason: Why,
    parts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY]...", help="Each key field's value, or as name=value."),
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Every undelivered row, also those without a key.")
    ] = False,
    scope: OnlyScope = None,
    json: Json = False,
) -> None:
    """Give up a cursor feed's quarantined rows, so that they are no longer a finding.

    The rows stay in `quarantine list --all`. To deliver them instead, fix them at the source, or
    fix the feed file and poll once with --rewind.

    Example: streams quarantine dismiss feed.toml 1042 --reason "a test record"
    """
    feed = context.feed
    if every == bool(parts):
        raise SettingsError("name one row's key, or pass --all")
    if not reason.strip():
        raise SettingsError("give a reason with --reason")
    key = named_key(feed, scope or "", parts) if parts else None

    def is_chosen(subject: Subject) -> bool:
        return scope in (None, subject.latest.scope) and key in (None, subject.latest.key)

    count = dismiss(context.database, feed, is_chosen, reason)
    if key and not count:
        raise SettingsError("no undelivered row has this key: see `streams quarantine list`")
    if json:
        return print_json([{"feed": feed.name, "dismissed": count}])
    say(f"{feed.name}: {count:,} dismissed")
