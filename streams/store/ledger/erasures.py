"""Erasing in the ledger: keeping a key out of polls, blanking its entries, and letting it in."""

from collections.abc import Iterable, Iterator

import msgspec

from streams.core.errors import StreamsError
from streams.core.health import Finding
from streams.core.protocol.erasure import EXCLUDED, LIFTED, MADE, Cover, Exclusion
from streams.core.protocol.records import PartitionId
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import decisions, entries, epochs, findings, life, lineage
from streams.store.ledger.gates import chain_covers, decide, erasures_of

RETURNED = "a poll that began before the erasure has delivered the row since"


def excluded(database: Database, feed: str, scope: str | None = None) -> dict[bytes, Exclusion]:
    """The keys that are kept out now, in one scope or in all."""
    every = erasures_of(database, feed).excluded.copy()
    return {key: exclusion for key, exclusion in every.items() if scope in (None, exclusion.scope)}


def exclude(database: Database, feed: str, exclusion: Exclusion) -> None:
    """Keep a key out of later polls, unless it is already."""
    with decisions.locked(database, feed):
        if exclusion.key_bytes not in erasures_of(database, feed).excluded:
            decide(database, feed, EXCLUDED, exclusion)


def begin(database: Database, feed: str, exclusion: Exclusion, cause: str) -> None:
    """Keep a key out, and raise the finding that stands until its erasure is finished."""
    with decisions.locked(database, feed):
        exclude(database, feed, exclusion)
        findings.store(database, feed, unfinished(exclusion, cause))


def lift(database: Database, feed: str, exclusion: Exclusion) -> bool:
    """Let a key into polls again. Returns whether it was kept out."""
    with decisions.locked(database, feed):
        if was := exclusion.key_bytes in erasures_of(database, feed).excluded:
            decide(database, feed, LIFTED, exclusion)
    return was


def unfinished(exclusion: Exclusion, cause: str) -> Finding:
    """The finding that stands from an erasure's start to its end."""
    subject = exclusion.key_bytes.decode()
    step = "streams ledger erase FEED KEY...  # again, with that key"
    message = f"the erasure of {subject} is not finished"
    return Finding("erasure_unfinished", message, cause, step, subject=subject)


def still_live(database: Database, feed: str) -> Iterator[Exclusion]:
    """The keys that are kept out, and yet are live."""
    return (key for key in excluded(database, feed).values() if is_live(database, feed, key))


def is_live(database: Database, feed: str, exclusion: Exclusion) -> bool:
    """Whether the differ's state has the key: its last delta is no delete."""
    condition, parameters = entries.at_key(feed, exclusion.scope, exclusion.key)
    rows = database.query(f"SELECT epoch, seq, op FROM entries WHERE {condition}", *parameters)
    epoch, _, op = max(rows, default=(0, 0, "deleted"))
    return (
        op != "deleted"
        and epoch >= lineage.of(database, epochs.required(database, feed))[0].number
        and not life.removal(database, feed)
    )


def refuse_live(database: Database, feed: str, exclusion: Exclusion) -> None:
    """Refuse to finish while the differ's state still has the key's row."""
    if is_live(database, feed, exclusion):
        raise StreamsError(f"{feed}: {RETURNED}: run this again")


def covers_of(database: Database, feed: str, exclusion: Exclusion) -> list[Cover]:
    """What the earlier erasures of this key cover."""
    made = decisions.listed(database, feed, MADE, subject=exclusion.scope)
    details = (decision.statement.detail for decision in made)
    ours = [c for detail in details if detail["key"] == exclusion.key for c in detail["covers"]]
    return msgspec.convert(ours, list[Cover])


def blank(database: Database, feed: str, exclusion: Exclusion, covers: Iterable[Cover]) -> int:
    """Chain an erasure, and remove the rows from the entries that it covers. Returns how many."""
    covers, count = list(covers), 0
    with decisions.locked(database, feed):
        chain_covers(database, feed, exclusion, covers)
        for cover in covers:
            partition = PartitionId(feed, cover.epoch, cover.partition)
            condition, parameters = entries.at_key(feed, cover.scope, cover.key)
            sql = f"SELECT epoch, partition, seq FROM entries WHERE {condition}"
            rows = database.query(sql, *parameters)
            ours = [seq for *at, seq in rows if at == [cover.epoch, cover.partition]]
            seqs = [seq for seq in ours if seq <= cover.seq]
            database.execute_many(
                f"UPDATE stored_entries SET before = NULL, after = NULL "
                f"WHERE {AT_PARTITION} AND seq = ?",
                [(*partition.columns, seq) for seq in seqs],
            )
            count += len(seqs)
    return count


def document_is_needed(database: Database, payload_sha256: str) -> bool:
    """Whether an entry that is not erased, of any feed, points at this document."""
    sql = "SELECT 1 FROM stored_entries WHERE document LIKE ? AND after IS NOT NULL LIMIT 1"
    return bool(database.query(sql, f'%"{payload_sha256}"%'))
