"""Removes the reports and quarantine records that nothing needs any more."""

import time
from itertools import pairwise

from streams.core.health import moment_text
from streams.core.protocol.records import COMPLETE, ERASURE_POLL, Report
from streams.core.protocol.summary import by_poll
from streams.feed.file import Feed
from streams.store.db.database import AT_SCOPE, Database
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.polls import where as reports_where
from streams.store.tables import quarantine

RECENT_POLLS = 20
"""So many of a scope's latest polls are all kept."""
_REPORTS_AT_ONCE = 20_000
_RECENT, _UNTIL_RETENTION, _FOR_GOOD = 0, 1, 2
_HOUR = slice(len("2026-01-01T00"))


def apply(database: Database, feed: Feed, epoch: Epoch, scope: str, width: int) -> None:
    """Thin out one scope's records, each time enough reports have gathered. Else it is one query.

    `width` is the number of reports that a poll of this scope gets.
    """
    where, now = (epoch.feed, epoch.number, scope), time.time()
    recent = f"{AT_SCOPE} AND kept = {_RECENT} ORDER BY finished_at"
    enough = f"SELECT 1 FROM polls WHERE {recent} LIMIT 1 OFFSET ?"
    if not database.query(enough, *where, 2 * RECENT_POLLS * width):
        return
    reports = reports_where(database, f"{recent} LIMIT {_REPORTS_AT_ONCE}", *where)
    verdicts = _judge(list(by_poll(reports).values()))
    with database.transaction(f"polls {epoch.feed}"):
        database.execute_many(
            "DELETE FROM polls WHERE poll_id = ?",
            [(poll_id,) for poll_id, kept in verdicts.items() if kept is None],
        )
        database.execute_many(
            "UPDATE polls SET kept = ? WHERE poll_id = ?",
            [(kept, poll_id) for poll_id, kept in verdicts.items() if kept],
        )
        sql = (
            f"DELETE FROM polls WHERE {AT_SCOPE} AND kept = {_UNTIL_RETENTION} AND finished_at < ?"
        )
        database.execute(sql, *where, moment_text(now - feed.ledger.polls_retention))
    quarantine.remove_older(
        database,
        epoch,
        moment_text(now - feed.ledger.quarantine_retention),
        cursor=bool(feed.cursor),
    )


def _judge(polls: list[list[Report]]) -> dict[str, int | None]:
    """For how long to keep each of the older polls; None for not at all. They come oldest first.

    A key's *last seen* is the last poll that listed every known key, or a "not modified" after
    it. So those two stay unjudged until a later one replaces them, and are then kept for good if
    keys were deleted, or the window moved on, in between.
    """
    verdicts: dict[str, int | None] = {}
    witnesses: dict[str, tuple[str, int | None]] = {}
    window = None
    for reports, following in pairwise(polls[: 1 - RECENT_POLLS]):
        first = reports[0]
        is_erasure = first.poll_id.startswith(ERASURE_POLL)
        kept = _own_worth(reports, following)
        keys_left = first.window != window or any(report.counts.deleted for report in reports)
        if keys_left and not is_erasure:
            verdicts |= {poll_id: _FOR_GOOD for poll_id, _ in witnesses.values()}
            witnesses.clear()
        if is_erasure or not all(r.outcome in COMPLETE and not r.counts.missing for r in reports):
            verdicts[first.poll_id] = kept
            continue
        for outcome in COMPLETE if first.outcome == "finished" else ["not_modified"]:
            if outcome in witnesses:
                verdicts.update([witnesses.pop(outcome)])
        witnesses[first.outcome] = first.poll_id, kept
        window = first.window
    return verdicts


def _own_worth(reports: list[Report], following: list[Report]) -> int | None:
    first = reports[0]
    if first.backfilled_at:  # nothing else in the ledger says so of its entries
        return _FOR_GOOD
    # One poll an hour shows that the feed was alive. Recovery may need the one before a change.
    hourly = first.finished_at[_HOUR] != following[0].finished_at[_HOUR]
    return _UNTIL_RETENTION if hourly or not all(map(_is_idle, reports + following)) else None


def _is_idle(report: Report) -> bool:
    counts = report.counts
    return report.outcome in COMPLETE and not (counts.new or counts.changed or counts.deleted)
