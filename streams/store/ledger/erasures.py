"""Erasures in the ledger: the keys that are kept out of polls, and the entries that are blank."""

from collections.abc import Iterable, Iterator

import msgspec

from streams.core.errors import StreamsError
from streams.core.health import Finding
from streams.core.protocol.erasure import EXCLUDED, LIFTED, MADE, Cover, Coverage
from streams.core.protocol.records import PartitionId, Report
from streams.core.rows.keys import decode_key, encode_key
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, findings, life, lineage

RETURNED = "a poll that began before the erasure has delivered the row since"


class Exclusion(msgspec.Struct, frozen=True):
    """A key that is kept out of polls, because it was erased."""

    scope: str
    key: dict[str, str]
    at: str = ""
    by: str = ""
    reason: str = ""

    @property
    def key_bytes(self) -> bytes:
        return encode_key(self.scope, self.key.values())


def excluded(database: Database, feed: str, scope: str | None = None) -> dict[bytes, Exclusion]:
    """The keys that are kept out now, in one scope or in all."""
    last = _last_decided(database, feed, scope)
    return {key: it for key, (kind, it) in last.items() if kind == EXCLUDED}


def last_excluded_at(database: Database, feed: str) -> dict[bytes, str]:
    """For each key that was ever erased, a time after which polls may have its rows again."""
    last = _last_decided(database, feed, None)
    return {key: it.at if kind == LIFTED else "~" for key, (kind, it) in last.items()}


def exclude(database: Database, feed: str, it: Exclusion) -> None:
    """Keep a key out of later polls, unless it is already."""
    with database.transaction(f"decisions {feed}"):
        if it.key_bytes not in excluded(database, feed, it.scope):
            _decide(database, feed, EXCLUDED, it)


def lift(database: Database, feed: str, it: Exclusion) -> bool:
    """Let a key into polls again. Returns whether it was kept out."""
    with database.transaction(f"decisions {feed}"):
        if was := it.key_bytes in excluded(database, feed, it.scope):
            _decide(database, feed, LIFTED, it)
    return was


def unfinished(it: Exclusion, cause: str) -> Finding:
    """The finding that stands from an erasure's start to its end."""
    subject = it.key_bytes.decode()
    step = "streams ledger erase FEED KEY...  # again, with that key"
    message = f"the erasure of {subject} is not finished"
    return Finding("erasure_unfinished", message, cause, step, subject=subject)


def with_content(database: Database, feed: str) -> Iterator[Exclusion]:
    """The keys that are kept out, and yet have a row in some entry."""
    for it in excluded(database, feed).values():
        condition, parameters = entries.at_key(feed, it.scope, it.key)
        sql = f"SELECT 1 FROM entries WHERE {condition} AND after IS NOT NULL LIMIT 1"
        if database.query(sql, *parameters):
            yield it


def catch_up(database: Database, report: Report) -> None:
    """Keep out again the keys of an erasure that this ledger has lost, as in a restore."""
    for key in map(str.encode, report.erased):
        kind, last = _last_decided(database, report.feed, report.scope).get(key, ("", None))
        if kind == EXCLUDED or (last and last.at > report.polled_at):
            continue
        names = epochs.required(database, report.feed, report.epoch).key_fields
        named = dict(zip(names, decode_key(key)[1], strict=False))
        cause = "the ledger was restored to a time before it, and has the content again"
        it = Exclusion(report.scope, named, reason=cause)
        exclude(database, report.feed, it)
        findings.store(database, report.feed, unfinished(it, cause))


def coverage(database: Database, feed: str) -> Coverage:
    """The entries that the feed's erasures cover."""
    return Coverage(decisions.listed(database, feed, MADE))


def covers_of(database: Database, feed: str, it: Exclusion) -> list[Cover]:
    """What the earlier erasures of this key cover."""
    details = (
        made.statement.detail for made in decisions.listed(database, feed, MADE, subject=it.scope)
    )
    ours = [cover for detail in details if detail["key"] == it.key for cover in detail["covers"]]
    return msgspec.convert(ours, list[Cover])


def blank(database: Database, feed: str, it: Exclusion, covers: Iterable[Cover]) -> int:
    """Chain an erasure, and remove the rows from the entries that it covers. Returns how many."""
    covers, count = list(covers), 0
    with database.transaction(f"decisions {feed}"):
        known = coverage(database, feed)
        if not all(known.has(cover) for cover in covers):
            _decide(database, feed, MADE, it, covers=covers)
        for cover in covers:
            place = PartitionId(feed, cover.epoch, cover.partition)
            condition, parameters = entries.at_key(feed, cover.scope, cover.key)
            sql = f"SELECT epoch, partition, seq FROM entries WHERE {condition}"
            rows = database.query(sql, *parameters)
            ours = [seq for *at, seq in rows if at == [cover.epoch, cover.partition]]
            seqs = [seq for seq in ours if seq <= cover.seq]
            database.execute_many(
                f"UPDATE stored_entries SET before = NULL, after = NULL "
                f"WHERE {entries.AT_PLACE} AND seq = ?",
                [(*place.columns, seq) for seq in seqs],
            )
            count += len(seqs)
    return count


def document_is_needed(database: Database, payload_sha256: str) -> bool:
    """Whether an entry that is not erased, of any feed, points at this document."""
    sql = "SELECT 1 FROM stored_entries WHERE document LIKE ? AND after IS NOT NULL LIMIT 1"
    return bool(database.query(sql, f'%"{payload_sha256}"%'))


def refuse_live(database: Database, feed: str, it: Exclusion) -> None:
    """A live key's last row must stay: a differ's state is rebuilt from it."""
    condition, parameters = entries.at_key(feed, it.scope, it.key)
    first = lineage.of(database, epochs.required(database, feed))[0].number
    rows = database.query(f"SELECT epoch, seq, op FROM entries WHERE {condition}", *parameters)
    epoch, _, op = max(rows, default=(first, 0, "deleted"))
    if epoch >= first and op != "deleted" and not life.removal(database, feed):
        raise StreamsError(f"{feed}: {RETURNED}: run this again")


def _decide(database: Database, feed: str, kind: str, it: Exclusion, **more: object) -> None:
    detail = {"scope": it.scope, "key": it.key, **more}
    decisions.record(database, feed, kind, detail, reason=it.reason, by=it.by, subject=it.scope)


def _last_decided(
    database: Database, feed: str, scope: str | None
) -> dict[bytes, tuple[str, Exclusion]]:
    last = {}
    for decision in decisions.listed(database, feed, EXCLUDED, LIFTED, subject=scope):
        said = decision.statement
        it = Exclusion(said.detail["scope"], said.detail["key"], said.at, said.by, said.reason)
        last[it.key_bytes] = decision.kind, it
    return last
