"""A cursor feed's quarantined rows, which the source will not offer again, and their dismissal."""

from collections.abc import Iterator, Sequence

from streams.core.protocol.records import Quarantined, identity
from streams.store.db.database import Database
from streams.store.ledger import decisions
from streams.store.ledger.epochs import Epoch
from streams.store.tables import quarantine
from streams.store.tables.quarantine import Subject


def listed(database: Database, epoch: Epoch) -> Iterator[Subject]:
    """The rows that were neither delivered since, nor dismissed."""
    for subject in quarantine.subjects(database, epoch):
        if subject.latest.poll_id is not None and not is_settled(database, subject):
            yield subject


def is_settled(database: Database, subject: Subject) -> bool:
    return quarantine.is_fixed(database, subject, cursor=True) or is_dismissed(database, subject)


def is_dismissed(database: Database, subject: Subject) -> bool:
    sql = "SELECT 1 FROM dismissals WHERE feed = ? AND row_sha256 = ?"
    return bool(database.query(sql, subject.latest.feed, _row_hash(subject.latest)))


def dismiss(database: Database, feed: str, rows: Sequence[Quarantined], reason: str) -> None:
    """Give up these very rows. Another bad row under one of their keys is a finding again."""
    hashes = sorted(map(_row_hash, rows))
    with database.transaction(f"dismissals {feed}"):
        sql = "INSERT INTO dismissals VALUES (?, ?) ON CONFLICT DO NOTHING"
        database.execute_many(sql, [(feed, row_hash) for row_hash in hashes])
        detail = {"rows": len(hashes), "rows_sha256": identity(hashes)}
        decisions.record(database, feed, "quarantine.dismissed", detail, reason=reason)


def _row_hash(row: Quarantined) -> str:
    return identity("dismissal/1", row.scope, row.key, row.raw)
