"""Moving a subscriber back."""

import msgspec
from msgspec.structs import replace

from streams.admin.subscribers import move_sink_back, sink_named, unknown
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.position import Earlier
from streams.feed.file import Feed
from streams.modes.mode import Mode, Positions
from streams.store.db.database import Database
from streams.store.ledger import epochs, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import positions, sink_states


class Move(msgspec.Struct, frozen=True):
    partition: int
    from_seq: int
    to_seq: int
    epoch: int


def replay(feed: Feed, group: str, since: str | None, mode: Mode, *, dry_run: bool) -> list[Move]:
    """Move a sink or a stopped group back to the first poll since a time, or to the start."""
    if sink_named(feed, group):
        with mode.open_database() as database:
            return _replay_sink(database, feed.name, group, since, dry_run)
    positions.check_group(group)
    moves: list[Move] = []

    def plan(epoch: Epoch, stored: Positions) -> Positions | None:
        if not stored:
            raise unknown(feed.name, group)
        to, earlier = _target(database, epoch, since)
        seqs = [0] * epoch.partitions if earlier else to.seqs
        moved = {partition: at.rewound(seqs[partition]) for partition, at in sorted(stored.items())}
        if earlier:
            if any(at.earlier for at in stored.values()):
                raise StreamsError(f"{group} is still reading from before a move: let it catch up")
            first = lineage.of(database, epoch)[0].number
            moved = {n: replace(at, since_epoch=first, earlier=to) for n, at in moved.items()}
        moves.extend(earlier)
        moves.extend(Move(n, stored[n].seq, at.seq, epoch.number) for n, at in moved.items())
        return None if dry_run else moved

    with mode.open_database() as database:
        mode.move_group(database, epochs.required(database, feed.name), group, plan)
    return moves


def _replay_sink(
    database: Database, feed: str, name: str, since: str | None, dry_run: bool
) -> list[Move]:
    state = sink_states.load(database, feed, name)
    if state is None:
        raise SettingsError(f"the sink {name} has not run yet, so it has nothing to get again")
    epoch = epochs.required(database, feed, state.position.epoch)
    to, earlier = _target(database, epoch, since)
    if not dry_run:
        move_sink_back(database, feed, name, to.seqs, epochs.required(database, feed, to.epoch))
    return earlier + [
        Move(n, seq, 0 if earlier else min(seq, to.seqs[n]), epoch.number)
        for n, seq in enumerate(state.position.seqs)
    ]


def _target(database: Database, epoch: Epoch, since: str | None) -> tuple[Earlier, list[Move]]:
    """Where a replay begins, and what it covers of the epochs that a `feed move` has left."""
    line = lineage.of(database, epoch)
    start, seqs = line[0], [0] * line[0].partitions
    if since:
        start, seqs = lineage.position_before(database, epoch, since)
    return Earlier(start.number, seqs), [
        Move(n, head, seqs[n] if left == start else 0, left.number)
        for left in line[line.index(start) : -1]
        for n, head in enumerate(timeline.seqs_before(database, left, None))
    ]
