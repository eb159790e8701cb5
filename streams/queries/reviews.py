"""What waits for an approval: withheld deletes with their last rows, and held-back changes."""

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.rows.keys import decode_key
from streams.queries.page import Page, check_limit, first_page, read_cursor, write_cursor
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.last_rows import last_rows
from streams.store.tables import reviews as stored
from streams.store.tables.reviews import CHUNK_KEYS, Kind, Review


class Waiting(msgspec.Struct, frozen=True):
    review: Review
    seen: str
    """What to pass to `admin.approvals.approve`, with the review's scope, to approve just this."""
    approved: bool
    """Whether this very review is approved, and only waits for the next poll."""


class WithheldKey(msgspec.Struct, frozen=True, kw_only=True):
    scope: str
    key: dict[str, str]
    row: msgspec.Raw | None
    """Its last row, as JSON. None if that has not reached the ledger, or was erased."""
    version: int | None
    changed_at: str | None


def waiting(
    database: Database,
    epoch: Epoch,
    kind: Kind,
    *,
    scope: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> Page[Waiting]:
    """A page of the scopes whose last poll withheld deletes, or held back changes."""
    check_limit(limit)
    query = f"waiting {kind} {epoch.number}"
    after = None if cursor is None else read_cursor(query, cursor, str)
    reviews = stored.listed(database, epoch, kind, "waiting", scope, after=after, limit=limit + 1)
    approved = stored.listed(database, epoch, kind, "approved", scope, after=after)
    done = {(one.scope, one.id) for one in approved}
    items = [Waiting(one, stored.joint_id([one]), (one.scope, one.id) in done) for one in reviews]
    return first_page(query, items, limit, lambda one: one.review.scope)


def withheld_keys(
    database: Database, epoch: Epoch, review: Review, *, cursor: str | None = None, limit: int = 50
) -> Page[WithheldKey]:
    """A page of the keys that an approval of this review would delete, in key order."""
    check_limit(limit)
    if not review.deletes:
        return Page([])
    query = f"withheld {review.id}"
    start = 0 if cursor is None else read_cursor(query, cursor, int)
    if not 0 <= start < review.deletes:
        raise SettingsError("the cursor is beyond the keys: ask for the first page again")
    number, at = divmod(start, CHUNK_KEYS)
    keys = stored.key_chunk(database, epoch, review, number)[at : at + limit]
    if not keys:
        raise StreamsError("a later poll has changed the withheld keys: list them again")
    rows, items = last_rows(database, epoch, keys), []
    for key in keys:
        text, version, polled_at = rows.get(key, (None, None, None))
        items.append(
            WithheldKey(
                scope=review.scope,
                key=dict(zip(epoch.key_fields, decode_key(key)[1], strict=True)),
                row=None if text is None else msgspec.Raw(text.encode()),
                version=version,
                changed_at=polled_at,
            )
        )
    end = start + len(keys)
    return Page(items, write_cursor(query, end) if end < review.deletes else None)
