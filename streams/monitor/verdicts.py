"""From facts to findings: what is wrong, the likely cause, and what to run next. No I/O."""

import re
import shlex
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from streams.core.health import Finding, Group, Lag, Polls, Scope, Status, span
from streams.feed.file import Feed
from streams.feed.timetable import Cron

MISSED_POLLS = 3
WATCH_SECONDS_MIN = 6.0
"""No group is called slow before we have watched it for this long."""
STILL_SECONDS_MIN = 20.0
"""No group is called stuck before we have seen it stand still for this long."""
_WAIT_ALLOWED_SECONDS = (10.0, 300.0)
_RETENTION_SHARE = 0.25
_CRON_GRACE_SECONDS = 300
_STAGE_COMMANDS = {"differ": "diff", "ledger writer": "ledger write"}


def window(feed: Feed) -> float:
    """The time of three polls."""
    return MISSED_POLLS * feed.timetable.period if feed.timetable else _WAIT_ALLOWED_SECONDS[1]


def wait_allowed(feed: Feed) -> float:
    """For how long a message may wait for a consumer that does not move."""
    return min(max(window(feed), _WAIT_ALLOWED_SECONDS[0]), _WAIT_ALLOWED_SECONDS[1])


def command(words: str, feed: Feed, *rest: str) -> str:
    return f"streams {words} {shlex.join([_short(feed.path), *rest])}"


def with_path(stored: Finding, path: Path) -> Finding:
    """A stored finding, with the feed file's path for the word FEED in its command."""
    step = re.sub(r"\bFEED\b", lambda _: shlex.quote(_short(path)), stored.next, count=1)
    return replace(stored, next=step)


def _short(path: Path) -> str:
    with suppress(ValueError, OSError):
        path = path.relative_to(Path.cwd())
    return str(path)


def next_poll(feed: Feed, polls: Polls, now: float) -> float | None:
    """When a scope is next due. It is in the past if every scope is overdue."""
    began = [scope.began_at for scope in polls.scopes if not scope.paused]
    if not (timetable := feed.timetable) or not began:
        return None
    due = list(map(timetable.next_after, began))
    return min((at for at in due if at > now), default=max(due))


def _stale_before(feed: Feed, polls: Polls, now: float) -> float:
    """The moment since which each scope should have had a poll."""
    if isinstance(cron := feed.timetable, Cron):
        grace = min((MISSED_POLLS - 1) * cron.period, _CRON_GRACE_SECONDS)
        return cron.last_before(now - grace - polls.usual_seconds)
    return now - window(feed) - polls.usual_seconds


def stale_scopes(feed: Feed, polls: Polls, now: float) -> list[Scope]:
    """List the scopes that lack a recent poll, the stalest first.

    A first poll that is under way has its `poll_time`, and so has any poll under `cron`.
    """
    if feed.timetable is None:
        return []
    limit = _stale_before(feed, polls, now)
    return [
        scope
        for scope in polls.stalest
        if max(scope.finished_at or scope.began_at, scope.resumed_at) < limit
        and not scope.paused
        and not (
            scope.open
            and (scope.reported_at is None or feed.cron)
            and now - scope.began_at < feed.limits.poll_time
        )
    ]


def of_polls(feed: Feed, status: Status, listed: Container[str] | None) -> Iterator[Finding]:
    """`listed` holds the scopes that the feed names now, where that is known."""
    polls = status.polls
    if polls is None:
        return
    start = command("poll" if "differ" in status.stages else "run", feed)
    if not (polls.scopes or status.pauses) and status.at - polls.epoch_began_at > window(feed):
        yield Finding("never_run", "no poll has begun", "no poller is running", start)
    unlisted = [s.name for s in polls.scopes if listed is not None and s.name not in listed]
    if unlisted:
        yield Finding(
            "scope_unlisted",
            f"{_some(unlisted)} is no longer polled, and keeps its rows",
            "the feed file no longer lists it",
            command("scope remove", feed, unlisted[0]),
        )
    gone = set(unlisted)
    stale = [s for s in stale_scopes(feed, polls, status.at) if s.name not in gone]
    if dead := [scope for scope in stale if _is_the_pollers_fault(feed, status, polls, scope)]:
        first = dead[0]
        age = span(status.at - (first.finished_at or first.began_at))
        where = f" of {_some([scope.name for scope in dead])}" if first.name else ""
        timing = f"`every` is {span(feed.every)}" if feed.every else f"`cron` is {feed.cron}"
        message = f"no poll{where} has finished for {age}, and {timing}"
        if reading := [scope.began_at for scope in polls.scopes if scope.being_read]:
            cause = (
                f"a poller has been reading for {span(status.at - min(reading))}: the source is "
                f"slow or hangs. `poll_time` ends a poll after {span(feed.limits.poll_time)}"
            )
            yield Finding("poll_slow", message, cause, command("check", feed))
        else:
            cause = "the poller is not running, or cannot reach its servers"
            yield Finding("poller_dead", message, cause, start)
    unfinished = [s for s in polls.scopes if s.failure and not s.paused and s.name not in gone]
    if held := [scope for scope in unfinished if scope.held_back]:
        where = f" of {_some([scope.name for scope in held])}" if held[0].name else ""
        message = f"the last poll{where} was held back, and published nothing"
        step = command("breaker show", feed)
        yield Finding("changes_held_back", message, held[0].failure or "", step)
    if failed := [scope for scope in unfinished if not scope.held_back]:
        where = f" of {_some([scope.name for scope in failed])}" if failed[0].name else ""
        cause = failed[0].failure or ""
        yield Finding("poll_failed", f"the last poll{where} failed", cause, command("check", feed))
    yield from _of_contents(feed, polls)


def _is_the_pollers_fault(feed: Feed, status: Status, polls: Polls, scope: Scope) -> bool:
    """Tell a dead poller from a failing source, differ or ledger writer, which stop reports too."""
    if scope.began_at < _stale_before(feed, polls, status.at):
        return True
    if scope.failure:
        return False
    stages = [group for group in status.groups if group.role in _STAGE_COMMANDS]
    downstream = "differ" in status.stages and (
        not stages or any(group.messages for group in stages)
    )
    return scope.open and not downstream


def _of_contents(feed: Feed, polls: Polls) -> Iterator[Finding]:
    last, listing = polls.last, command("quarantine list", feed)
    storm = last.storm if last else None
    if last and last.deletes_withheld:
        moving_key = storm is not None and storm.kind == "key"
        yield Finding(
            "deletes_withheld",
            f"{last.counts.missing:,} known keys were missing, and were not deleted",
            next(iter(last.reasons), "the snapshot was in doubt"),
            command("check" if moving_key else "deletes list", feed),
        )
    if last and not feed.cursor and (count := last.counts.quarantined + last.counts.conflicts):
        cause = "they are invalid" if last.counts.quarantined else "rows that differ share a key"
        yield Finding("rows_quarantined", f"{count:,} rows were set aside", cause, listing)
    if storm:
        message = "nearly every row changed in the last poll"
        yield Finding("change_storm", message, storm.message, command("check", feed))
    if polls.lost:
        message = "snapshots expired before the differ had read them"
        yield Finding(
            "snapshots_lost", message, polls.lost[0], command("run", feed, "--once", "--rewind")
        )
    if polls.undecodable:
        message = f"{polls.undecodable:,} messages on the feed's topics could not be decoded"
        yield Finding("undecodable_messages", message, "another program writes to them", listing)


def of_group(feed: Feed, group: Group, watched: float, usual: float) -> Iterator[Finding]:
    """`watched` is for how long we have been looking, and `usual` what a poll takes."""
    behind = [lag for lag in group.partitions if lag.messages and not lag.excused]
    if not behind:
        return
    words = _STAGE_COMMANDS.get(group.role)
    who = f"the {group.role}" if words else f"{group.role} {group.name}"
    waiting = f"{group.rows:,} rows wait, the oldest for {span(group.seconds)}"
    watch = command("status", feed, "--watch")
    start = command(words or "sink", feed) if group.role != "subscriber" else watch
    seen_enough = watched >= WATCH_SECONDS_MIN
    stuck = _stuck(feed, group, behind)
    if group.members == 0:
        cause = "no member of its group is running" + ("" if words else ": start it")
        yield Finding("consumer_stopped", f"{who} is stopped: {waiting}", cause, start, group.name)
    elif stuck:
        where = ", ".join(map(str, sorted({lag.partition for lag in stuck})[:10]))
        cause = "it waits for a server" if words else "its handler hangs, or fails on one delta"
        message = f"{who} is stuck on partition {where}: {waiting}"
        step = command("check", feed) if words else watch
        yield Finding("consumer_stuck", message, f"{cause}: see its log", step, group.name)
    elif (
        seen_enough
        and not group.replaying
        and group.seconds > window(feed) + usual
        and 0 < (group.reading or 0) < group.arriving
    ):
        cause = (
            f"it reads {group.reading:,.1f} messages a second, and {group.arriving:,.1f} arrive: "
            "start more members, or poll less often"
        )
        message = f"{who} falls further behind: {waiting}"
        yield Finding("lag_growing", message, cause, start, group.name)
    at_risk = [
        lag.retention_left
        for lag in behind
        if lag.retention_left is not None
        and lag.retention_left <= _RETENTION_SHARE * (lag.retention or 0)
        and lag.replay_to is None
    ]
    if at_risk:
        when = f"will remove in {span(min(at_risk))}" if min(at_risk) else "is removing"
        message = f"retention {when} messages that {who} has not read"
        cause = "it has been behind for too long: let it catch up, or raise retention in [topics]"
        yield Finding("retention_near", message, cause, start, group.name)


def may_be_stuck(feed: Feed, group: Group) -> bool:
    """Whether a group has not moved so far, and only a longer watch can tell slow from stuck."""
    waiting = [lag for lag in group.partitions if lag.messages and not lag.excused]
    return (
        bool(group.members)
        and not group.reading
        and any(lag.seconds > wait_allowed(feed) for lag in waiting)
        and max(lag.still_seconds for lag in waiting) < STILL_SECONDS_MIN
    )


def _stuck(feed: Feed, group: Group, behind: list[Lag]) -> list[Lag]:
    """A member may work through one partition at a time, so one that waits proves little."""
    overdue = [
        lag
        for lag in behind
        if lag.seconds > wait_allowed(feed) and lag.still_seconds >= STILL_SECONDS_MIN
    ]
    if not group.reading or min(lag.still_seconds for lag in behind) > wait_allowed(feed):
        return overdue
    limit = max(window(feed), wait_allowed(feed))
    return [lag for lag in overdue if (group.members or 0) > 1 and lag.still_seconds > limit]


def _some(scopes: list[str]) -> str:
    more = f" (and {len(scopes) - 1:,} more)" if len(scopes) > 1 else ""
    return f"scope {scopes[0]}{more}"
