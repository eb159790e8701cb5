"""What the ledger knows of a feed's polls."""

from collections import defaultdict
from statistics import median

import msgspec

from streams.core.health import Polls, Scope, moment, moment_text
from streams.core.protocol.records import COMPLETE, Report
from streams.core.protocol.summary import Summary, is_whole
from streams.feed.file import Feed
from streams.store.db.database import Database
from streams.store.ledger import entries, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import storms

REMEMBERED_SECONDS = 86_400
"""For how long a loss or an undecodable message stays a finding."""
_RECENT_POLLS = 9
_AT_SCOPE = "polls.feed = scopes.feed AND polls.epoch = scopes.epoch AND polls.scope = scopes.scope"
_LATEST = f"""SELECT {{}} FROM polls WHERE {_AT_SCOPE} AND {{}} AND finished_at <= ?
    ORDER BY finished_at DESC LIMIT 1"""
_SCOPES = f"""
    SELECT scope, polled_at, settled,
        ({_LATEST.format("record", "outcome NOT IN ('lost', 'superseded', 'erasure')")}),
        ({_LATEST.format("finished_at", "outcome IN ('finished', 'not_modified')")}),
        ({_LATEST.format("poll_id", "outcome = 'finished'")})
    FROM scopes WHERE feed = ? AND epoch = ? ORDER BY scope"""


def read_polls(database: Database, feed: Feed, epoch: Epoch, now: float) -> Polls:
    """Read the facts. A poll that is dated in the future says nothing about the present."""
    scopes, poll_ids, horizon = [], [], polls.horizon(now)
    for name, began, settled, text, finished, poll_id in database.query(
        _SCOPES, *[horizon] * 3, feed.name, epoch.number
    ):
        report = msgspec.json.decode(text, type=Report) if text else None
        failed = report and report.outcome not in COMPLETE
        scopes.append(
            Scope(
                name=name,
                began_at=moment(began if began <= horizon else finished or epoch.began_at),
                open=not settled,
                finished_at=moment(finished) if finished else None,
                reported_at=moment(report.polled_at) if report else None,
                failure=(report.reason or report.outcome) if report and failed else None,
                held_back=report is not None and report.outcome == "held_back",
            )
        )
        poll_ids += [poll_id] if poll_id else []
    if feed.scopes:
        reports = polls.of_polls(database, poll_ids)
        times = [_duration([report]) for report in reports] or [0]
        usual = max(median(times), sum(times) / feed.scopes.concurrency)
    else:
        recent = _recent_whole_polls(database, epoch, horizon) if poll_ids else []
        reports = recent[0] if recent else []
        usual = median([_duration(poll) for poll in recent] or [0])
    last = Summary.of(feed.name, reports) if reports else None
    since = moment_text(now - REMEMBERED_SECONDS)
    strays = """SELECT count(*) FROM quarantine
        WHERE poll_id IS NULL AND feed || '' = ? AND epoch = ? AND recorded_at >= ?"""
    storm = storms.of_reports(database, epoch.key_fields, reports)
    return Polls(
        epoch_began_at=moment(epoch.began_at),
        scopes=scopes,
        last=last and msgspec.structs.replace(last, storm=storm),
        usual_seconds=usual,
        lost=[report.reason or "" for report in polls.losses_since(database, epoch, since)],
        undecodable=database.query(strays, feed.name, epoch.number, since)[0][0],
        entries=sum(entries.head(database, place).seq for place in epoch.places),
    )


def _recent_whole_polls(database: Database, epoch: Epoch, horizon: str) -> list[list[Report]]:
    """Of a feed without scopes, the latest first. Some of a poll's reports may be on their way."""
    condition = "feed = ? AND epoch = ? AND scope = '' AND outcome = 'finished'"
    by_poll = defaultdict(list)
    for report in polls.where(
        database,
        f"{condition} AND finished_at <= ? ORDER BY finished_at DESC LIMIT ?",
        *(epoch.feed, epoch.number, horizon, _RECENT_POLLS * epoch.partitions),
    ):
        by_poll[report.poll_id].append(report)
    return list(filter(is_whole, by_poll.values()))


def _duration(reports: list[Report]) -> float:
    return max(
        0,
        *(
            moment(report.finished_at) - moment(report.backfilled_at or report.polled_at)
            for report in reports
        ),
    )
