"""What a person does to a whole feed: pause, resume, poll, begin an epoch, and remove it or a
scope.
"""

import threading

import msgspec
from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError
from streams.core.health import STAGES
from streams.core.protocol.summary import Summary
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.monitor.watcher import Watcher
from streams.runtime.pipeline import run_once
from streams.service.deadline import Deadline
from streams.sources.formats.items import NoSource
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import is_polled, lease_name
from streams.stages.poller.scope_list import ScopeList
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, erasures, findings, holds, life
from streams.store.ledger.epochs import Epoch
from streams.store.tables import reviews, scopes

WAIT_SECONDS = 60
_SINK_SECONDS = 10
_LOOK_SECONDS = 0.25


def pause(
    database: Database, feed: Feed, scope: str = "", *, reason: str = "", by: str | None = None
) -> bool:
    """Begin no more polls of one scope, or of all. Returns False if it only repeats a pause."""
    _check(database, feed, scope)
    by = by or decisions.current_user()
    with decisions.locked(database, feed.name):
        for standing_pause in life.Pauses.read(database, feed.name).standing:
            said = standing_pause.statement
            if (standing_pause.scope, said.by) == (scope, by) and reason in ("", said.reason):
                return False
        decisions.record(database, feed.name, life.PAUSED, {}, reason=reason, by=by, subject=scope)
    return True


def resume(
    database: Database,
    feed: Feed,
    scope: str = "",
    *,
    number: int | None = None,
    reason: str = "",
    by: str | None = None,
) -> bool:
    """End the pause with this `number`, or else those of one scope or of the whole feed.

    A person who made some of those ends only their own. Without a scope, the scopes' own pauses
    end only if the whole feed has none. Returns False if no pause was ended.
    """
    _check(database, feed, scope)
    by = by or decisions.current_user()
    with decisions.locked(database, feed.name):
        standing = life.Pauses.read(database, feed.name).standing
        chosen = [one for one in standing if one.number == number]
        if number is None:
            chosen = [one for one in standing if one.scope == scope] or ([] if scope else standing)
            chosen = [one for one in chosen if one.statement.by == by] or chosen
            if not chosen and any(one.scope == life.ALL for one in standing):
                raise SettingsError(f"all of {feed.name} is paused: resume it without a scope")
        for one in chosen:
            life.end_pause(database, feed.name, one, reason=reason, by=by)
    return bool(chosen)


def request_poll(
    database: Database, feed: Feed, scope: str = "", *, reason: str = "", by: str | None = None
) -> None:
    """Ask for a poll now, of one scope or of all. If no poller runs, the next to start makes it."""
    _check(database, feed, scope)
    if paused := life.Pauses.read(database, feed.name).pause_of(scope):
        raise StreamsError(f"{feed.name} was paused by {paused.by}: `streams feed resume` it first")
    kind = life.POLL_REQUESTED
    decisions.record(database, feed.name, kind, {}, reason=reason, by=by, subject=scope)


def _check(database: Database, feed: Feed, scope: str) -> None:
    epoch = epochs.required(database, feed.name)
    life.refuse_removed(database, feed.name)
    was_polled = not scope or scopes.ScopeRecord(database, epoch, scope).polled_at()
    if not was_polled and scope not in ScopeList(feed, database).listed():
        raise SettingsError(f"{feed.name} has no scope {scope!r}: see `streams scope list`")


def leaving(epoch: Epoch, cluster: str | None) -> Epoch:
    """The epoch without its tie to `cluster`, which a person has named to confirm that."""
    if cluster not in (None, epoch.cluster):
        raise SettingsError(f"--leave-cluster: {epoch.feed} does not run on a cluster {cluster}")
    return replace(epoch, cluster=None) if cluster else epoch


def begin_epoch(feed: Feed, mode: Mode, *, force: bool, leave_cluster: str | None = None) -> Epoch:
    with mode.open_database() as database:
        old = leaving(
            epochs.with_cluster(database, epochs.required(database, feed.name)), leave_cluster
        )
        if feed.key != old.key_fields and holds.in_force(holds.events(database, feed.name)):
            raise StreamsError(
                f"{feed.name} has holds under its old key, which would no longer match. With the "
                "stages stopped, release them, begin the epoch, and add them under the new key"
            )
        if feed.key != old.key_fields and erasures.excluded(database, feed.name):
            raise StreamsError(
                f"{feed.name} keeps erased keys out, which would no longer match. With the stages "
                "stopped, `ledger erase --lift` them, begin the epoch, and erase them under the "
                "new key before the first poll"
            )
        if is_polled(database, feed, old):
            raise StreamsError(f"{feed.name} is being polled: stop its stages first")
        return mode.begin_epoch(feed, old, database, force=force)


def remove_scope(feed: Feed, scope: str, mode: Mode, stop: threading.Event) -> Summary:
    with mode.open_database() as database:
        if scope in ScopeList(feed, database).listed():
            raise SettingsError(f"{feed.name} still lists {scope!r}: take it out of [scopes] first")
        epoch = epochs.required(database, feed.name)
        if scope not in scopes.polled(database, epoch):
            raise SettingsError(f"{feed.name} has no scope {scope!r}: see `streams scope list`")
        bare = replace(feed, documents=None, schema=None)
        options = PollOptions(remove=True)
        summary = run_once(bare, mode, options, stop, source=NoSource(), scopes=[scope])
        if summary.complete and not summary.counts.deletes_held:
            scopes.ScopeRecord(database, epoch, scope).forget()
    return summary


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    """What removing a feed would do."""

    feed: str
    drops: list[str]
    unread: dict[str, int]
    """By subscriber or sink, the deltas that it has not read."""
    ledger_entries: int


def plan_removal(feed: Feed, mode: Mode, database: Database) -> Removal:
    epoch = epochs.required(database, feed.name)
    every_epoch = epochs.listed(database, feed.name)
    groups = [group for group in Watcher(feed, mode).look().groups if group.role not in STAGES]
    return Removal(
        feed=feed.name,
        drops=mode.holdings(epoch),
        unread={group.name: group.messages for group in groups if group.messages},
        ledger_entries=sum(sum(entries.head_seqs(database, each)) for each in every_epoch),
    )


def remove_feed(
    feed: Feed,
    mode: Mode,
    database: Database,
    stop: threading.Event,
    *,
    force: bool = False,
    reason: str = "",
) -> None:
    """Pause the feed, let what was polled reach the ledger, then drop the rest.

    With `force`, polls that are on their way are given up. It can be run again after a failure.
    """
    epoch = epochs.required(database, feed.name)
    if not life.removal(database, feed.name):
        pause(database, feed, reason=reason or "it is being removed")
        if not force:
            _drain(feed, mode, database, epoch, Deadline.after(WAIT_SECONDS, stop))
        detail, subject = {"drops": mode.holdings(epoch), "forced": force}, str(epoch.number)
        decisions.record(database, feed.name, life.REMOVED, detail, reason=reason, subject=subject)
    deadline = Deadline.after(WAIT_SECONDS, stop)
    if not _polls_have_ended(feed, database, epoch, deadline):
        raise StreamsError(f"{feed.name} is still being polled: run this again when that has ended")
    mode.drop(database, epoch, deadline)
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
    """Wait for the polls under way. None begins later: a poller looks for a pause in its lease."""
    busy = list(scopes.polled(database, epoch))
    for _ in deadline.tries(_LOOK_SECONDS):
        busy = [scope for scope in busy if database.is_leased(lease_name(feed, scope))]
        if not busy:
            return True
    return False
