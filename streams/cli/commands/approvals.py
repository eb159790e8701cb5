"""The guard's commands: see what waits, approve it or withdraw that, list columns, rekey."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated

import typer
from msgspec.structs import asdict

from streams.admin.approvals import Approval, approve, mark_shown, withdraw
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.options import Json, OnlyScope, Why
from streams.cli.output import brief, print_json, print_table, say
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.rows.keys import key_label
from streams.feed.file import Feed
from streams.queries.columns import column_events, columns
from streams.queries.page import ITEMS_MAX, every_item
from streams.queries.reviews import WithheldKey, withheld_keys
from streams.runtime.context import FeedContext
from streams.service.log import log
from streams.stages.poller.transform import confirm_mask_key
from streams.store.db.database import Database
from streams.store.ledger import polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import reviews, scopes
from streams.store.tables.reviews import Kind, Review

Seen = Annotated[
    str | None,
    typer.Option("--id", help="Approve only if this is still the id that the listing gave."),
]
KeyLimit = Annotated[
    int, typer.Option("--limit", min=0, help="Keys to show of each scope; --json shows all.")
]
_NOTHING_WAITS = {"deletes": "no delete is withheld", "changes": "no poll is held back"}
_EFFECTS = {
    "deletes": "deletes those that it still lacks, and no other key",
    "changes": "publishes these rows if they are still as shown",
}
_ROW_CHARS = 160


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
    say(f"{feed.name}: {_NOTHING_WAITS[kind]}")


def approve_and_say(
    context: FeedContext, kind: Kind, scope: str | None, seen: str | None, reason: str, json: bool
) -> None:
    feed = context.feed
    _check_scope(context.database, context.epoch(), scope)
    approval = approve(context.database, feed, kind, scope, seen=seen, reason=reason)
    if not approval.scopes and approval.outdated:
        raise StreamsError("nothing was approved: what is withheld was not listed. List it again")
    if json:
        return print_json([approval])
    if not approval.scopes:
        return say_nothing_waits(feed, kind)
    say((feed.name, "bold"), f": {_covered(approval, kind)} are approved")
    say(f"  the next poll {_EFFECTS[kind]}; `streams feed poll` asks for it now")
    if approval.outdated:
        say(("  that is what was listed. What is withheld now differs: list it again", "yellow"))


def _withdraw_and_say(
    context: FeedContext, kind: Kind, scope: str | None, reason: str, json: bool
) -> None:
    _check_scope(context.database, context.epoch(), scope)
    approval = withdraw(context.database, context.feed, kind, scope, reason=reason)
    if json:
        print_json([approval])
    elif approval.scopes:
        say((approval.feed, "bold"), f": the approval of {_covered(approval, kind)} is withdrawn")
    else:
        say(f"{approval.feed}: no approval is waiting to be used")


def _covered(approval: Approval, kind: Kind) -> str:
    where = f" in {approval.scopes:,} scopes" if approval.scopes > 1 else ""
    if kind == "deletes":
        return f"{approval.approved:,} deletes{where}"
    others = f"{approval.new:,} new rows and {approval.deleted:,} deletes"
    return f"{approval.approved:,} changed rows, {others}{where}"


def _check_scope(database: Database, epoch: Epoch, scope: str | None) -> None:
    if scope is not None and not scopes.ScopeRecord(database, epoch, scope).polled_at():
        raise SettingsError(f"{epoch.feed} has polled no scope {scope!r}: see `streams scope list`")


@for_each_feed
def deletes_list_command(
    context: FeedOrName, scope: OnlyScope = None, limit: KeyLimit = 100, json: Json = False
) -> None:
    """List the keys whose deletes are withheld, each with its last row.

    Example: streams deletes list feed.toml
    """
    feed = context.feed
    database = context.database
    epoch = context.epoch()
    waiting = show_waiting(database, epoch, "deletes", scope)
    if not waiting:
        _refuse_unlisted(database, epoch, scope)
        return None if json else say_nothing_waits(feed, "deletes")
    for review in waiting:
        if json:
            print_json(_keys(database, epoch, review, ITEMS_MAX))
            continue
        name = f"{feed.name} {review.scope}".strip()
        say((f"{name}: {review.count:,} deletes are withheld", "bold"), f": {review.reason}")
        _print_deletes(context, review, limit)
    if not json:
        name = reviews.joint_id(waiting)
        say(f"If these rows are really gone, run `streams deletes approve` (their id is {name})")


def _print_deletes(context: FeedContext, review: Review, limit: int) -> None:
    keys = _keys(context.database, context.epoch(), review, min(limit, ITEMS_MAX))
    for item in islice(keys, limit):
        row = bytes(item.row or b"").decode()[:_ROW_CHARS]
        say("  ", key_label("", item.key), "  ", (row, "dim"))
    if review.deletes > limit:
        say(f"  and {review.deletes - limit:,} more: --json lists them all")


def _keys(
    database: Database, epoch: Epoch, review: reviews.Review, page: int
) -> Iterator[WithheldKey]:
    pages = partial(withheld_keys, database, epoch, review, limit=page)
    return every_item(lambda cursor: pages(cursor=cursor))


def _refuse_unlisted(database: Database, epoch: Epoch, only: str | None) -> None:
    """An empty list must not pass for "nothing is withheld" where a report says otherwise."""
    last_polls = scopes.last_poll_ids(database, epoch)
    ids = [poll_id for scope, poll_id in last_polls.items() if only in (None, scope)]
    if any(report.counts.missing for report in polls.of_polls(database, ids)):
        raise StreamsError(
            "deletes are withheld, but the poller has not listed their keys: poll again. It needs "
            "STREAMS_REDIS_URL and a running differ, and logs `deletes.not_listed` without them"
        )


def deletes_approve_command(
    context: FeedFile,
    scope: OnlyScope = None,
    seen: Seen = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Let the next poll delete the keys that were listed, if it still lacks them.

    Example: streams deletes approve feed.toml --reason "the hotel has closed"
    """
    approve_and_say(context, "deletes", scope, seen, reason, json)


def deletes_withdraw_command(
    context: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False
) -> None:
    """Take back an approval of deletes that no poll has used.

    Example: streams deletes withdraw feed.toml --reason "the export was cut after all"
    """
    _withdraw_and_say(context, "deletes", scope, reason, json)


@for_each_feed
def breaker_show_command(
    context: FeedOrName, scope: OnlyScope = None, limit: KeyLimit = 20, json: Json = False
) -> None:
    """Show a held-back poll: why, old and new values, and all that an approval would release.

    Example: streams breaker show feed.toml
    """
    database, epoch = context.database, context.epoch()
    waiting = show_waiting(database, epoch, "changes", scope)
    seen = reviews.joint_id(waiting)
    if json:
        return print_json(
            asdict(review) | {"id": seen, "deleted_keys": [item.key for item in keys]}
            for review in waiting
            for keys in [_keys(database, epoch, review, ITEMS_MAX)]
        )
    if not waiting:
        return say_nothing_waits(context.feed, "changes")
    for review in waiting:
        name = f"{epoch.feed} {review.scope}".strip()
        say((f"{name}: the poll of {brief(review.polled_at)} is held back", "bold"))
        say("  ", (review.reason, "yellow"))
        _print_released(review)
        if review.deleted:
            say((f"{review.deleted:,} rows would be deleted", "bold"))
            _print_deletes(context, review, limit)
        if review.withheld:
            say(f"{review.withheld:,} more keys are missing. Their deletes would stay withheld")
    say(f"If all this is right, run `streams breaker approve` (its id is {seen})")


def _print_released(review: Review) -> None:
    if review.added_fields:
        say(("New fields that would be stored and sent: ", "bold"), ", ".join(review.added_fields))
    if review.count:
        say((f"{review.count:,} rows would change", "bold"))
    for field, count in review.fields.items():
        say(f"  {count:,} in ", (field, "bold"))
        for example in review.values.get(field, ()):
            old, new = (example.before or "(absent)", "red"), (example.after or "(absent)", "green")
            say(f"    {key_label('', example.key)}: ", old, " → ", new)
    if review.new:
        keys = "; ".join(key_label("", key) for key in review.new_keys)
        say((f"{review.new:,} rows would be new", "bold"), f", such as {keys}")
    if review.quarantined:
        say((f"{review.quarantined:,} rows would be quarantined", "bold"))


def breaker_approve_command(
    context: FeedFile,
    scope: OnlyScope = None,
    seen: Seen = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Let the next poll publish the held-back rows that were shown.

    Example: streams breaker approve feed.toml --reason "the yearly price rise"
    """
    approve_and_say(context, "changes", scope, seen, reason, json)


def breaker_withdraw_command(
    context: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False
) -> None:
    """Take back an approval of a held-back poll that no poll has used.

    Example: streams breaker withdraw feed.toml --reason "those were test prices"
    """
    _withdraw_and_say(context, "changes", scope, reason, json)


@for_each_feed
def feed_columns_command(context: FeedOrName, scope: OnlyScope = None, json: Json = False) -> None:
    """List each field with its type, and when it was first and last seen.

    Example: streams feed columns feed.toml
    """
    _check_scope(context.database, context.epoch(), scope)
    fields = columns(context.database, context.epoch(), scope)
    if json:
        return print_json(fields)
    if not fields:
        return say(f"{context.name}: no poll has brought a row yet")
    print_table(
        ["field", "type", "first seen", "last seen", ""],
        (
            [one.field, one.type, brief(one.first_seen), brief(one.last_seen), "gone" * one.gone]
            for one in fields
        ),
    )
    for event in column_events(context.database, context.name, scope, limit=10):
        say((f"{brief(event.polled_at)} {event.scope}".strip(), "dim"), f"  {event.changes}")


def feed_rekey_command(context: FeedFile, reason: Why = "", json: Json = False) -> None:
    """Confirm a new `mask_key`. Every masked value then changes, and so does every masked key.

    Example: streams feed rekey feed.toml --reason "the yearly rotation"
    """
    context.epoch()
    changed = confirm_mask_key(context.database, context.feed, reason)
    if json:
        return print_json([{"feed": context.name, "changed": changed}])
    said = "the next poll masks with the new key" if changed else "this key is in use already"
    say((context.name, "bold"), f": {said}")
