"""The `dead_letters` table: the places of the deltas that a sink or a group has passed over."""

from collections.abc import Iterable
from typing import NamedTuple

from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.service.deadline import now_text
from streams.store.db.database import Database
from streams.store.ledger import entries

LETTERS_MAX = 1000
"""A sink with this many waits instead, so that a broken receiver cannot lose a whole feed."""
_AT_LETTER = "feed = ? AND subscriber = ? AND epoch = ? AND partition = ? AND seq = ?"


class DeadLetter(NamedTuple):
    feed: str
    subscriber: str
    epoch: int
    partition: int
    seq: int
    added_at: str
    reason: str
    resend: int
    """Whether the sink has been asked to send it again."""

    def delta(self, database: Database) -> DeltaRecord | None:
        """Read its delta from the ledger, which may lack it for a while after a restore."""
        return entries.delta_at(
            database, PartitionId(self.feed, self.epoch, self.partition), self.seq
        )


def add(database: Database, subscriber: str, partition: PartitionId, seq: int, reason: str) -> None:
    """Add a dead letter, or give the one at this place a new reason."""
    database.execute(
        """INSERT INTO dead_letters VALUES (?, ?, ?, ?, ?, ?, ?, 0)
        ON CONFLICT (feed, subscriber, epoch, partition, seq)
        DO UPDATE SET reason = excluded.reason, resend = 0""",
        *(partition.feed, subscriber, partition.epoch, partition.number, seq),
        *(now_text(), reason),
    )


def listed(database: Database, feed: str, subscriber: str | None = None) -> list[DeadLetter]:
    condition, more = ("", []) if subscriber is None else ("AND subscriber = ?", [subscriber])
    sql = f"""SELECT {", ".join(DeadLetter._fields)} FROM dead_letters WHERE feed = ? {condition}
        ORDER BY subscriber, epoch, partition, seq"""
    return [DeadLetter(*row) for row in database.query(sql, feed, *more)]


def has_resends(database: Database, feed: str, subscriber: str) -> bool:
    sql = "SELECT 1 FROM dead_letters WHERE feed = ? AND subscriber = ? AND resend = 1 LIMIT 1"
    return bool(database.query(sql, feed, subscriber))


def ask_resend(database: Database, letters: Iterable[DeadLetter]) -> None:
    sql = f"UPDATE dead_letters SET resend = 1 WHERE {_AT_LETTER}"
    database.execute_many(sql, [letter[:5] for letter in letters])


def remove(database: Database, letters: Iterable[DeadLetter]) -> None:
    if keys := [letter[:5] for letter in letters]:
        database.execute_many(f"DELETE FROM dead_letters WHERE {_AT_LETTER}", keys)
