"""Pausing a feed, resuming it, and asking for a poll. Running pollers follow within a second."""

from streams.core.errors import SettingsError, StreamsError
from streams.feed.file import Feed
from streams.stages.poller.scope_list import ScopeList
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs, life
from streams.store.tables import scopes


def pause(
    database: Database, feed: Feed, scope: str = "", *, reason: str = "", by: str | None = None
) -> bool:
    """Begin no more polls of one scope, or of all. Returns False if that was so already."""
    _check(database, feed, scope)
    with database.transaction(f"decisions {feed.name}"):
        if life.Life.read(database, feed.name).pause_of(scope):
            return False
        decisions.record(database, feed.name, life.PAUSED, {}, reason=reason, by=by, subject=scope)
    return True


def resume(
    database: Database, feed: Feed, scope: str = "", *, reason: str = "", by: str | None = None
) -> bool:
    """End one scope's pause, or every pause. Returns False if there was none."""
    _check(database, feed, scope)
    with database.transaction(f"decisions {feed.name}"):
        pauses = life.Life.read(database, feed.name).pauses
        if scope and life.ALL in pauses:
            raise SettingsError(f"all of {feed.name} is paused: resume it without a scope")
        if not (scope in pauses if scope else pauses):
            return False
        decisions.record(database, feed.name, life.RESUMED, {}, reason=reason, by=by, subject=scope)
    return True


def request_poll(
    database: Database, feed: Feed, scope: str = "", *, reason: str = "", by: str | None = None
) -> None:
    """Ask for a poll now, of one scope or of all. If no poller runs, the next to start makes it."""
    _check(database, feed, scope)
    if paused := life.Life.read(database, feed.name).pause_of(scope):
        raise StreamsError(f"{feed.name} was paused by {paused.by}: `streams feed resume` it first")
    kind = life.POLL_REQUESTED
    decisions.record(database, feed.name, kind, {}, reason=reason, by=by, subject=scope)


def _check(database: Database, feed: Feed, scope: str) -> None:
    epoch = epochs.required(database, feed.name)
    life.refuse_removed(database, feed.name)
    was_polled = not scope or scopes.ScopeRecord(database, epoch, scope).polled_at()
    if not was_polled and scope not in ScopeList(feed, database).listed():
        raise SettingsError(f"{feed.name} has no scope {scope!r}: see `streams scope list`")
