"""What the ledger knows of a feed's polls and, in embedded mode, of its subscribers."""

from collections import defaultdict
from datetime import UTC, datetime
from statistics import median

import msgspec

from streams.core.groups import subscriber_lease
from streams.core.instants import stamp
from streams.core.position import ReaderPosition
from streams.core.records import COMPLETE, Place, Report
from streams.core.summary import Summary, is_whole
from streams.feed import Feed
from streams.ledger import entries, polls, storms
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch
from streams.monitor.facts import Group, Lag, Polls, Scope, moment

REMEMBERED_SECONDS = 86_400
"""For how long a loss or an undecodable message stays a finding."""
_RECENT_POLLS = 9
_AT_SCOPE = "polls.feed = scopes.feed AND polls.epoch = scopes.epoch AND polls.scope = scopes.scope"
_LATEST = f"SELECT {{}} FROM polls WHERE {_AT_SCOPE} AND {{}} ORDER BY finished_at DESC LIMIT 1"
_SCOPES = f"""
    SELECT scope, polled_at, settled,
        ({_LATEST.format("record", "outcome NOT IN ('lost', 'superseded')")}),
        ({_LATEST.format("finished_at", "outcome IN ('finished', 'not_modified')")}),
        ({_LATEST.format("poll_id", "outcome = 'finished'")})
    FROM scopes WHERE feed = ? AND epoch = ? ORDER BY scope"""


def read_polls(database: Database, feed: Feed, epoch: Epoch, now: float) -> Polls:
    scopes, poll_ids = [], []
    for name, began, settled, text, finished, poll_id in database.query(
        _SCOPES, feed.name, epoch.number
    ):
        report = msgspec.json.decode(text, type=Report) if text else None
        failed = report and report.outcome not in COMPLETE
        scopes.append(
            Scope(
                name=name,
                began_at=moment(began),
                open=not settled,
                finished_at=moment(finished) if finished else None,
                reported_at=moment(report.polled_at) if report else None,
                failure=(report.reason or report.outcome) if report and failed else None,
            )
        )
        poll_ids += [poll_id] if poll_id else []
    if feed.scopes:
        reports = polls.of_polls(database, poll_ids)
        times = [_duration([report]) for report in reports] or [0]
        usual = max(median(times), sum(times) / feed.scopes.concurrency)
    else:
        recent = _recent_whole_polls(database, epoch) if poll_ids else []
        reports = recent[0] if recent else []
        usual = median([_duration(poll) for poll in recent] or [0])
    last = Summary.of(feed.name, reports) if reports else None
    since = _stamp(now - REMEMBERED_SECONDS)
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


def _recent_whole_polls(database: Database, epoch: Epoch) -> list[list[Report]]:
    """Of a feed without scopes, the latest first. Some of a poll's reports may be on their way."""
    condition = "feed = ? AND epoch = ? AND scope = '' AND outcome = 'finished'"
    by_poll = defaultdict(list)
    for report in polls.where(
        database,
        f"{condition} ORDER BY finished_at DESC LIMIT ?",
        *(epoch.feed, epoch.number, _RECENT_POLLS * epoch.partitions),
    ):
        by_poll[report.poll_id].append(report)
    return list(filter(is_whole, by_poll.values()))


def _duration(reports: list[Report]) -> float:
    return max(0, *(moment(report.finished_at) - moment(report.polled_at) for report in reports))


def entry_age(database: Database, place: Place, seq: int, now: float) -> float:
    """Since the poll that gave this delta began; zero if the ledger lacks it."""
    sql = f"SELECT polled_at FROM entries WHERE {entries.AT_PLACE} AND seq = ?"
    rows = database.query(sql, *place.columns, seq)
    return max(now - moment(rows[0][0]), 0) if rows else 0


def replay_of(note: str, epoch: int | None) -> int | None:
    """The `seq` that a replay must reach, if a position says that one is under way."""
    position = position_in(note)
    if position is None or epoch not in (None, position.epoch):
        return None
    return position.replay_to if position.seq < (position.replay_to or 0) else None


def position_in(note: str) -> ReaderPosition | None:
    try:
        return msgspec.json.decode(note, type=ReaderPosition)
    except msgspec.DecodeError:
        return None


def read_subscribers(database: Database, epoch: Epoch, now: float, window: float) -> list[Group]:
    """Embedded mode's groups. Whether one is running is asked only if it has lag."""
    sql = "SELECT subscriber, record FROM positions WHERE feed = ? ORDER BY subscriber"
    positions, place, groups = database.query(sql, epoch.feed), epoch.place(0), []
    if not positions:
        return []
    head = entries.head(database, place).seq
    sql = f"""SELECT seq FROM polls WHERE {entries.AT_PLACE} AND finished_at <= ?
        ORDER BY next_offset DESC LIMIT 1"""
    earlier = database.query(sql, *place.columns, _stamp(now - window))
    for name, note in positions:
        position = position_in(note)
        seq = position.seq if position and position.epoch == epoch.number else 0
        lag = Lag(
            topic="ledger",
            partition=0,
            offset=seq,
            done=seq,
            messages=max(head - seq, 0),
            seconds=entry_age(database, place, seq + 1, now) if seq < head else 0,
            arriving=(head - (earlier[0][0] if earlier else 0)) / window,
            replay_to=replay_of(note, epoch.number),
        )
        members = None
        if lag.messages:
            with database.lease(subscriber_lease(epoch.feed, name), 1) as free:
                members = int(not free)
        groups.append(Group(name=name, role="subscriber", members=members, partitions=[lag]))
    return groups


def _stamp(seconds: float) -> str:
    return stamp(datetime.fromtimestamp(max(seconds, 0), UTC))
