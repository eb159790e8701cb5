"""Subscribers' groups: their names, and in embedded mode their positions."""

from collections.abc import Iterator
from contextlib import contextmanager

from streams.core.errors import SettingsError
from streams.core.protocol.position import ReaderPosition, subscriber_lease
from streams.feed.file import NAME
from streams.service.deadline import Deadline
from streams.store.db.database import Database

_LEASE_SECONDS = 86_400
_LEASE_WAIT_SECONDS = 0.5


def check_group(group: str) -> None:
    if not NAME.fullmatch(group):
        raise SettingsError("a group's name takes up to 200 letters, digits, '.', '_' and '-'")
    if group.endswith((".differ", ".ledger")):
        raise SettingsError(f"{group} is named like a stage's own group: choose another name")


@contextmanager
def running(database: Database, feed: str, group: str) -> Iterator[bool]:
    """The lease that a running group holds. `streams status` takes it too, for a moment."""
    for _ in Deadline.after(_LEASE_WAIT_SECONDS).tries(0.05):
        with database.lease(subscriber_lease(feed, group), _LEASE_SECONDS) as ours:
            if ours:
                yield True
                return
    yield False


def load(database: Database, feed: str, group: str) -> ReaderPosition | None:
    sql = "SELECT record FROM positions WHERE feed = ? AND subscriber = ?"
    rows = database.query(sql, feed, group)
    return ReaderPosition.parse(rows[0][0], group) if rows else None


def of_feed(database: Database, feed: str) -> dict[str, ReaderPosition]:
    rows = database.query("SELECT subscriber, record FROM positions WHERE feed = ?", feed)
    return {group: ReaderPosition.parse(text, group) for group, text in rows}


def save(database: Database, feed: str, group: str, position: ReaderPosition) -> None:
    sql = "INSERT OR REPLACE INTO positions VALUES (?, ?, ?)"
    database.execute(sql, feed, group, position.text)


def remove(database: Database, feed: str, group: str) -> bool:
    sql = "DELETE FROM positions WHERE feed = ? AND subscriber = ?"
    return bool(database.execute(sql, feed, group))
