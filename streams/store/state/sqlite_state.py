"""The embedded differ's state: packed digests beside the ledger, whose entries hold the rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from zlib import crc32

from streams.core.errors import Fenced
from streams.core.protocol import digests
from streams.core.protocol.checkpoint import Checkpoint, Entry, Step
from streams.core.protocol.records import PartitionId
from streams.core.rows.policy import policy_id
from streams.store.db.database import Database, Row, json_text
from streams.store.ledger.stored_entries import keys_of

_ERASED_AT_ONCE = 100
_SEGMENTS_AT_ONCE = 6
"""Few, since one holds all the keys of a long step."""
_OF_SCOPE = "digest_segments WHERE checkpoint = ? AND scope = ?"
_WITH_CRC = """stored_entries INDEXED BY entries_by_key
    WHERE key_crc = crc.value AND feed = ?2 AND epoch = ?3 AND scope = ?4"""
_ENTRIES = """SELECT CAST(entry.key AS BLOB), version, fingerprint, CAST(after AS BLOB),
        order_value, seq
    FROM json_each(?1) AS crc CROSS JOIN stored_entries AS entry WHERE entry.rowid {}"""
_NEWEST = _ENTRIES.format(f"= (SELECT rowid FROM {_WITH_CRC} ORDER BY version DESC LIMIT 1)")
_EVERY = _ENTRIES.format(f"IN (SELECT rowid FROM {_WITH_CRC}) ORDER BY seq")


class SqliteState:
    """Call `load`, the reads and `write` within one transaction, which is their fence."""

    def __init__(self, database: Database, partition: PartitionId) -> None:
        self._database = database
        self._epoch = partition.feed, partition.epoch
        self._number = 0

    def load(self) -> Checkpoint:
        sql = "SELECT number, next_offset, seq FROM checkpoints WHERE feed = ? AND epoch = ?"
        rows = self._database.query(sql, *self._epoch)
        self._number, offset, seq = rows[0] if rows else (0, 0, 0)
        return Checkpoint(offset=offset, seq=seq, resume=offset)

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]:
        """The newest entry with a key's CRC is its own, unless another key shares that."""
        last = self._last_entries(_NEWEST, scope, keys)
        taken = set(map(crc32, last))
        if shadowed := [key for key in keys if key not in last and crc32(key) in taken]:
            last |= self._last_entries(_EVERY, scope, shadowed)
        return list(map(last.get, keys))

    def _last_entries(self, sql: str, scope: str, keys: Sequence[bytes]) -> dict[bytes, Entry]:
        crcs = json_text(sorted(map(crc32, keys)))
        rows = self._database.query(sql, crcs, *self._epoch, scope)
        if not rows:
            return {}
        stored_keys, *columns = zip(*rows, strict=True)
        return dict(zip(keys_of(scope, stored_keys), map(Entry, *columns), strict=True))

    def segments(self, scope: str) -> Iterator[bytes]:
        """Each page begins with the last one's end, so that a compaction between them shows."""
        sql = f"SELECT number, packed FROM {_OF_SCOPE} AND number >= ? ORDER BY number LIMIT ?"
        last, size = 0, _SEGMENTS_AT_ONCE + 1
        while True:
            page = self._database.query(sql, self._number, scope, last, size)
            if last and not (page and page[0][0] == last):
                raise Fenced("the digests were compacted while they were read")
            yield from (packed for number, packed in page if number != last)
            if len(page) < size:
                return
            last = page[-1][0]

    def segments_since(self, scope: str, offset: int) -> Iterator[bytes]:
        return self.segments(scope)

    def erase(self) -> None:
        """Delete the digests, in short transactions. The checkpoint stays, and keeps its number."""
        self.load()
        some = f"SELECT number FROM digest_segments WHERE checkpoint = ? LIMIT {_ERASED_AT_ONCE}"
        sql = f"DELETE FROM digest_segments WHERE number IN ({some})"
        while self._database.execute(sql, self._number):
            continue

    def write(self, step: Step) -> None:
        ((self._number,),) = self._database.query(
            """INSERT INTO checkpoints (feed, epoch, next_offset, seq) VALUES (?, ?, ?, ?)
            ON CONFLICT (feed, epoch) DO UPDATE
            SET next_offset = excluded.next_offset, seq = excluded.seq RETURNING number""",
            *(*self._epoch, step.checkpoint.offset, step.checkpoint.seq),
        )
        for scope, growth in digests.growth_of(step).items():
            _, live, waste = self._totals(scope)
            self._append(scope, growth.segments, live + growth.live, waste + growth.waste)
        if report := step.report:
            last, live, waste = self._totals(report.scope)
            if digests.is_wasteful(live, waste):
                segments = digests.compacted(self.segments(report.scope), policy_id(report.policy))
                first, sql = next(segments), f"DELETE FROM {_OF_SCOPE} AND number <= ?"
                # The new ones reuse the pages, and the last old one keeps them off its number.
                self._database.execute(sql, self._number, report.scope, last - 1)
                self._append(report.scope, chain([first], segments), live, 0)
                self._database.execute(sql, self._number, report.scope, last)

    def _totals(self, scope: str) -> Row:
        """The number of the scope's last segment, its live keys and its waste."""
        sql = f"SELECT number, live, waste FROM {_OF_SCOPE} ORDER BY number DESC LIMIT 1"
        return next(iter(self._database.query(sql, self._number, scope)), (0, 0, 0))

    def _append(self, scope: str, segments: Iterable[bytes], live: int, waste: int) -> None:
        sql = """INSERT INTO digest_segments (checkpoint, scope, live, waste, packed)
            VALUES (?, ?, ?, ?, ?)"""
        for segment in segments:
            self._database.execute(sql, self._number, scope, live, waste, segment)
