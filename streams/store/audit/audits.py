"""The `audits` table: the last result of each continuous check."""

from typing import Any

import msgspec

from streams.store.db.database import Database, json_text


class Audit(msgspec.Struct, frozen=True):
    at: float
    """When the check was last finished, in seconds since 1970. Zero if it never was."""
    result: dict[str, Any]


def load(database: Database, feed: str) -> dict[str, Audit]:
    rows = database.query("SELECT name, record FROM audits WHERE feed = ?", feed)
    return {name: msgspec.json.decode(text, type=Audit) for name, text in rows}


def save(database: Database, feed: str, name: str, audit: Audit) -> None:
    sql = """INSERT INTO audits VALUES (?, ?, ?)
        ON CONFLICT (feed, name) DO UPDATE SET record = excluded.record"""
    database.execute(sql, feed, name, json_text(audit))
