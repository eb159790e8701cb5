"""What the ledger knows of a feed's polls, audits and sinks, and the findings that only it
shows.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import median

import msgspec

from streams.core.health import (
    Finding,
    Group,
    Lag,
    Polls,
    Scope,
    Status,
    moment,
    moment_text,
    poll_seconds,
    span,
)
from streams.core.protocol.records import COMPLETE, Report
from streams.core.protocol.summary import Summary, by_poll, is_whole
from streams.feed.file import Feed
from streams.monitor.verdicts import command, with_path
from streams.store.db.database import Database
from streams.store.ledger import entries, erasures, polls, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.findings import Audit
from streams.store.tables import dead_letters, quarantine, sink_states
from streams.store.tables.sink_states import SinkState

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
_GRACE_SECONDS = 60
_COUNTED_MAX = 100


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
        times = [poll_seconds(report) for report in reports] or [0]
        usual = max(median(times), sum(times) / feed.scopes.concurrency)
    else:
        recent = _recent_whole_polls(database, epoch, horizon) if poll_ids else []
        reports = recent[0] if recent else []
        usual = median([max(map(poll_seconds, poll)) for poll in recent] or [0])
    last = Summary.of(feed.name, reports) if reports else None
    since = moment_text(now - REMEMBERED_SECONDS)
    strays = """SELECT count(*) FROM quarantine
        WHERE poll_id IS NULL AND feed || '' = ? AND epoch = ? AND recorded_at >= ?"""
    storm = timeline.storm_of(database, epoch.key_fields, reports)
    return Polls(
        epoch_began_at=moment(epoch.began_at),
        scopes=scopes,
        last=last and msgspec.structs.replace(last, storm=storm),
        usual_seconds=usual,
        lost=[report.reason or "" for report in polls.losses_since(database, epoch, since)],
        undecodable=database.value(strays, feed.name, epoch.number, since),
        entries=sum(entries.head_seqs(database, epoch)),
    )


def _recent_whole_polls(database: Database, epoch: Epoch, horizon: str) -> list[list[Report]]:
    """List an unscoped feed's last polls, the latest first, but for those that lack a report."""
    condition = "feed = ? AND epoch = ? AND scope = '' AND outcome = 'finished'"
    latest = f"{condition} AND finished_at <= ? ORDER BY finished_at DESC LIMIT ?"
    count = _RECENT_POLLS * epoch.partitions
    reports = polls.where(database, latest, epoch.feed, epoch.number, horizon, count)
    return list(filter(is_whole, by_poll(reports).values()))


def stale_head(
    feed: Feed, last: Mapping[str, Audit], began_at: float, now: float
) -> Iterator[Finding]:
    """A head is stale once two are missed. `began_at` is when the feed's epoch began."""
    if not (feed.audit and feed.audit.heads):
        return
    head = last.get("head")
    age = now - ((head.at if head else 0) or began_at)
    if age > 2 * feed.audit.heads_every + _GRACE_SECONDS:
        cause = head and head.result.get("error")
        yield Finding(
            "head_stale",
            f"no head was written for {span(age)}",
            cause or "no auditor is running, or it found the ledger broken",
            command("ledger watch", feed),
        )


def add_sinks(status: Status, feed: Feed, database: Database, epoch: Epoch) -> None:
    """Add a group for each sink, and the findings that only the ledger's tables show."""
    names = {settings.name: settings for settings in feed.sink}
    relays = [name for name in sink_states.names(database, feed.name) if name.endswith(".relay")]
    heads = entries.head_seqs(database, epoch) if names or relays else []
    for name in dict.fromkeys([*names, *relays]):
        settings, state = names.get(name), sink_states.load(database, feed.name, name)
        if state is None:
            start = heads if settings and settings.start == "now" else None
            state = SinkState(sink_states.first_position(epoch, start))
        if not (state.announced or (settings and settings.sends_findings)):
            lags = [_lag(database, epoch, state, *head, status.at) for head in enumerate(heads)]
            group = Group(name=name, role="sink", members=None, partitions=lags)
            if group.messages:
                group.members = int(database.is_leased(sink_states.lease_name(feed.name, name)))
            status.groups.append(group)
        if failure := state.failure:
            message, step = f"the sink {name} cannot deliver", command("sink", feed, "--once")
            if failure.delta:
                message += " seq {1} of partition {0}".format(*failure.delta)
            if failure.refusals:
                step = command("subscriber skip", feed, "--group", name) + "  # or fix the cause"
            status.findings.append(Finding("sink_failing", message, failure.reason, step, name))
    letters = dead_letters.listed(database, feed.name)
    reasons = {letter.subscriber: letter.reason for letter in letters}
    counts = Counter(letter.subscriber for letter in letters)
    for name in (settings.name for settings in feed.sink if counts[settings.name]):
        message = f"the sink {name} has {counts[name]:,} dead letter{'s' * (counts[name] > 1)}"
        step = command("dead-letters list", feed)
        status.findings.append(Finding("dead_letters", message, reasons[name], step, name))


def _lag(
    database: Database, epoch: Epoch, state: SinkState, partition: int, head: int, now: float
) -> Lag:
    position, seq, goal = state.position, 0, 0
    if position.began_at == epoch.began_at:
        seq = position.seqs[partition]
        goal = position.replay_to[partition] if position.replay_to else 0
    lag = entries.lag_of(database, epoch.partition_id(partition), seq, head, now)
    return msgspec.structs.replace(lag, replay_to=goal if seq < goal else None)


def of_history(database: Database, feed: Feed, epoch: Epoch, status: Status) -> Iterator[Finding]:
    """Call it after `status.groups` was read, so that a running writer raises no false alarm."""
    if missing := _missing_entries(database, epoch, status):
        yield Finding(
            "ledger_behind",
            f"the ledger lacks {missing:,} deltas that were written to it",
            "it was restored from a backup: the ledger writer reads them from the topic again",
            command("ledger write", feed),
        )
    if ahead := timeline.ahead_of(database, epoch, status.at):
        yield Finding(
            "clock_wrong",
            f"a poll is dated {span(moment(ahead) - status.at)} in the future",
            "its poller's clock was wrong, or this machine's is. Its deltas keep that date",
            "timedatectl status  # on each machine",
        )
    named = {finding.subject for finding in status.findings if finding.code == "erasure_unfinished"}
    for exclusion in islice(erasures.still_live(database, feed.name), _COUNTED_MAX):
        if (finding := erasures.unfinished(exclusion, erasures.RETURNED)).subject not in named:
            yield with_path(finding, feed.path)
    if feed.cursor and (rows := list(islice(quarantine.listed(database, epoch), _COUNTED_MAX))):
        count = f"{len(rows)}{' or more' if len(rows) == _COUNTED_MAX else ''}"
        yield Finding(
            "rows_quarantined",
            f"{count} rows were set aside, and never delivered",
            f"{rows[0].latest.reason}. Fix them at the source, fix the feed file and poll with "
            "--rewind, or give them up with `streams quarantine dismiss`",
            command("quarantine list", feed),
        )


def _missing_entries(database: Database, epoch: Epoch, status: Status) -> int:
    written = {
        lag.partition: lag.written
        for group in status.groups
        for lag in group.partitions
        if group.role == "ledger writer" and lag.topic.endswith(".deltas")
    }
    heads = entries.head_seqs(database, epoch) if any(written.values()) else []
    return sum(max(written.get(partition, 0) - head, 0) for partition, head in enumerate(heads))
