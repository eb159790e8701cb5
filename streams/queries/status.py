"""A feed's health, as `status --json` prints it."""

from typing import Any

import msgspec

from streams.core.health import Finding, Group, Halt, Role, Status, moment_text
from streams.queries.page import Page, check_limit, first_page, read_cursor

STALEST_SCOPES = 3
BAD_STATES = {
    "consumer_stopped": "stopped",
    "consumer_stuck": "stuck",
    "sink_failing": "stuck",
    "lag_growing": "losing ground",
}


class ScopeStatus(msgspec.Struct, frozen=True):
    scope: str
    finished_at: str | None
    began_at: str


class ScopeHealth(msgspec.Struct, frozen=True, kw_only=True):
    scope: str
    finished_at: str | None
    """The end of its last poll that was read to its end."""
    failure: str | None
    """Why its last poll did not finish."""
    paused: bool


class PartitionLag(msgspec.Struct, frozen=True, kw_only=True):
    topic: str
    partition: int
    offset: int
    lag_rows: int
    lag_messages: int
    lag_seconds: float | None
    retention_left_seconds: float | None


class GroupStatus(msgspec.Struct, frozen=True, kw_only=True):
    group: str
    role: Role
    state: str
    """One of: caught up, behind, replaying, losing ground, stuck, stopped."""
    members: int | None
    lag_rows: int
    lag_messages: int
    lag_seconds: float | None
    catch_up_seconds: float | None
    retention_left_seconds: float | None
    partitions: list[PartitionLag]


class FeedStatus(msgspec.Struct, frozen=True, kw_only=True):
    """What `streams status --json` prints."""

    feed: str
    healthy: bool
    mode: str
    at: str
    findings: list[Finding]
    last_poll: dict[str, Any] | None
    """As `streams run --once --json` prints it, with `finished_at`."""
    stalest_scopes: list[ScopeStatus]
    ledger_entries: int | None
    groups: list[GroupStatus]
    next_poll_at: str | None
    """When the next poll is due; in the past if it is overdue."""
    paused: bool
    pauses: list[Halt]
    """Of the whole feed, and of single scopes."""
    removed: Halt | None


def feed_status(status: Status) -> FeedStatus:
    """The answer for one look of a `monitor.watcher.Watcher`."""
    polls, last = status.polls, None
    if polls and polls.last:
        last = polls.last.as_json() | {"finished_at": _time(polls.finished_at)}
    return FeedStatus(
        feed=status.feed,
        healthy=status.healthy,
        mode=status.mode,
        at=moment_text(status.at),
        findings=status.findings,
        last_poll=last,
        stalest_scopes=[
            ScopeStatus(scope.name, _time(scope.finished_at), moment_text(scope.began_at))
            for scope in (polls.stalest[:STALEST_SCOPES] if polls else [])
        ],
        ledger_entries=polls.entries if polls else None,
        groups=[_group(status, group) for group in status.groups],
        next_poll_at=_time(status.next_poll_at),
        paused=status.paused,
        pauses=status.pauses,
        removed=status.removed,
    )


def feeds_page(statuses: list[Status], cursor: str | None, limit: int) -> Page[Status]:
    """A page of feeds in the order given, from after the one that the cursor names."""
    check_limit(limit)
    names = [status.feed for status in statuses]
    after = None if cursor is None else read_cursor("feeds", cursor, str)
    rest = statuses[names.index(after) + 1 :] if after in names else statuses
    return first_page("feeds", rest, limit, lambda status: status.feed)


def scopes_page(status: Status, cursor: str | None, limit: int) -> Page[ScopeHealth]:
    """A page of the named scopes that were polled, by name."""
    check_limit(limit)
    after = "" if cursor is None else read_cursor("scopes", cursor, str)
    known = status.polls.scopes if status.polls else []
    rest = sorted((scope for scope in known if scope.name > after), key=lambda scope: scope.name)
    items = [
        ScopeHealth(
            scope=one.name,
            finished_at=_time(one.finished_at),
            failure=one.failure,
            paused=one.paused,
        )
        for one in rest[: limit + 1]
    ]
    return first_page("scopes", items, limit, lambda one: one.scope)


def state_of(status: Status, group: Group) -> str:
    for finding in status.findings:
        if finding.group == group.name and finding.code in BAD_STATES:
            return BAD_STATES[finding.code]
    if group.replaying:
        return "replaying"
    return "behind" if group.messages else "caught up"


def _group(status: Status, group: Group) -> GroupStatus:
    return GroupStatus(
        group=group.name,
        role=group.role,
        state=state_of(status, group),
        members=group.members,
        lag_rows=group.rows,
        lag_messages=group.messages,
        lag_seconds=_rounded(group.seconds),
        catch_up_seconds=_rounded(group.catch_up_seconds),
        retention_left_seconds=_rounded(group.retention_left),
        partitions=[
            PartitionLag(
                topic=lag.topic,
                partition=lag.partition,
                offset=lag.offset,
                lag_rows=lag.rows,
                lag_messages=lag.messages,
                lag_seconds=_rounded(lag.seconds),
                retention_left_seconds=_rounded(lag.retention_left),
            )
            for lag in group.partitions
        ],
    )


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 1)


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else moment_text(seconds)
