"""A feed's columns: the fields that its rows have had, and each accepted change of them."""

from collections import deque

import msgspec
from msgspec.structs import replace

from streams.core.guard.columns import EMPTY, ColumnChanges
from streams.store.db.database import Database
from streams.store.ledger import decisions
from streams.store.ledger.epochs import Epoch
from streams.store.tables import scopes


class FeedColumn(msgspec.Struct, frozen=True, kw_only=True):
    field: str
    type: str
    """`text`, `number`, `time`, `boolean`, `list`, `object`, or `empty` if it never had a value."""
    first_seen: str
    last_seen: str
    gone: bool
    """Whether no scope's last snapshot had it."""


class ColumnEvent(msgspec.Struct, frozen=True, kw_only=True):
    polled_at: str
    scope: str
    poll_id: str
    changes: ColumnChanges


def columns(database: Database, epoch: Epoch, scope: str | None = None) -> list[FeedColumn]:
    """List the fields of one scope or of all, in the order in which they came."""
    merged: dict[str, FeedColumn] = {}
    for known in scopes.columns(database, epoch, scope):
        for path, column in known.items():
            ours = FeedColumn(
                field=path,
                type=column.type,
                first_seen=column.first_seen,
                last_seen=column.last_seen,
                gone=column.gone,
            )
            older, newer = sorted((merged.get(path, ours), ours), key=lambda one: one.last_seen)
            merged[path] = replace(
                newer,
                type=older.type if newer.type == EMPTY else newer.type,
                first_seen=min(older.first_seen, newer.first_seen),
                gone=older.gone and newer.gone,
            )
    return sorted(merged.values(), key=lambda column: column.first_seen)


def column_events(
    database: Database, feed: str, scope: str | None = None, limit: int = 100
) -> list[ColumnEvent]:
    """List the latest accepted changes, newest first."""
    latest = deque(decisions.listed(database, feed, scopes.COLUMNS_CHANGED, subject=scope), limit)
    return [
        ColumnEvent(
            polled_at=detail["polled_at"],
            scope=decision.subject,
            poll_id=detail["poll_id"],
            changes=msgspec.convert(detail, ColumnChanges),
        )
        for decision in reversed(latest)
        for detail in [decision.statement.detail]
    ]
