"""Subscribers' groups: their names, their leases, and their position on each partition.

In Kafka mode the brokers have the position, and this is a copy that never expires.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from streams.core.errors import SettingsError
from streams.core.protocol.position import ReaderPosition, subscriber_lease
from streams.feed.file import NAME
from streams.service.deadline import Deadline
from streams.store.db.database import Database

_AT_GROUP = "feed = ? AND subscriber = ?"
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


def load(database: Database, feed: str, group: str) -> dict[int, ReaderPosition]:
    sql = f"SELECT partition, record FROM group_positions WHERE {_AT_GROUP}"
    return {n: ReaderPosition.parse(text, group) for n, text in database.query(sql, feed, group)}


def of_feed(database: Database, feed: str) -> dict[str, dict[int, ReaderPosition]]:
    names = database.values("SELECT DISTINCT subscriber FROM group_positions WHERE feed = ?", feed)
    return {group: load(database, feed, group) for group in names}


def save(database: Database, feed: str, group: str, at: Mapping[int, ReaderPosition]) -> None:
    database.execute_many(
        """INSERT INTO group_positions VALUES (?, ?, ?, ?)
        ON CONFLICT (feed, subscriber, partition) DO UPDATE SET record = excluded.record""",
        [(feed, group, partition, position.text) for partition, position in sorted(at.items())],
    )


def remove(database: Database, feed: str, group: str) -> bool:
    return bool(database.execute(f"DELETE FROM group_positions WHERE {_AT_GROUP}", feed, group))
