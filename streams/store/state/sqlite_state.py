"""The embedded differ's state. It lives beside the ledger, and points into it for the rows."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from streams.core.protocol.checkpoint import Checkpoint, Entry, Step
from streams.core.protocol.records import PartitionId
from streams.service.disk_map import key_range
from streams.store.db.database import Database, Row, marks

_SCAN_KEYS = 20_000
_IN_SCOPE = "checkpoint = ? AND key > ? AND key < ? AND digest IS NOT NULL"


class SqliteState:
    """Call `load`, the reads and `write` within one transaction, which is their fence."""

    def __init__(self, database: Database, place: PartitionId) -> None:
        self._database = database
        self._place = place
        self._number = self._seq = 0
        self._read: dict[bytes, Row] = {}
        """What `entries` has found in this transaction."""

    def load(self) -> Checkpoint:
        sql = "SELECT number, next_offset, seq FROM checkpoints WHERE feed = ? AND epoch = ?"
        rows = self._database.query(sql, self._place.feed, self._place.epoch)
        self._read = {}
        self._number, offset, self._seq = rows[0] if rows else (0, 0, 0)
        return Checkpoint(offset=offset, seq=self._seq, resume=offset)

    def digests(self, scope: str, keys: Sequence[bytes]) -> list[bytes | None]:
        sql = f"SELECT key, digest FROM state WHERE checkpoint = ? AND key IN ({marks(len(keys))})"
        found: dict[bytes, bytes | None] = dict(
            self._database.query(sql, self._number, *map(bytearray, keys))
        )
        return list(map(found.get, keys))

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        sql = f"""
            SELECT state.key, version, fingerprint, after, order_value, state.seq
            FROM state CROSS JOIN stored_entries AS entries
            ON feed = ? AND epoch = ? AND partition = ? AND entries.seq = state.seq
            WHERE checkpoint = ? AND state.key IN ({marks(len(keys))})"""
        rows = self._database.query(sql, *self._place.columns, self._number, *map(bytearray, keys))
        self._read.update({row[0]: row for row in rows})
        found = {
            key: Entry(version, fingerprint.hex() if fingerprint else None, after, order)
            for key, version, fingerprint, after, order, _ in rows
        }
        return list(map(found.get, keys))

    def before_seqs(self, step: Step) -> list[int | None]:
        """For each delta, the `seq` of the entry that its `before` was read from, if it was."""
        if not self._read:
            return []
        return [
            row[5] if row and row[3] is delta.before is not None else None
            for delta, row in zip(step.deltas, map(self._read.get, step.hashes.keys), strict=True)
        ]

    def live_keys(self, scope: str) -> Iterator[list[bytes]]:
        return ([row[0] for row in rows] for rows in self._scan("key", scope))

    def keys_since(self, scope: str, offset: int) -> Iterator[list[bytes]]:
        return self.live_keys(scope)

    def live_digests(self, scope: str) -> Iterator[list[tuple[bytes, bytes]]]:
        return self._scan("key, digest", scope)

    def holds_more_than(self, scope: str, keys: int) -> bool:
        sql = f"SELECT 1 FROM state WHERE {_IN_SCOPE} LIMIT 1 OFFSET ?"
        return self._seq > keys and bool(self._database.query(sql, *self._bounds(scope), keys))

    def _scan(self, columns: str, scope: str) -> Iterator[list[Any]]:
        number, after, end = self._bounds(scope)
        sql = f"SELECT {columns} FROM state WHERE {_IN_SCOPE} ORDER BY key LIMIT {_SCAN_KEYS}"
        while rows := self._database.query(sql, number, after, end):
            yield rows
            after = rows[-1][0]

    def _bounds(self, scope: str) -> tuple[int, bytes, bytes]:
        return self._number, *key_range(scope)

    def erase(self) -> None:
        """Delete every key, in short transactions. The checkpoint stays, and keeps its number."""
        self.load()
        some = f"SELECT key FROM state WHERE checkpoint = ? LIMIT {_SCAN_KEYS}"
        sql = f"DELETE FROM state WHERE checkpoint = ? AND key IN ({some})"
        while self._database.execute(sql, self._number, self._number):
            continue

    def write(self, step: Step) -> None:
        ((self._number,),) = self._database.query(
            """INSERT INTO checkpoints (feed, epoch, next_offset, seq) VALUES (?, ?, ?, ?)
            ON CONFLICT (feed, epoch) DO UPDATE
            SET next_offset = excluded.next_offset, seq = excluded.seq RETURNING number""",
            *(self._place.feed, self._place.epoch, step.checkpoint.offset, step.checkpoint.seq),
        )
        number = self._number
        self._database.execute_many(
            "UPDATE state SET digest = ? WHERE checkpoint = ? AND key = ?",
            [(digest, number, key) for _, key, digest in step.refreshed],
        )
        hashes = step.hashes
        # sqlite3 binds a bytearray at once, but first looks for an adapter for bytes.
        rows = zip(
            repeat(number),
            map(bytearray, hashes.keys),
            [digest and bytearray(digest) for digest in hashes.digests],
            [delta.seq for delta in step.deltas],
        )
        self._database.execute_many("INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?)", rows)
