"""The `writer_offsets` table: how far the ledger holds the polls and quarantine topics."""

from streams.core.protocol.records import PartitionId
from streams.store.db.database import Database
from streams.store.ledger.entries import AT_PLACE


def load(database: Database, place: PartitionId, topic: str) -> int:
    sql = f"SELECT next_offset FROM writer_offsets WHERE {AT_PLACE} AND topic = ?"
    return next((offset for (offset,) in database.query(sql, *place.columns, topic)), 0)


def advance(database: Database, place: PartitionId, topic: str, next_offset: int) -> None:
    sql = """INSERT INTO writer_offsets VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (feed, epoch, partition, topic) DO UPDATE SET next_offset = excluded.next_offset
        WHERE excluded.next_offset > writer_offsets.next_offset"""
    database.execute(sql, *place.columns, topic, next_offset)
