"""The deltas that were passed over, a page at a time."""

import msgspec

from streams.core.protocol.records import DeltaRecord
from streams.queries.page import Page, check_limit, read_cursor, write_cursor
from streams.store.db.database import Database
from streams.store.tables import dead_letters as stored


class Letter(msgspec.Struct, frozen=True, kw_only=True):
    group: str
    """The sink or subscriber that passed it over."""
    at: str
    reason: str
    delta: DeltaRecord | None
    """None while the ledger lacks it, as after a restore."""


def dead_letters(
    database: Database, feed: str, *, cursor: str | None = None, limit: int = 50
) -> Page[Letter]:
    """A page of dead letters, by group and then in the ledger's order."""
    check_limit(limit)
    found = sorted(stored.listed(database, feed))
    if cursor is not None:
        after = read_cursor("dead letters", cursor, tuple[str, int, int, int])
        found = [one for one in found if one[1:5] > after]
    items = [
        Letter(group=one.subscriber, at=one.added_at, reason=one.reason, delta=one.delta(database))
        for one in found[:limit]
    ]
    more = len(found) > limit
    return Page(items, write_cursor("dead letters", found[limit - 1][1:5]) if more else None)
