"""The `sinks` table: each sink's position, and its last failure."""

from typing import NamedTuple

import msgspec

from streams.core.protocol.position import SinkPosition
from streams.store.db.database import AT_PARTITION, Database, json_text
from streams.store.ledger import entries, lineage
from streams.store.ledger.epochs import Epoch

_AT_SINK = "feed = ? AND name = ?"


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    reason: str
    """It holds no row's content, since it is shown in `status`."""
    delta: tuple[int, int] | None = None
    """The partition and `seq` of the delta that the sink waits on."""
    refusals: int = 0


class SinkState(NamedTuple):
    position: SinkPosition
    failure: Failure | None = None
    announced: str | None = None
    """The record of a sink that sends findings."""


def lease_name(feed: str, name: str) -> str:
    return f"sink {feed} {name}"


def first_position(epoch: Epoch, seqs: list[int] | None = None, moves: int = 0) -> SinkPosition:
    start = tuple(seqs or [0] * epoch.partitions)
    return SinkPosition(epoch=epoch.number, began_at=epoch.began_at, seqs=start, moves=moves)


def load(database: Database, feed: str, name: str) -> SinkState | None:
    sql = f"SELECT position, failure, announced FROM sinks WHERE {_AT_SINK}"
    for position, failure, announced in database.query(sql, feed, name):
        failed = msgspec.json.decode(failure, type=Failure) if failure else None
        return SinkState(SinkPosition.parse(position), failed, announced)
    return None


def names(database: Database, feed: str) -> list[str]:
    return database.values("SELECT name FROM sinks WHERE feed = ? ORDER BY name", feed)


def create(database: Database, feed: str, name: str, position: SinkPosition) -> None:
    sql = "INSERT INTO sinks (feed, name, position) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    database.execute(sql, feed, name, position.text)


def move(database: Database, feed: str, name: str, old: SinkPosition, new: SinkPosition) -> bool:
    """Store a position and clear the failure. Returns False if someone else has moved it."""
    sql = f"UPDATE sinks SET position = ?, failure = NULL WHERE {_AT_SINK} AND position = ?"
    if database.execute(sql, new.text, feed, name, old.text):
        return True
    stored = database.values(f"SELECT position FROM sinks WHERE {_AT_SINK}", feed, name)
    return any(  # an earlier release spelled the same position with fewer fields
        SinkPosition.parse(text) == old and database.execute(sql, new.text, feed, name, text)
        for text in stored
    )


def set_failure(database: Database, feed: str, name: str, failure: Failure | None) -> None:
    text = failure and json_text(failure)
    database.execute(f"UPDATE sinks SET failure = ? WHERE {_AT_SINK}", text, feed, name)


def databases(database: Database, feed: str, name: str) -> dict[str, str]:
    """The databases that a SQL sink has written to: by a hash of each address, how it is shown."""
    text = database.value(f"SELECT databases FROM sinks WHERE {_AT_SINK}", feed, name)
    return msgspec.json.decode(text or "{}", type=dict[str, str])


def note_database(database: Database, feed: str, name: str, address_hash: str, shown: str) -> None:
    if address_hash not in (known := databases(database, feed, name)):
        text = json_text(known | {address_hash: shown})
        database.execute(f"UPDATE sinks SET databases = ? WHERE {_AT_SINK}", text, feed, name)


def set_announced(database: Database, feed: str, name: str, record: str) -> None:
    sql = f"UPDATE sinks SET announced = ?, failure = NULL WHERE {_AT_SINK}"
    database.execute(sql, record, feed, name)


def remove(database: Database, feed: str, name: str) -> bool:
    return bool(database.execute(f"DELETE FROM sinks WHERE {_AT_SINK}", feed, name))


def has_work(database: Database, epoch: Epoch, position: SinkPosition) -> bool:
    """Whether the ledger has an entry beyond `position`. It asks once, for all partitions."""
    lookups = " UNION ALL ".join(
        f"SELECT 1 FROM entries WHERE {AT_PARTITION} AND seq = ?" for _ in position.seqs
    )
    wanted = zip(epoch.partition_ids, position.seqs, strict=True)
    parameters = (value for at, seq in wanted for value in (*at.columns, seq + 1))
    return bool(database.query(lookups, *parameters))


def first_of_lineage(database: Database, epoch: Epoch, moves: int = 0) -> SinkPosition:
    """Where a sink must begin to get all of an epoch's rows, which may be before a move."""
    afresh = [one for one in lineage.of(database, epoch) if not any(one.inherited or [])]
    return first_position(afresh[-1], moves=moves)


def is_in_ledger(database: Database, epoch: Epoch, position: SinkPosition) -> bool:
    """Whether the ledger holds all that a position has passed. After a restore it may not."""
    heads = entries.head_seqs(database, epoch)
    if any(seq > head for seq, head in zip(position.seqs, heads, strict=True)):
        return False
    if position.last is None:
        return True
    partition, delta_id = position.last
    return (
        lineage.id_at(database, epoch.partition_id(partition), position.seqs[partition]) == delta_id
    )
