"""A feed's move in the ledger: its old epoch is sealed, and a new one then continues it.

An embedded feed is first copied into the other ledger, hash for hash. That can be run again.
"""

from collections import Counter

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.chain import LedgerEntry
from streams.core.protocol.delta_batch import DeltaBatch, batches_of, from_hex
from streams.core.protocol.position import Earlier, ReaderPosition
from streams.core.protocol.records import PartitionId
from streams.store.db.database import Database, marks
from streams.store.ledger import blocks, decisions, entries, epochs, life, lineage, stored_entries
from streams.store.ledger.epochs import Epoch
from streams.store.tables import positions, scopes

SEALED, MOVED = "feed.sealed", "feed.moved"
"""The subject of each is the number of the epoch that the feed leaves."""
_OUR_PAUSE = {"by_move": True}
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


class Seal(msgspec.Struct, frozen=True, kw_only=True):
    """All that a move needs to know of the old epoch, once its topics are gone."""

    partitions: int
    """Of the new epoch."""
    groups: dict[str, Earlier]
    """How far each subscriber had come."""


def pause(database: Database, feed: str) -> None:
    """Pause the feed until `finish`, whatever people do with their own pauses."""
    with decisions.locked(database, feed):
        if not _our_pauses(database, feed):
            decisions.record(database, feed, life.PAUSED, _OUR_PAUSE, reason="it is being moved")


def seal(database: Database, old: Epoch, plan: Seal, reason: str) -> None:
    """Seal an epoch: it takes no more polls, and the move can only go forward."""
    detail = msgspec.to_builtins(plan)
    decisions.record(database, old.feed, SEALED, detail, reason=reason, subject=str(old.number))


def seal_of(database: Database, epoch: Epoch) -> Seal | None:
    decision = decisions.latest(database, epoch.feed, SEALED, str(epoch.number))
    return msgspec.convert(decision.statement.detail, Seal) if decision else None


def is_begun(database: Database, epoch: Epoch) -> bool:
    """Whether a move has paused or sealed this epoch, and must be finished."""
    return bool(_our_pauses(database, epoch.feed) or seal_of(database, epoch))


def refuse_sealed(database: Database, feed: str, epoch: int) -> None:
    if decisions.latest(database, feed, SEALED, str(epoch)):
        raise SettingsError(left(feed, epoch))


def left(feed: str, epoch: int) -> str:
    """What to tell those who meet a sealed epoch as the feed's latest."""
    return (
        f"{feed} has left epoch {epoch} by `streams feed move`. Set STREAMS_KAFKA and its "
        "companions; if the move was stopped before its end, run it again"
    )


def inherited_counts(database: Database, old: Epoch, new: Epoch) -> list[int]:
    """How many keys, deleted ones included, each of the new partitions takes over."""
    heads = entries.head_seqs(database, old)
    last = lineage.last_deltas(database, old, heads, deleted=True)
    counts = Counter(lineage.partition_in(new, delta) for delta in last)
    return [counts[partition] for partition in range(new.partitions)]


def positions_after(database: Database, old: Epoch, plan: Seal) -> dict[str, ReaderPosition]:
    """Each subscriber's position on every partition of the new epoch."""
    first = lineage.of(database, old)[0].number
    at_end = Earlier(old.number, entries.head_seqs(database, old))
    return {
        group: ReaderPosition.first(at.epoch)  # it has yet to consent to an epoch of new rows
        if at.epoch < first
        else ReaderPosition.moved(old.number + 1, first, None if at == at_end else at)
        for group, at in plan.groups.items()
    }


def finish(database: Database, old: Epoch, new: Epoch, plan: Seal, *, cursor: bool) -> None:
    """Begin the new epoch, with all that the poller remembered, in one transaction."""
    feed = old.feed
    with decisions.locked(database, feed):
        epochs.begin(database, new)
        scopes.carry_over(database, old, new)
        if cursor:  # a snapshot brings its bad rows again, and a cursor does not
            sql = "UPDATE quarantine SET epoch = ? WHERE feed = ? AND epoch = ?"
            database.execute(sql, new.number, feed, old.number)
        for group, position in positions_after(database, old, plan).items():
            positions.remove(database, feed, group)
            everywhere = dict.fromkeys(range(new.partitions), position)
            positions.save(database, feed, group, everywhere)
        detail = {"epoch": new.number, "partitions": new.partitions, "cluster": new.cluster}
        sealed = decisions.latest(database, feed, SEALED, str(old.number))
        reason = sealed.statement.reason if sealed else ""
        decisions.record(database, feed, MOVED, detail, reason=reason, subject=str(old.number))
        for ours in _our_pauses(database, feed):
            life.end_pause(database, feed, ours, reason="it was moved")


def _our_pauses(database: Database, feed: str) -> list[life.Pause]:
    standing = life.Pauses.read(database, feed).standing
    return [one for one in standing if one.statement.detail == _OUR_PAUSE]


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
