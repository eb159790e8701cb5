"""Removing a feed: its services stop, its topics and state go, and its ledger stays."""

import shutil
import threading

import msgspec

from streams.admin.feed_life import pause
from streams.core.errors import StreamsError
from streams.core.health import STAGES
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.monitor.watcher import Watcher
from streams.service.deadline import Deadline
from streams.stages.poller.schedule import lease
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, findings, life
from streams.store.ledger.epochs import Epoch
from streams.store.tables import reviews, scopes

WAIT_SECONDS = 60
_SINK_SECONDS = 10
_LOOK_SECONDS = 0.25


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    """What removing a feed would do."""

    feed: str
    drops: list[str]
    unread: dict[str, int]
    """By subscriber or sink, the deltas that it has not read."""
    ledger_entries: int


def plan_removal(feed: Feed, mode: Mode, database: Database) -> Removal:
    epoch = epochs.required(database, feed.name)
    places = [place for each in epochs.listed(database, feed.name) for place in each.places]
    groups = [group for group in Watcher(feed, mode).look().groups if group.role not in STAGES]
    return Removal(
        feed=feed.name,
        drops=mode.holdings(epoch),
        unread={group.name: group.messages for group in groups if group.messages},
        ledger_entries=sum(entries.head(database, place).seq for place in places),
    )


def remove_feed(
    feed: Feed,
    mode: Mode,
    database: Database,
    stop: threading.Event,
    *,
    force: bool = False,
    reason: str = "",
    by: str | None = None,
) -> None:
    """Pause the feed, let what was polled reach the ledger, then drop the rest.

    With `force`, polls that are on their way are given up. It can be run again after a failure.
    """
    epoch = epochs.required(database, feed.name)
    if not life.removal(database, feed.name):
        pause(database, feed, reason=reason or "it is being removed", by=by)
        if not force:
            _drain(feed, mode, database, epoch, Deadline.after(WAIT_SECONDS, stop))
        detail, subject = {"drops": mode.holdings(epoch), "forced": force}, str(epoch.number)
        decisions.record(
            database, feed.name, life.REMOVED, detail, reason=reason, by=by, subject=subject
        )
    deadline = Deadline.after(WAIT_SECONDS, stop)
    if not _polls_have_ended(feed, database, epoch, deadline):
        raise StreamsError(f"{feed.name} is still being polled: run this again when that has ended")
    mode.drop(database, epoch, deadline)
    shutil.rmtree(mode.connections.cache(feed.name), ignore_errors=True)
    findings.clear_all(database, feed.name)
    reviews.clear_all(database, feed.name)


def _drain(feed: Feed, mode: Mode, database: Database, epoch: Epoch, deadline: Deadline) -> None:
    def is_drained() -> bool:
        groups = lag.read(database, epoch, WAIT_SECONDS)
        return not any(group.messages for group in groups if group.role in STAGES)

    def is_delivered() -> bool:
        return not any(group.messages for group in watcher.look().groups if group.role == "sink")

    lag, watcher = mode.lag_watch(feed), Watcher(feed, mode)
    ended = _polls_have_ended(feed, database, epoch, deadline)
    if not (ended and deadline.until(is_drained, _LOOK_SECONDS)):
        raise StreamsError(
            f"{feed.name} is paused, and not removed: it has polls that are not in the ledger yet. "
            "Let its stages run and try again, or give those polls up with --force"
        )
    if feed.sink:  # one that is failing or stopped was in the plan, and holds nothing up
        deadline.within(_SINK_SECONDS).until(is_delivered, _LOOK_SECONDS)


def _polls_have_ended(feed: Feed, database: Database, epoch: Epoch, deadline: Deadline) -> bool:
    """A poller looks for a pause or a removal while it holds the lease, so none begins later."""
    busy = list(scopes.polled(database, epoch))
    for _ in deadline.tries(_LOOK_SECONDS):
        if not (busy := [scope for scope in busy if not _is_free(database, feed, scope)]):
            return True
    return False


def _is_free(database: Database, feed: Feed, scope: str) -> bool:
    with lease(database, feed, scope) as free:
        return free
