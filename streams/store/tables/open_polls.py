"""Embedded mode's `open_polls` table, by which a poll whose process died still gets a report."""

import msgspec

from streams.core.protocol.messages import Begin
from streams.core.protocol.records import Report
from streams.store.db.database import AT_SCOPE, Database, json_text


def unfinished(database: Database, begin: Begin) -> Report | None:
    """The report of the poll that is open on the scope of `begin`, as of its last step."""
    rows = database.query(f"SELECT record FROM open_polls WHERE {AT_SCOPE}", *_scope(begin))
    return msgspec.json.decode(rows[0][0], type=Report) if rows else None


def is_open(database: Database, begin: Begin) -> bool:
    sql = f"SELECT 1 FROM open_polls WHERE {AT_SCOPE} AND poll_id = ?"
    return bool(database.query(sql, *_scope(begin), begin.poll_id))


def keep(database: Database, begin: Begin, report: Report | None) -> None:
    """Store the report that a poll gets if it goes no further, or None once it has ended."""
    if report is None:
        database.execute(f"DELETE FROM open_polls WHERE {AT_SCOPE}", *_scope(begin))
    else:
        sql = "INSERT OR REPLACE INTO open_polls VALUES (?, ?, ?, ?, ?)"
        database.execute(sql, *_scope(begin), begin.poll_id, json_text(report))


def _scope(begin: Begin) -> tuple[str, int, str]:
    return begin.feed, begin.epoch, begin.scope
