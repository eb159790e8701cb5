"""Approving withheld deletes or held-back changes: exactly those that a person has seen."""

import msgspec

from streams.core.errors import StreamsError
from streams.feed.file import Feed
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs
from streams.store.ledger.epochs import Epoch
from streams.store.tables import reviews
from streams.store.tables.reviews import Kind, Review

_SCOPES_RECORDED = 1000


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    approved: int
    """How many deletes, or changed rows."""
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
        name, count = reviews.joint_id(chosen), sum(one.count for one in chosen)
        if chosen:
            reviews.put(database, epoch, "approved", chosen)
            reviews.remove(database, epoch, "shown", shown)
            each = [
                {"scope": one.scope, "count": one.count, "sha256": one.id, "poll_id": one.poll_id}
                for one in chosen[:_SCOPES_RECORDED]
            ]
            detail = {"epoch": epoch.number, "id": name, "count": count, "scopes": each}
            decisions.record(database, feed.name, f"{kind}.approved", detail, reason=reason, by=by)
    return Approval(
        feed=feed.name,
        approved=count,
        scopes=len(chosen),
        id=name if chosen else None,
        outdated=name != reviews.joint_id(waiting),
    )


def _with_id(seen: str, *candidates: list[Review]) -> list[Review]:
    for candidate in candidates:
        if candidate and reviews.joint_id(candidate) == seen:
            return candidate
    raise StreamsError(
        "nothing was approved: what is withheld is no longer what that id names. Look at it again"
    )
