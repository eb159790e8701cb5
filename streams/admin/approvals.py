"""Settles what waits for a person: withheld deletes, a held-back poll, and quarantined rows."""

from collections.abc import Callable

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.feed.file import Feed
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.tables import quarantine, reviews
from streams.store.tables.reviews import Kind, Review

_SCOPES_RECORDED = 1000


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    approved: int
    """How many deletes, or changed rows."""
    new: int = 0
    deleted: int = 0
    """What else a held-back poll may now do."""
    scopes: int
    id: str | None
    outdated: bool
    """Whether a poll has withheld something else since the listing. That is not approved."""


def mark_shown(database: Database, epoch: Epoch, kind: Kind, scope: str | None) -> list[Review]:
    """List what waits, and keep it as what an `approve` without an id will cover."""
    with reviews.locked(database, epoch):
        waiting = reviews.listed(database, epoch, kind, "waiting", scope)
        reviews.remove(
            database, epoch, "shown", reviews.listed(database, epoch, kind, "shown", scope)
        )
        reviews.put(database, epoch, "shown", waiting)
    return waiting


def approve(
    database: Database,
    feed: Feed,
    kind: Kind,
    scope: str | None = None,
    *,
    seen: str | None = None,
    reason: str = "",
    by: str | None = None,
) -> Approval:
    """Let the next poll of one scope, or of each, go ahead with what was withheld.

    `seen` is the `joint_id` of what the person was shown. Without it, this covers what was last
    marked as shown; or, if nothing was, what waits now.
    """
    epoch = epochs.required(database, feed.name)
    with reviews.locked(database, epoch):
        waiting = reviews.listed(database, epoch, kind, "waiting", scope)
        shown = reviews.listed(database, epoch, kind, "shown", scope)
        chosen = (shown or waiting) if seen is None else _with_id(seen, waiting, shown)
        still_waiting = {one.scope for one in waiting}
        chosen = [one for one in chosen if one.scope in still_waiting]
        if chosen:
            reviews.put(database, epoch, "approved", chosen)
            reviews.remove(database, epoch, "shown", shown)
            _record(database, epoch, f"{kind}.approved", chosen, reason, by)
    return _approval(epoch, chosen, outdated=reviews.joint_id(chosen) != reviews.joint_id(waiting))


def withdraw(
    database: Database,
    feed: Feed,
    kind: Kind,
    scope: str | None = None,
    *,
    reason: str = "",
    by: str | None = None,
) -> Approval:
    """Take back the approvals of one scope, or of each, that no poll has used. Returns them."""
    epoch = epochs.required(database, feed.name)
    with reviews.locked(database, epoch):
        unused = reviews.listed(database, epoch, kind, "approved", scope)
        if unused:
            reviews.remove(database, epoch, "approved", unused)
            _record(database, epoch, f"{kind}.withdrawn", unused, reason, by)
    return _approval(epoch, unused, outdated=False)


def _approval(epoch: Epoch, chosen: list[Review], *, outdated: bool) -> Approval:
    return Approval(
        feed=epoch.feed,
        approved=sum(one.count for one in chosen),
        new=sum(one.new for one in chosen),
        deleted=sum(one.deleted for one in chosen),
        scopes=len(chosen),
        id=reviews.joint_id(chosen) if chosen else None,
        outdated=outdated,
    )


def _record(
    database: Database, epoch: Epoch, event: str, chosen: list[Review], reason: str, by: str | None
) -> None:
    each = [
        {"scope": one.scope, "count": one.count, "sha256": one.id, "poll_id": one.poll_id}
        for one in chosen[:_SCOPES_RECORDED]
    ]
    name, count = reviews.joint_id(chosen), sum(one.count for one in chosen)
    detail = {"epoch": epoch.number, "id": name, "count": count, "scopes": each}
    decisions.record(database, epoch.feed, event, detail, reason=reason, by=by)


def _with_id(seen: str, *candidates: list[Review]) -> list[Review]:
    for candidate in candidates:
        if candidate and reviews.joint_id(candidate) == seen:
            return candidate
    raise StreamsError(
        "nothing was approved: what is withheld has changed since it was shown. Look at it again"
    )


def dismiss(
    database: Database,
    feed: Feed,
    is_chosen: Callable[[quarantine.Subject], bool],
    reason: str,
    by: str | None = None,
) -> int:
    """Give up some of a cursor feed's quarantined rows. Returns how many."""
    if not feed.cursor:
        raise SettingsError(
            f"{feed.name} has no [cursor]: a row leaves its quarantine with the first snapshot "
            "that has it fixed, or lacks it"
        )
    waiting = quarantine.listed(database, epochs.required(database, feed.name))
    if rows := [subject.latest for subject in waiting if is_chosen(subject)]:
        quarantine.dismiss(database, feed.name, rows, reason, by)
    return len(rows)
