"""A feed's past polls, newest first."""

import msgspec

from streams.core.protocol.records import Counts, Outcome, Report
from streams.core.protocol.summary import Summary, by_poll, is_whole
from streams.queries.page import Page, check_limit, read_cursor, write_cursor
from streams.store.db.database import Database
from streams.store.ledger import polls as stored
from streams.store.ledger.epochs import Epoch


class Poll(msgspec.Struct, frozen=True, kw_only=True):
    """One poll of one scope, added up over its partitions."""

    poll_id: str
    scope: str
    polled_at: str
    finished_at: str
    backfilled_at: str | None
    """The real time of the poll, if `polled_at` is a past time that was given."""
    outcome: Outcome
    reason: str | None
    rows: int
    counts: Counts
    deletes_withheld: bool
    whole: bool
    """False while some partition's report has not reached the ledger."""


def polls(
    database: Database,
    epoch: Epoch,
    *,
    scope: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> Page[Poll]:
    """A page of polls, by when they began, which for a backfilled one is the time given."""
    check_limit(limit)
    query = f"polls {epoch.number}"
    before = None if cursor is None else read_cursor(query, cursor, tuple[str, str])
    wanted = limit * epoch.partitions + 1
    latest = stored.latest_ids(database, epoch, scope, before, wanted)
    poll_ids = list(dict.fromkeys(poll_id for _, poll_id in latest))
    every = stored.of_polls(database, poll_ids[:limit])
    reports = by_poll(one for one in every if (one.feed, one.epoch) == (epoch.feed, epoch.number))
    items = [_poll(reports[poll_id]) for poll_id in poll_ids[:limit]]
    if len(poll_ids) <= limit:
        return Page(items)
    last = next(pair for pair in latest if pair[1] == poll_ids[limit - 1])
    return Page(items, write_cursor(query, last))


def _poll(reports: list[Report]) -> Poll:
    first, summary = reports[0], Summary.of("", reports)
    return Poll(
        poll_id=first.poll_id,
        scope=first.scope,
        polled_at=first.polled_at,
        finished_at=max(report.finished_at for report in reports),
        backfilled_at=first.backfilled_at,
        outcome=summary.outcome,
        reason=summary.cause or next(iter(summary.reasons), None),
        rows=summary.counts.rows,
        counts=summary.counts,
        deletes_withheld=summary.deletes_withheld,
        whole=is_whole(reports),
    )
