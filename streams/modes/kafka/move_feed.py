"""`streams feed move`: to a new epoch on new topics, which takes over every row and version.

Each step can be made again, and the ledger says which one is next. So a move that is killed at
any moment is finished by running it again.
"""

from typing import Protocol

from msgspec.structs import replace

from streams.core.errors import StreamsError
from streams.core.protocol.position import Earlier, ReaderPosition, group_running, subscriber_lease
from streams.feed.file import Feed
from streams.service.deadline import Deadline
from streams.stages.poller.schedule import is_polled
from streams.store import moves, transfer
from streams.store.db.database import Database
from streams.store.ledger import epochs
from streams.store.ledger.epochs import Epoch
from streams.store.moves import Seal
from streams.store.tables import positions, sink_states

_LOOK_SECONDS = 0.25


class Brokers(Protocol):
    """What a move asks of Kafka and Redis."""

    def drain(self, old: Epoch) -> None:
        """Return once all that is on the epoch's topics is in the ledger."""

    def positions(self, old: Epoch) -> dict[str, Earlier]:
        """How far each subscriber has come. Raises if one is running."""

    def replace_topics(self, old: Epoch, partitions: int) -> Epoch:
        """Drop what is left of `old`, and return the next epoch, on empty topics."""

    def commit(self, new: Epoch, group: str, position: ReaderPosition) -> None:
        """Put a group at the start of every partition, with this note."""


def leave_embedded(
    feed: Feed, source: Database, target: Database, partitions: int, reason: str
) -> None:
    """Seal the embedded ledger's epoch, and copy the feed. `move_on` then finishes the move."""
    old = epochs.required(source, feed.name)
    with source.transaction("embedded"):
        if not moves.seal_of(source, old):
            if is_polled(source, feed, old):
                raise StreamsError(f"{feed.name} is being polled: stop `streams run` first")
            for name in sink_states.names(source, feed.name):
                if source.is_leased(sink_states.lease_name(feed.name, name)):
                    raise StreamsError(f"the sink {name} is running: stop it first")
            seal = Seal(partitions=partitions, groups=_embedded_positions(source, feed.name))
            moves.seal(source, old, seal, reason)
    transfer.copy_feed(source, target, feed.name)


def move_on(
    feed: Feed,
    database: Database,
    brokers: Brokers,
    partitions: int | None,
    reason: str,
    deadline: Deadline,
) -> Epoch:
    """Begin the epoch that continues the latest."""
    old = epochs.required(database, feed.name)
    seal = moves.seal_of(database, old)
    if seal is None:
        brokers.positions(old)  # refuse running subscribers before anything is changed
        moves.pause(database, feed.name)
        if not deadline.until(lambda: not is_polled(database, feed, old), _LOOK_SECONDS):
            raise StreamsError(f"{feed.name} is paused, and still being polled: run this again")
        brokers.drain(old)
        seal = Seal(partitions=partitions or old.partitions, groups=brokers.positions(old))
        moves.seal(database, old, seal, reason)
    new = brokers.replace_topics(old, partitions or seal.partitions)
    new = replace(new, inherited=moves.inherited_counts(database, old, new))
    for group, position in moves.positions_after(database, old, seal).items():
        brokers.commit(new, group, position)
    moves.finish(database, old, new, seal, cursor=feed.cursor is not None)
    return new


def _embedded_positions(database: Database, feed: str) -> dict[str, Earlier]:
    by_group = {group: at[0] for group, at in positions.of_feed(database, feed).items()}
    for group in by_group:
        if database.is_leased(subscriber_lease(feed, group)):
            raise group_running(group)
    return {group: Earlier(at.epoch, [at.settled(group).seq]) for group, at in by_group.items()}
