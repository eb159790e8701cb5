"""The life of a poll on one partition: which marker closes it, and with what outcome."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from streams.core.protocol.messages import Begin, End, Marker
from streams.core.protocol.records import Outcome

# A poller stores its cursor only within the time allowed, by its own clock. The grace keeps a
# poll open until that is surely over, by the broker's.
CURSOR_GRACE_MS = 600_000
SUPERSEDED = "a later poll began"


class PollLife:
    """A poll from its begin marker on. Whoever reads its rows counts them here."""

    def __init__(self, begin: Begin, offset: int, timestamp_ms: int) -> None:
        self.begin = begin
        self.offset = offset
        self.deadline_ms = timestamp_ms + begin.time_allowed_ms + begin.cursor * CURSOR_GRACE_MS
        self.received = 0
        self.damaged = 0
        """How many of its messages no poller can have written."""

    def outcome_at(self, marker: Marker) -> tuple[Outcome, str | None] | None:
        """The outcome with which `marker` closes this poll, and why; None if it stays open."""
        message, overran = marker.message, marker.timestamp_ms > self.deadline_ms
        if isinstance(message, End):
            return self._ended(message, overran) if message.poll_id == self.begin.poll_id else None
        if message.scope == self.begin.scope and not self.begin.cursor:
            return "superseded", SUPERSEDED
        return ("expired", "its poller never ended it") if overran else None

    def _ended(self, end: End, overran: bool) -> tuple[Outcome, str | None]:
        if end.outcome == "failed":
            return end.outcome, end.reason
        if overran:
            return "expired", "it overran its time: raise `poll_time` under [limits]"
        unread = end.outcome == "not_modified" and not self.received
        if self.received != end.rows and not unread:
            sent = f"{end.rows} rows were sent to this partition"
            return "incomplete", f"{sent}, and {self.received} arrived"
        if self.damaged:
            damaged = f"{self.damaged} of its messages were damaged"
            return "incomplete", f"{damaged}, and are in quarantine"
        return end.outcome, end.reason


Poll = TypeVar("Poll", bound=PollLife)


class Closing(NamedTuple, Generic[Poll]):
    poll: Poll
    outcome: Outcome
    reason: str | None


def opened_by(marker: Marker, open_polls: Mapping[str, PollLife]) -> Begin | None:
    """The poll that `marker` opens. A second copy of a begin marker opens none."""
    message = marker.message
    return message if isinstance(message, Begin) and message.poll_id not in open_polls else None


def closed_by(marker: Marker, open_polls: Mapping[str, Poll]) -> list[Closing[Poll]]:
    """The polls that `marker` closes, oldest first. Their later messages are to be ignored."""
    if isinstance(marker.message, Begin) and not opened_by(marker, open_polls):
        return []
    outcomes = ((poll, poll.outcome_at(marker)) for poll in open_polls.values())
    return [Closing(poll, *outcome) for poll, outcome in outcomes if outcome]
