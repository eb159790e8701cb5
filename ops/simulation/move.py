"""Runs the production `feed move` on the stand-ins, and kills it between any two steps."""

from collections.abc import Callable
from contextlib import suppress

from ops.simulation.checks import same_but_for_erasures
from ops.simulation.scheduler import require
from ops.simulation.world import World
from streams.core.errors import Unavailable
from streams.core.protocol.position import Earlier, ReaderPosition
from streams.modes.kafka.move_feed import move_on
from streams.service.deadline import Deadline
from streams.store.ledger import lineage
from streams.store.ledger.epochs import Epoch

_GROUP = "subscriber"


def move(world: World, drain: Callable[[], None]) -> None:
    """Move to a random partition count. The subscriber may be behind, and must get the rest."""
    brokers, partitions = _Brokers(world, drain), world.scheduler.between(1, 3)
    new = None
    while new is None:
        with suppress(Unavailable):
            new = move_on(world.feed, world.database, brokers, partitions, "", Deadline())
    position, line = brokers.committed, lineage.of(world.database, new)
    require(position and position.epoch == new.number, "the subscriber has lost its position")
    earlier = position.earlier if position else None
    pages = lineage.deltas_since(world.database, line, earlier) if earlier else ()
    rest = [delta for page in pages for delta in page]
    once = same_but_for_erasures(world, rest, brokers.unread)
    require(once, "the subscriber did not get each delta once", rest)
    world.begin_epoch(new)


class _Brokers:
    def __init__(self, world: World, drain: Callable[[], None]) -> None:
        self.committed: ReaderPosition | None = None
        self.unread: list[object] = []
        self._world = world
        self._drain = drain
        self._offsets: dict[str, Earlier] = {}
        self._is_drained = False

    def drain(self, old: Epoch) -> None:
        self._may_die()
        if not self._is_drained:
            self._drain()
            received, between = self._world.received, self._world.scheduler.between
            seqs = [between(len(its) // 2, len(its)) for its in received]
            self.unread = [it for its, seq in zip(received, seqs, strict=True) for it in its[seq:]]
            self._offsets, self._is_drained = {_GROUP: Earlier(old.number, seqs)}, True

    def positions(self, old: Epoch) -> dict[str, Earlier]:
        self._may_die()
        return self._offsets

    def replace_topics(self, old: Epoch, partitions: int) -> Epoch:
        self._may_die()
        self._offsets, self.committed = {}, None  # offsets go with their topic
        self._may_die()
        return Epoch(
            feed=old.feed, number=old.number + 1, key_fields=old.key_fields, partitions=partitions
        )

    def commit(self, new: Epoch, group: str, position: ReaderPosition) -> None:
        self.committed = position
        self._may_die()

    def _may_die(self) -> None:
        if self._world.scheduler.chance(0.15):
            self._world.scheduler.fault("move killed")
            raise Unavailable("killed")
