"""A feed's life, as its decisions add up: paused, resumed, asked for a poll, removed."""

from copy import copy
from typing import NamedTuple, Self

from streams.core.errors import SettingsError
from streams.core.health import moment
from streams.core.protocol.chain import Decision, Statement
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs

PAUSED, RESUMED, POLL_REQUESTED = "feed.paused", "feed.resumed", "feed.poll_requested"
"""The subject of each is a scope, or `ALL`."""
REMOVED = "feed.removed"
"""Its subject is the epoch that it ends, so that a new epoch brings the feed back."""
ALL = ""
_RECENT_DECISIONS = 1000


class Pause(NamedTuple):
    """One decision to pause. It stands until it is ended, whatever becomes of the others."""

    number: int
    scope: str
    statement: Statement


class Pauses:
    """A feed's pauses as of the last `refresh`."""

    def __init__(self, feed: str) -> None:
        self.standing: list[Pause] = []
        """Oldest first."""
        self.resumed_at: dict[str, float] = {}
        self.feed = feed
        self.number = 0
        """Of the last decision that was read."""
        self.removed_at_some_time = False

    @classmethod
    def read(cls, database: Database, feed: str) -> Self:
        pauses = cls(feed)
        pauses.refresh(database)
        return pauses

    def pause_of(self, scope: str) -> Statement | None:
        """Return the oldest pause that keeps this scope from being polled."""
        return next((one.statement for one in self.standing if one.scope in (ALL, scope)), None)

    def refresh(self, database: Database) -> None:
        """Read the decisions since the last call."""
        number = decisions.head(database, self.feed).seq
        if number == self.number:
            return
        if number < self.number:  # the ledger was restored from a backup
            self.standing, self.number = [], 0
        kinds = PAUSED, RESUMED, REMOVED
        for decision in decisions.listed(database, self.feed, *kinds, after=self.number):
            self._apply(decision)
        self.number = number

    def _apply(self, decision: Decision) -> None:
        statement = decision.statement
        if decision.kind == PAUSED:
            self.standing = [*self.standing, Pause(decision.number, decision.subject, statement)]
            return
        self.removed_at_some_time |= decision.kind == REMOVED
        scope = ALL if decision.kind == REMOVED else decision.subject
        # A removal names no pause, nor did an earlier release's resume: they end all in the scope.
        within = [one.number for one in self.standing if scope in (ALL, one.scope)]
        ended = statement.detail.get("pauses", within)
        self.standing = [one for one in self.standing if one.number not in ended]
        self.resumed_at = self.resumed_at | {scope: moment(statement.at)}


def end_pause(
    database: Database, feed: str, pause: Pause, *, reason: str, by: str | None = None
) -> None:
    detail = {"pauses": [pause.number]}
    decisions.record(database, feed, RESUMED, detail, reason=reason, by=by, subject=pause.scope)


def stops_polls(database: Database, known: Pauses, scope: str) -> bool:
    """Whether the scope is paused or the feed removed, at this very moment."""
    now = copy(known)
    now.refresh(database)
    return bool(now.pause_of(scope) or (now.removed_at_some_time and removal(database, now.feed)))


def poll_requests(database: Database, feed: str, after: int | None) -> list[Decision]:
    """List the requests for a poll beyond a decision's number, or else the recent ones."""
    if after is None:
        after = decisions.head(database, feed).seq - _RECENT_DECISIONS
    return list(decisions.listed(database, feed, POLL_REQUESTED, after=after))


def removal(database: Database, feed: str) -> Statement | None:
    """The decision that removed this feed, if it has not begun a new epoch since."""
    epoch = epochs.latest(database, feed)
    decision = decisions.latest(database, feed, REMOVED, str(epoch.number)) if epoch else None
    return decision.statement if decision else None


def removed_feeds(database: Database) -> set[str]:
    sql = f"""SELECT feed FROM decisions WHERE kind = '{REMOVED}' AND subject =
        (SELECT CAST(max(epoch) AS TEXT) FROM epochs WHERE epochs.feed = decisions.feed)"""
    return set(database.values(sql))


def refuse_removed(database: Database, feed: str) -> None:
    if removal(database, feed):
        raise removed_error(feed)


def removed_error(feed: str) -> SettingsError:
    return SettingsError(
        f"{feed} was removed. `streams epoch new FEED` starts it again, with every row new"
    )
