"""List the keys whose deletes are withheld, each with its last row.

Example: streams deletes list feed.toml
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from streams.cli.approvals import say_nothing_waits, show_waiting
from streams.cli.options import FeedFile, Json, OnlyScope
from streams.cli.output import key_label, print_json, say
from streams.core.errors import StreamsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import ITEMS_MAX, every_item
from streams.queries.reviews import WithheldKey, withheld_keys
from streams.store.db.database import Database
from streams.store.ledger import epochs, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import reviews, scopes

_ROW_CHARS = 160


def command(
    feed: FeedFile,
    scope: OnlyScope = None,
    limit: Annotated[
        int, typer.Option("--limit", min=0, help="Keys to show of each scope; --json shows all.")
    ] = 100,
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        epoch = epochs.required(database, loaded.name)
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
