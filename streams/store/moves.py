"""A feed's move in the ledger: its old epoch is sealed, and a new one then continues it."""

from collections import Counter

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.position import Earlier, ReaderPosition
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, life, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import positions, scopes

SEALED, MOVED = "feed.sealed", "feed.moved"
"""The subject of each is the number of the epoch that the feed leaves."""
_OUR_PAUSE = {"by_move": True}


class Seal(msgspec.Struct, frozen=True, kw_only=True):
    """All that a move needs to know of the old epoch, once its topics are gone."""

    partitions: int
    """Of the new epoch."""
    groups: dict[str, Earlier]
    """How far each subscriber had come."""


def pause(database: Database, feed: str) -> None:
    """Pause the feed until `finish`, whatever people do with their own pauses."""
    with decisions.locked(database, feed):
        if not _our_pauses(database, feed):
            decisions.record(database, feed, life.PAUSED, _OUR_PAUSE, reason="it is being moved")


def seal(database: Database, old: Epoch, plan: Seal, reason: str) -> None:
    """Seal an epoch: it takes no more polls, and the move can only go forward."""
    detail = msgspec.to_builtins(plan)
    decisions.record(database, old.feed, SEALED, detail, reason=reason, subject=str(old.number))


def seal_of(database: Database, epoch: Epoch) -> Seal | None:
    decision = decisions.latest(database, epoch.feed, SEALED, str(epoch.number))
    return msgspec.convert(decision.statement.detail, Seal) if decision else None


def is_begun(database: Database, epoch: Epoch) -> bool:
    """Whether a move has paused or sealed this epoch, and must be finished."""
    return bool(_our_pauses(database, epoch.feed) or seal_of(database, epoch))


def refuse_sealed(database: Database, feed: str, epoch: int) -> None:
    if decisions.latest(database, feed, SEALED, str(epoch)):
        raise SettingsError(left(feed, epoch))


def left(feed: str, epoch: int) -> str:
    """What to tell those who meet a sealed epoch as the feed's latest."""
    return (
        f"{feed} has left epoch {epoch} by `streams feed move`. Set STREAMS_KAFKA and its "
        "companions; if the move was stopped before its end, run it again"
    )


def inherited_counts(database: Database, old: Epoch, new: Epoch) -> list[int]:
    """How many keys, deleted ones included, each of the new partitions takes over."""
    heads = entries.head_seqs(database, old)
    last = lineage.last_deltas(database, old, heads, deleted=True)
    counts = Counter(lineage.partition_in(new, delta) for delta in last)
    return [counts[partition] for partition in range(new.partitions)]


def positions_after(database: Database, old: Epoch, plan: Seal) -> dict[str, ReaderPosition]:
    """Each subscriber's position on every partition of the new epoch."""
    first = lineage.of(database, old)[0].number
    at_end = Earlier(old.number, entries.head_seqs(database, old))
    return {
        group: ReaderPosition.first(at.epoch)  # it has yet to consent to an epoch of new rows
        if at.epoch < first
        else ReaderPosition.moved(old.number + 1, first, None if at == at_end else at)
        for group, at in plan.groups.items()
    }


def finish(database: Database, old: Epoch, new: Epoch, plan: Seal, *, cursor: bool) -> None:
    """Begin the new epoch, with all that the poller remembered, in one transaction."""
    feed = old.feed
    with decisions.locked(database, feed):
        epochs.begin(database, new)
        scopes.carry_over(database, old, new)
        if cursor:  # a snapshot brings its bad rows again, and a cursor does not
            sql = "UPDATE quarantine SET epoch = ? WHERE feed = ? AND epoch = ?"
            database.execute(sql, new.number, feed, old.number)
        for group, position in positions_after(database, old, plan).items():
            positions.remove(database, feed, group)
            everywhere = dict.fromkeys(range(new.partitions), position)
            positions.save(database, feed, group, everywhere)
        detail = {"epoch": new.number, "partitions": new.partitions, "cluster": new.cluster}
        sealed = decisions.latest(database, feed, SEALED, str(old.number))
        reason = sealed.statement.reason if sealed else ""
        decisions.record(database, feed, MOVED, detail, reason=reason, subject=str(old.number))
        for ours in _our_pauses(database, feed):
            life.end_pause(database, feed, ours, reason="it was moved")


def _our_pauses(database: Database, feed: str) -> list[life.Pause]:
    standing = life.Pauses.read(database, feed).standing
    return [one for one in standing if one.statement.detail == _OUR_PAUSE]
