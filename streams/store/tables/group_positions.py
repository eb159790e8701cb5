"""The `group_positions` table: a copy of each Kafka group's position, which never expires."""

from collections.abc import Mapping

from streams.core.protocol.position import ReaderPosition
from streams.store.db.database import Database

_AT_GROUP = "feed = ? AND subscriber = ?"


def load(database: Database, feed: str, group: str) -> dict[int, ReaderPosition]:
    sql = f"SELECT partition, record FROM group_positions WHERE {_AT_GROUP}"
    return {n: ReaderPosition.parse(text, group) for n, text in database.query(sql, feed, group)}


def of_feed(database: Database, feed: str) -> dict[str, dict[int, ReaderPosition]]:
    names = database.query("SELECT DISTINCT subscriber FROM group_positions WHERE feed = ?", feed)
    return {group: load(database, feed, group) for (group,) in names}


def save(database: Database, feed: str, group: str, at: Mapping[int, ReaderPosition]) -> None:
    database.execute_many(
        """INSERT INTO group_positions VALUES (?, ?, ?, ?)
        ON CONFLICT (feed, subscriber, partition) DO UPDATE SET record = excluded.record""",
        [(feed, group, partition, position.text) for partition, position in sorted(at.items())],
    )


def remove(database: Database, feed: str, group: str) -> bool:
    return bool(database.execute(f"DELETE FROM group_positions WHERE {_AT_GROUP}", feed, group))
