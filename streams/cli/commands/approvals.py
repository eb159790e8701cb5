"""The commands that show withheld deletes and held-back polls, and approve them."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated

import typer
from msgspec.structs import replace

from streams.admin.approvals import approve, mark_shown
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.options import Json, OnlyScope, Why
from streams.cli.output import brief, key_label, print_json, say
from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.feed.file import Feed
from streams.queries.page import ITEMS_MAX, every_item
from streams.queries.reviews import WithheldKey, withheld_keys
from streams.runtime.context import FeedContext
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import polls
from streams.store.ledger.epochs import Epoch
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
_ROW_CHARS = 160
_FIELDS_SHOWN = 10
_EXAMPLES_SHOWN = 3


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
    things, _, effect = _WORDS[kind]
    where = f" in {approval.scopes:,} scopes" if approval.scopes > 1 else ""
    say((feed.name, "bold"), f": {approval.approved:,} {things} are approved{where}")
    say(f"  the next poll {effect}; `streams feed poll` asks for it now")
    if approval.outdated:
        say(("  that is what was listed. What is withheld now differs: list it again", "yellow"))


def _check_scope(database: Database, epoch: Epoch, scope: str | None) -> None:
    if scope is not None and not scopes.ScopeRecord(database, epoch, scope).polled_at():
        raise SettingsError(f"{epoch.feed} has polled no scope {scope!r}: see `streams scope list`")


@for_each_feed
def deletes_list_command(
    context: FeedOrName,
    scope: OnlyScope = None,
    limit: Annotated[
        int, typer.Option("--limit", min=0, help="Keys to show of each scope; --json shows all.")
    ] = 100,
    json: Json = False,
) -> None:
    """List the keys whose deletes are withheld, each with its last row.

    Example: streams deletes list feed.toml
    """
    loaded = context.feed
    database = context.database
    epoch = context.epoch()
    waiting = show_waiting(database, epoch, "deletes", scope)
    if not waiting:
        _refuse_unlisted(database, epoch, scope)
        return None if json else say_nothing_waits(loaded, "deletes")
    for review in waiting:
        if json:
            print_json(_keys(database, epoch, review, ITEMS_MAX))
            continue
        name = f"{loaded.name} {review.scope}".strip()
        say((f"{name}: {review.count:,} deletes are withheld", "bold"), f": {review.reason}")
        for item in islice(_keys(database, epoch, review, min(limit, ITEMS_MAX)), limit):
            row = bytes(item.row or b"").decode()[:_ROW_CHARS]
            say("  ", key_label("", item.key), "  ", (row, "dim"))
        if review.count > limit:
            say(f"  and {review.count - limit:,} more: --json lists them all")
    if not json:
        name = reviews.joint_id(waiting)
        say(f"If these rows are really gone, run `streams deletes approve` (their id is {name})")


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


@for_each_feed
def breaker_show_command(context: FeedOrName, scope: OnlyScope = None, json: Json = False) -> None:
    """Show the mass changes that `[changes]` holds back: how many rows, in which fields, and why.

    Example: streams breaker show feed.toml
    """
    loaded = context.feed
    waiting = show_waiting(context.database, context.epoch(), "changes", scope)
    seen = reviews.joint_id(waiting)
    if json:
        return print_json(replace(review, id=seen) for review in waiting)
    if not waiting:
        return say_nothing_waits(loaded, "changes")
    for review in waiting:
        name = f"{loaded.name} {review.scope}".strip()
        say((f"{name}: the poll of {brief(review.polled_at)} is held back", "bold"))
        say("  ", (review.reason, "yellow"))
        for field, count in islice(review.fields.items(), _FIELDS_SHOWN):
            say(f"  {count:>11,} in {field}")
        keys = (key_label("", key) for key in review.examples[:_EXAMPLES_SHOWN])
        say(("  such as ", "dim"), "; ".join(keys))
    say("`streams check` shows old and new values. If the changes are noise, edit [policy].")
    say(f"If they are real, run `streams breaker approve` (their id is {seen})")


def breaker_approve_command(
    context: FeedFile,
    scope: OnlyScope = None,
    seen: Seen = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Let the next poll make the mass change that was shown.

    Example: streams breaker approve feed.toml --reason "the yearly price rise"
    """
    approve_and_say(context, "changes", scope, seen, reason, json)
