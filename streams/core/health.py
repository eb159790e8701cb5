"""What one look at a feed finds. Times are seconds, and moments are seconds since 1970."""

from datetime import UTC, datetime
from typing import Literal, Protocol

import msgspec

from streams.core.protocol.records import Report
from streams.core.protocol.summary import Summary
from streams.core.rows.instants import time_text

Stage = Literal["poller", "differ", "ledger writer"]
STAGES: tuple[Stage, ...] = ("poller", "differ", "ledger writer")
Role = Literal["differ", "ledger writer", "subscriber", "sink"]
Code = Literal[
    "server_down",
    "wrong_settings",
    "topics_at_risk",
    "service_failed",
    "feed_file_broken",
    "never_run",
    "poller_dead",
    "poll_slow",
    "poll_failed",
    "deletes_withheld",
    "changes_held_back",
    "rows_quarantined",
    "snapshots_lost",
    "undecodable_messages",
    "consumer_stopped",
    "consumer_stuck",
    "lag_growing",
    "sink_failing",
    "dead_letters",
    "retention_near",
    "change_storm",
    "scope_unlisted",
    "ledger_behind",
    "clock_wrong",
    "document_altered",
    "ledger_broken",
    "head_stale",
    "discrepancy",
    "erasure_unfinished",
]
NOTICES: tuple[Code, ...] = ("change_storm", "scope_unlisted")
"""Worth knowing, but the feed is healthy all the same."""
_WORST_FIRST: tuple[tuple[Code, ...], ...] = (
    # Something may be lost, or untrue.
    ("ledger_broken", "document_altered", "discrepancy", "snapshots_lost", "erasure_unfinished"),
    # No change gets through.
    ("server_down", "wrong_settings", "service_failed", "feed_file_broken", "poller_dead"),
    ("poll_failed", "changes_held_back", "consumer_stopped", "consumer_stuck", "sink_failing"),
)


class Finding(msgspec.Struct, frozen=True):
    code: Code
    message: str
    cause: str
    next: str
    """The command to run."""
    group: str | None = None
    subject: str = ""
    """What tells it from the feed's other findings with this code: a service, a sink, a scope."""
    since: str | None = None
    """When it was raised, if it is a stored one."""

    @property
    def rank(self) -> int:
        """Lower is worse."""
        ranks = (rank for rank, codes in enumerate(_WORST_FIRST) if self.code in codes)
        return next(ranks, len(_WORST_FIRST) + (self.code in NOTICES))


class ServiceState(Protocol):
    """One of a feed's services in this process, as its metrics see it."""

    feed: str
    stage: str

    @property
    def cause(self) -> str | None:
        """Which server it waits for."""

    @property
    def ready(self) -> bool: ...

    @property
    def failed(self) -> bool: ...

    @property
    def ended(self) -> bool: ...


class Halt(msgspec.Struct, frozen=True):
    """A person's decision that a feed, or one scope, is not to be polled."""

    scope: str | None
    at: str
    by: str
    reason: str
    number: int | None = None
    """Names a pause, so that it can be ended alone."""


class Lag(msgspec.Struct, kw_only=True):
    """One group on one partition. In embedded mode the topic is the ledger, and offsets `seq`."""

    topic: str
    partition: int
    offset: int
    done: int
    """What shows its progress: a subscriber's `seq` moves more often than its offset."""
    written: int = 0
    """For the ledger writer, the last `seq` that it has told the brokers it wrote."""
    messages: int = 0
    rows_a_message: float = 1.0
    """A snapshot's message holds a block of rows, and a report none."""
    seconds: float = 0.0
    """The age of the oldest unread message."""
    retention_left: float | None = None
    """Until retention may remove that message. Zero if it has."""
    retention: float | None = None
    arriving: float = 0.0
    """Messages a second, over the last three polls."""
    replay_to: int | None = None
    """Set while a deliberate replay is under way."""
    excused: bool = False
    """Whether that replay accounts for the lag: nothing newer has waited long."""
    still_seconds: float = 0.0
    """For how long we have seen the offset stand still with messages waiting."""

    @property
    def rows(self) -> int:
        """The rows, or the deltas, that wait."""
        return round(self.messages * self.rows_a_message)


class Group(msgspec.Struct, kw_only=True):
    name: str
    role: Role
    members: int | None
    """None where we did not need to ask."""
    partitions: list[Lag]
    reading: float | None = None
    """Messages a second. It takes two looks to know."""

    @property
    def messages(self) -> int:
        return sum(lag.messages for lag in self.partitions)

    @property
    def rows(self) -> int:
        return sum(lag.rows for lag in self.partitions)

    @property
    def seconds(self) -> float:
        return max((lag.seconds for lag in self.partitions), default=0.0)

    @property
    def arriving(self) -> float:
        return sum(lag.arriving for lag in self.partitions)

    @property
    def replaying(self) -> bool:
        return any(lag.replay_to is not None for lag in self.partitions)

    @property
    def retention_left(self) -> float | None:
        known = (lag.retention_left for lag in self.partitions if lag.retention_left is not None)
        return min(known, default=None)

    @property
    def catch_up_seconds(self) -> float | None:
        """The time to catch up, if it will. A burst's own messages do not count against it."""
        if not self.messages:
            return 0.0
        if not self.reading or self.reading <= self.arriving:
            return None
        return self.messages / (self.reading - self.arriving)


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    began_at: float
    """When its poller last began a poll. The poller itself records this."""
    open: bool
    finished_at: float | None
    """The end of the last poll that was read to its end, by the reports in the ledger."""
    reported_at: float | None
    """When the last poll with a report began."""
    failure: str | None
    """Why that poll did not finish."""
    held_back: bool = False
    """Whether that was the breaker's doing."""
    paused: bool = False
    resumed_at: float = 0.0
    being_read: bool = False
    """Whether a live poller holds its lease. It is asked only if some scope is stale."""


class Polls(msgspec.Struct, frozen=True, kw_only=True):
    epoch_began_at: float
    scopes: list[Scope]
    last: Summary | None
    """Each scope's last finished poll, added up."""
    usual_seconds: float
    lost: list[str]
    undecodable: int
    entries: int

    @property
    def finished_at(self) -> float | None:
        return max((s.finished_at for s in self.scopes if s.finished_at), default=None)

    @property
    def stalest(self) -> list[Scope]:
        return sorted(self.scopes, key=lambda scope: scope.finished_at or 0)


class Status(msgspec.Struct, kw_only=True):
    feed: str
    mode: str
    stages: tuple[Stage, ...]
    """Those that run as services in this mode."""
    at: float
    polls: Polls | None = None
    groups: list[Group] = []
    findings: list[Finding] = []
    audited_at: dict[str, float] = {}
    """When each of the auditor's checks was last finished."""
    next_poll_at: float | None = None
    pauses: list[Halt] = []
    removed: Halt | None = None

    @property
    def paused(self) -> bool:
        """Whether all of the feed is."""
        return any(pause.scope is None for pause in self.pauses)

    @property
    def healthy(self) -> bool:
        return all(finding.code in NOTICES for finding in self.findings)

    @property
    def worst(self) -> Finding | None:
        return min(self.findings, key=lambda finding: finding.rank, default=None)

    @property
    def urgency(self) -> tuple[bool, int, bool, str]:
        """Sorts feeds so that the worst comes first, and a paused one before the healthy."""
        return self.worst is None, self.worst.rank if self.worst else 0, not self.pauses, self.feed


def moment(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def poll_seconds(report: Report) -> float:
    """How long a poll took until this report. A backfilled one counts from its real time."""
    return max(moment(report.finished_at) - moment(report.backfilled_at or report.polled_at), 0)


def span(seconds: float) -> str:
    """A length of time, roughly, as a feed file would spell it."""
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def moment_text(seconds: float) -> str:
    return time_text(datetime.fromtimestamp(max(seconds, 0), UTC))
