"""The `decisions` table: who decided what about a feed, when and why, in one hash chain."""

import getpass
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec

from streams.core.protocol.chain import Decision, Head, Statement
from streams.service.deadline import now_text
from streams.store.db.database import Database, json_text, marks

_SELECT = "SELECT feed, number, kind, subject, role, record, hash FROM decisions WHERE feed = ?"
_PAGE = 1000


def current_user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "unknown"


def locked(database: Database, feed: str) -> AbstractContextManager[None]:
    """Begin a transaction in which nobody else decides anything about the feed."""
    return database.transaction(f"decisions {feed}")


def head(database: Database, feed: str) -> Head:
    sql = "SELECT number, hash FROM decisions WHERE feed = ? ORDER BY number DESC LIMIT 1"
    rows = database.query(sql, feed)
    return Head(*rows[0]) if rows else Head()


def record(
    database: Database,
    feed: str,
    kind: str,
    detail: Mapping[str, Any],
    *,
    reason: str = "",
    by: str | None = None,
    subject: str = "",
) -> Decision:
    """Append a decision. Call it within the transaction that carries the decision out."""
    now = now_text()
    statement = Statement(at=now, by=by or current_user(), reason=reason, detail=dict(detail))
    text = json_text(statement)
    with locked(database, feed):
        last = head(database, feed)
        unhashed = Decision(feed, last.seq + 1, kind, subject, _role(database), text, "")
        decision = msgspec.structs.replace(unhashed, hash=unhashed.hash_after(last.hash))
        sql = f"INSERT INTO decisions VALUES ({marks(7)})"
        database.execute(sql, *msgspec.structs.astuple(decision))
    return decision


def record_once(
    database: Database, feed: str, kind: str, subject: str, detail: Mapping[str, Any]
) -> None:
    """Append a decision, unless there is one of this kind on this subject."""
    if not latest(database, feed, kind, subject):
        with locked(database, feed):
            if not latest(database, feed, kind, subject):
                record(database, feed, kind, detail, subject=subject)


def latest(database: Database, feed: str, kind: str, subject: str = "") -> Decision | None:
    sql = f"{_SELECT} AND kind = ? AND subject = ? ORDER BY number + 0 DESC LIMIT 1"
    return next((Decision(*row) for row in database.query(sql, feed, kind, subject)), None)


def listed(
    database: Database, feed: str, *kinds: str, subject: str | None = None, after: int = 0
) -> Iterator[Decision]:
    """The feed's decisions beyond number `after`, oldest first: all, or those of some kinds."""
    of_kinds = f"AND kind IN ({marks(len(kinds))})" if kinds else ""
    on_subject, subjects = ("", []) if subject is None else ("AND subject = ?", [subject])
    sql = f"{_SELECT} {of_kinds} {on_subject} AND number > ? ORDER BY number LIMIT {_PAGE}"
    while True:
        rows = database.query(sql, feed, *kinds, *subjects, after)
        yield from (Decision(*row) for row in rows)
        if len(rows) < _PAGE:
            return
        after = rows[-1][1]


def _role(database: Database) -> str:
    return database.value("SELECT session_user") if database.dialect == "postgres" else ""
