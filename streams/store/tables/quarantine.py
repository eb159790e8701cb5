"""The `quarantine` table, and the rows in it that a cursor feed will not offer again."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from streams.core.protocol.records import Quarantined, identity
from streams.service.deadline import now_text
from streams.store.db.database import Database, json_text
from streams.store.ledger import decisions, entries, gates, polls
from streams.store.ledger.epochs import Epoch

NEW_IN_A_POLL_MAX = 10_000
"""A poll adds no more rows than this. Its report counts them all, and the topic has them all."""
_PAGE_SUBJECTS = 200
_UPSERT = """INSERT INTO quarantine (
        id, feed, epoch, poll_id, recorded_at, subject, record, first_at, source_offset, row_index
    ) SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM quarantine WHERE id = ?)
    ON CONFLICT (feed, epoch, subject) DO UPDATE
    SET id = excluded.id, poll_id = excluded.poll_id, recorded_at = excluded.recorded_at,
        record = excluded.record, source_offset = excluded.source_offset,
        row_index = excluded.row_index,
        times = quarantine.times + 1, times_in_poll = CASE
            WHEN quarantine.poll_id = excluded.poll_id THEN quarantine.times_in_poll + 1 ELSE 1 END
    WHERE (excluded.recorded_at, excluded.source_offset)
            > (quarantine.recorded_at, quarantine.source_offset)
        OR (excluded.source_offset, excluded.row_index)
            > (quarantine.source_offset, quarantine.row_index)"""
_decode = msgspec.json.Decoder(Quarantined).decode


class Subject(msgspec.Struct, frozen=True):
    """One row, however many polls brought it."""

    id: str
    latest: Quarantined
    times: int
    first_at: str
    last_at: str


def record(database: Database, records: Sequence[Quarantined]) -> None:
    """Store each row once, with when it was first and last seen.

    A message's first record stands, though after a loss its next may lack the scope and the key.
    """
    feed, now = records[0].feed, now_text()
    with database.transaction(f"quarantine {feed}"):
        kept = gates.inward_records(database, records)
        database.execute_many(
            _UPSERT,
            [
                (
                    *(item.id, item.feed, item.epoch, item.poll_id, item.polled_at or now),
                    *(_subject(item), json_text(item)),
                    *(item.polled_at or now, item.source_offset, item.row_index, item.id),
                )
                for item in _within_bound(database, kept)
            ],
        )


def _subject(item: Quarantined) -> str:
    """A stray message, which belongs to no poll, is known by where it was found too."""
    topic = [] if item.poll_id else [item.topic, item.partition]
    return identity(item.scope, item.key or item.raw, *topic)


def _within_bound(database: Database, records: list[Quarantined]) -> Iterator[Quarantined]:
    """Once a poll has filled its share, only the rows that are stored already."""
    counts = {poll: count_in(database, poll or "") for poll in {one.poll_id for one in records}}
    known = "SELECT 1 FROM quarantine WHERE feed = ? AND epoch = ? AND subject = ?"
    for item in records:
        counts[item.poll_id] += 1
        if counts[item.poll_id] <= NEW_IN_A_POLL_MAX or database.query(
            known, item.feed, item.epoch, _subject(item)
        ):
            yield item


def count_in(database: Database, poll_id: str) -> int:
    """How many of this poll's records have arrived, unless a later poll brought them again."""
    sql = "SELECT sum(times_in_poll) FROM quarantine WHERE poll_id = ?"
    return int(database.value(sql, poll_id) or 0)


def remove(database: Database, epoch: Epoch, subject_ids: Iterable[str]) -> None:
    sql = "DELETE FROM quarantine WHERE feed = ? AND epoch = ? AND subject = ?"
    with database.transaction(f"quarantine {epoch.feed}"):
        database.execute_many(sql, [(epoch.feed, epoch.number, one) for one in subject_ids])


def remove_older(database: Database, epoch: Epoch, time: str, *, cursor: bool) -> None:
    """Remove what was last seen before `time`, unless it is still to be fixed."""
    old = [
        subject.id
        for subject in islice(subjects(database, epoch, seen_before=time), NEW_IN_A_POLL_MAX)
        if subject.latest.poll_id is None or is_fixed(database, subject, cursor=cursor)
    ]
    remove(database, epoch, old)


def of_poll(database: Database, poll_id: str, limit: int) -> list[Quarantined]:
    sql = "SELECT record FROM quarantine WHERE poll_id = ? LIMIT ?"
    return list(map(_decode, database.values(sql, poll_id, limit)))


def subjects(
    database: Database, epoch: Epoch, after: str = "", *, seen_before: str = "~"
) -> Iterator[Subject]:
    """The rows whose `id` is beyond `after`. Each is known by its key, or else by its bytes."""
    sql = f"""SELECT subject, times, first_at, recorded_at, record FROM quarantine
        WHERE feed = ? AND epoch = ? AND recorded_at < ? AND subject > ?
        ORDER BY subject LIMIT {_PAGE_SUBJECTS}"""
    for rows in database.pages(sql, epoch.feed, epoch.number, seen_before, after=after):
        for subject, times, first_at, last_at, text in rows:
            yield Subject(subject, _decode(text), times, first_at, last_at)


def is_fixed(database: Database, subject: Subject, *, cursor: bool) -> bool:
    """Whether a later snapshot did not bring it or, on a cursor feed, its key had a delta since."""
    item = subject.latest
    if item.poll_id is None:
        return False
    if cursor:
        key = item.key
        return key is not None and entries.knows(
            database, item.feed, item.scope, key, subject.last_at
        )
    last = polls.last_finished(database, item.feed, item.epoch, item.scope)
    return last is not None and last.polled_at > subject.last_at


def listed(database: Database, epoch: Epoch) -> Iterator[Subject]:
    """The rows that were neither delivered since, nor dismissed."""
    for subject in subjects(database, epoch):
        if subject.latest.poll_id is not None and not is_settled(database, subject):
            yield subject


def is_settled(database: Database, subject: Subject) -> bool:
    return is_fixed(database, subject, cursor=True) or is_dismissed(database, subject)


def is_dismissed(database: Database, subject: Subject) -> bool:
    sql = "SELECT 1 FROM dismissals WHERE feed = ? AND row_sha256 = ?"
    return bool(database.query(sql, subject.latest.feed, _row_hash(subject.latest)))


def dismiss(
    database: Database, feed: str, rows: Sequence[Quarantined], reason: str, by: str | None = None
) -> None:
    """Give up these very rows. Another bad row under one of their keys is a finding again."""
    hashes = sorted(map(_row_hash, rows))
    with database.transaction(f"dismissals {feed}"):
        sql = "INSERT INTO dismissals VALUES (?, ?) ON CONFLICT DO NOTHING"
        database.execute_many(sql, [(feed, row_hash) for row_hash in hashes])
        detail = {"rows": len(hashes), "rows_sha256": identity(hashes)}
        decisions.record(database, feed, "quarantine.dismissed", detail, reason=reason, by=by)


def _row_hash(row: Quarantined) -> str:
    return identity("dismissal/1", row.scope, row.key, row.raw)
