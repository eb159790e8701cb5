"""The `findings` and `audits` tables: what the services have found, and `status` cannot see."""

import time
from typing import Any

import msgspec

from streams.core.health import Code, Finding, moment_text
from streams.service.deadline import now_text
from streams.store.db.database import Database, json_text

LISTED_MAX = 100
_TEXT_CHARS_MAX = 2000


def store(database: Database, feed: str, finding: Finding, *, seconds: float | None = None) -> None:
    """Raise a finding, or update the one with its code and subject.

    With `seconds` it expires unless it is stored again, so that it cannot outlive its process.
    `status` puts the feed file's path in place of the word FEED in `finding.next`.
    """
    now = time.time()
    texts = (finding.message, finding.cause, finding.next)
    record = [text[:_TEXT_CHARS_MAX].encode(errors="replace").decode() for text in texts]
    database.execute(
        """INSERT INTO findings VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (feed, code, subject) DO UPDATE
        SET record = excluded.record, expires_at = excluded.expires_at, raised_at = CASE
            WHEN findings.expires_at < excluded.raised_at THEN excluded.raised_at
            ELSE findings.raised_at END""",
        *(feed, finding.code, finding.subject, moment_text(now)),
        None if seconds is None else moment_text(now + seconds),
        json_text(record),
    )


def clear(database: Database, feed: str, code: Code, subject: str | None = None) -> bool:
    """Clear one finding, or all with this code. Returns whether there was any."""
    condition, more = ("", []) if subject is None else ("AND subject = ?", [subject])
    sql = f"DELETE FROM findings WHERE feed = ? AND code = ? {condition}"
    return bool(database.execute(sql, feed, code, *more))


def clear_all(database: Database, feed: str) -> None:
    database.execute("DELETE FROM findings WHERE feed = ?", feed)


def feeds_with(database: Database, subject: str) -> list[str]:
    return database.values("SELECT DISTINCT feed FROM findings WHERE subject = ?", subject)


def standing(database: Database, feed: str, code: Code | None = None) -> list[Finding]:
    """List a feed's findings, the oldest first: at most `LISTED_MAX` of each code."""
    condition, more = ("", []) if code is None else ("AND code = ?", [code])
    sql = f"""SELECT code, subject, raised_at, record FROM (
            SELECT *, row_number() OVER (PARTITION BY code ORDER BY raised_at, subject) AS place
            FROM findings WHERE feed = ? AND (expires_at IS NULL OR expires_at > ?) {condition}
        ) AS numbered WHERE place <= {LISTED_MAX} ORDER BY raised_at, code, subject"""
    listed = []
    for kind, subject, since, text in database.query(sql, feed, now_text(), *more):
        message, cause, step = msgspec.json.decode(text, type=list[str])
        listed.append(Finding(kind, message, cause, step, subject=subject, since=since))
    return listed


class Audit(msgspec.Struct, frozen=True):
    at: float
    """When the check was last finished, in seconds since 1970. Zero if it never was."""
    result: dict[str, Any]


def last_audits(database: Database, feed: str) -> dict[str, Audit]:
    rows = database.query("SELECT name, record FROM audits WHERE feed = ?", feed)
    return {name: msgspec.json.decode(text, type=Audit) for name, text in rows}


def save_audit(database: Database, feed: str, name: str, audit: Audit) -> None:
    sql = """INSERT INTO audits VALUES (?, ?, ?)
        ON CONFLICT (feed, name) DO UPDATE SET record = excluded.record"""
    database.execute(sql, feed, name, json_text(audit))
