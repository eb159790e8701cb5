"""Copies one feed from an embedded ledger into another, hash for hash. It can be run again."""

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.chain import LedgerEntry
from streams.core.protocol.delta_batch import DeltaBatch, batches_of, from_hex
from streams.core.protocol.records import PartitionId
from streams.store.db.database import Database, marks
from streams.store.ledger import blocks, decisions, entries, epochs, stored_entries

_CHAINED = ("epochs", "holds", "decisions")
_OTHERS = (
    "outlines",
    "polls",
    "quarantine",
    "dismissals",
    "scopes",
    "parked",
    "sinks",
    "dead_letters",
)
_PAGE_ROWS = 500


def refuse_other_history(source: Database, target: Database, feed: str) -> None:
    """Refuse a target that has a feed of this name, unless it is a copy of the source's."""
    theirs = epochs.listed(target, feed)
    if theirs[:1] != epochs.listed(source, feed)[:1] and (
        theirs or decisions.head(target, feed).seq
    ):
        raise SettingsError(
            f"the ledger at STREAMS_DATABASE_URL has another history of {feed}, and two cannot be "
            "merged. Move to an empty database. To change that feed's partitions instead, set "
            "STREAMS_HOME to an empty folder"
        )


def copy_feed(source: Database, target: Database, feed: str) -> None:
    """The source must be sealed. Its seal goes first, so that no stage starts on half a copy."""
    with decisions.locked(target, feed):
        if not epochs.latest(target, feed):
            refuse_other_history(source, target, feed)
            for table in _CHAINED:
                _copy_table(source, target, table, feed)
            used = """SELECT * FROM policies WHERE id IN
                (SELECT subject FROM decisions WHERE feed = ? AND kind = 'policy.used')"""
            sql = "INSERT INTO policies VALUES (?, ?) ON CONFLICT DO NOTHING"
            target.execute_many(sql, source.query(used, feed))
    for epoch in epochs.listed(source, feed):
        for partition in epoch.partition_ids:
            _copy_entries(source, target, partition)
    for table in _OTHERS:
        _copy_table(source, target, table, feed)


def _copy_entries(source: Database, target: Database, partition: PartitionId) -> None:
    for rows in entries.rows_after(source, partition, entries.head(target, partition).seq):
        page = list(map(entries.from_row, rows))
        first, last = page[0].delta.seq, page[-1].delta.seq
        with target.transaction(f"entries {partition.columns}"):
            if first != entries.head(target, partition).seq + 1 or last - first >= len(page):
                raise StreamsError(
                    f"{partition.feed}: the embedded ledger lacks an entry before seq {last}: run "
                    "`streams ledger verify` on it"
                )
            hashes = [bytes.fromhex(entry.hash) for entry in page]
            stored_entries.insert(target, _as_batches(page), hashes)
            blocks.summarise(target, partition, last)


def _as_batches(page: list[LedgerEntry]) -> list[DeltaBatch]:
    """The entries by column, with the hashes that they were stored with: rows may be erased."""
    batches, first = batches_of(entry.delta for entry in page), page[0].delta.seq
    for batch in batches:
        stored = page[batch.first_seq - first : batch.last_seq + 1 - first]
        batch.before_hashes = from_hex(entry.before_sha256 for entry in stored)
        batch.after_hashes = from_hex(entry.after_sha256 for entry in stored)
    return batches


def _copy_table(source: Database, target: Database, table: str, feed: str) -> None:
    columns = [row[1] for row in source.query(f"PRAGMA table_info({table})")]
    sql = f"""INSERT INTO {table} ({", ".join(columns)}) VALUES ({marks(len(columns))})
        ON CONFLICT DO NOTHING"""
    page = f"""SELECT rowid, * FROM {table} WHERE +feed = ? AND rowid > ?
        ORDER BY rowid LIMIT {_PAGE_ROWS}"""
    for rows in source.pages(page, feed, after=0):
        with decisions.locked(target, feed):
            target.execute_many(sql, [row[1:] for row in rows])
