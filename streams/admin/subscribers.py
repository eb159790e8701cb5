"""What a person does to a group or a sink: skip a delta, move it back, resend, or remove it."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.position import Earlier, SinkPosition
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.feed.file import Feed
from streams.feed.sink_settings import KafkaSettings, SinkSettings
from streams.modes.mode import Mode, Positions
from streams.store.db.database import Database
from streams.store.ledger import decisions, entries, epochs, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, positions, sink_states
from streams.store.tables.dead_letters import DeadLetter

SKIPPED = "skipped by a person"


def sink_named(feed: Feed, name: str) -> SinkSettings | None:
    return next((sink for sink in feed.sink if sink.name == name), None)


def unknown(feed: str, name: str) -> SettingsError:
    return SettingsError(
        f"{feed} has no subscriber named {name}: `streams subscriber list` shows them, and a new "
        "group begins at the start by itself"
    )


def next_deltas(database: Database, epoch: Epoch, seqs: dict[int, int]) -> list[DeltaRecord]:
    """Return the delta that follows `seqs` on each partition that has one."""
    nexts = (entries.delta_at(database, epoch.partition_id(n), seqs[n] + 1) for n in seqs)
    return list(filter(None, nexts))


def skip(
    feed: Feed, name: str, mode: Mode, *, delta_id: str | None, reason: str, by: str | None = None
) -> DeltaRecord:
    """Pass over the delta that a sink or a stopped group is at, and keep it as a dead letter."""
    with mode.open_database() as database:
        if sink_named(feed, name) or sink_states.load(database, feed.name, name):
            return _skip_in_sink(database, feed.name, name, delta_id, reason, by)
        positions.check_group(name)
        skipped = []

        def plan(epoch: Epoch, stored: Positions) -> Positions:
            if not stored:
                raise unknown(feed.name, name)
            seqs = {partition: at.settled(name).seq for partition, at in stored.items()}
            delta = _chosen(next_deltas(database, epoch, seqs), name, delta_id)
            # First, so that no skip goes unnoted.
            _record_skip(database, name, delta, SKIPPED, reason, by)
            skipped.append(delta)
            return {delta.partition: stored[delta.partition].advanced(delta.seq)}

        mode.move_group(database, epochs.required(database, feed.name), name, plan)
        return skipped[0]


def _skip_in_sink(
    database: Database, feed: str, name: str, delta_id: str | None, reason: str, by: str | None
) -> DeltaRecord:
    state = sink_states.load(database, feed, name)
    if not (state and state.failure and state.failure.delta):
        raise StreamsError(f"the sink {name} is not waiting on a delta: see `streams status`")
    partition, seq = state.failure.delta
    epoch = epochs.required(database, feed, state.position.epoch)
    delta = _chosen(next_deltas(database, epoch, {partition: seq - 1}), name, delta_id)
    cause = f"{SKIPPED}: {state.failure.reason}"
    _record_skip(database, name, delta, cause, reason, by)
    sink_states.set_failure(database, feed, name, None)
    return delta


def _chosen(waiting: list[DeltaRecord], name: str, delta_id: str | None) -> DeltaRecord:
    if not waiting:
        raise StreamsError(f"{name} has caught up, so there is nothing to skip")
    matching = [delta for delta in waiting if delta.id.startswith(delta_id or "")]
    if len(matching) != 1:
        ids = ", ".join(delta.id[:12] for delta in waiting)
        raise SettingsError(
            f"pass --delta with one of the ids that {name} gets next: {ids}. "
            "`streams subscriber list` shows their keys"
        )
    return matching[0]


def _record_skip(
    database: Database, name: str, delta: DeltaRecord, cause: str, reason: str, by: str | None
) -> None:
    detail = {"epoch": delta.epoch, "partition": delta.partition, "seq": delta.seq, "id": delta.id}
    partition = PartitionId(delta.feed, delta.epoch, delta.partition)
    with decisions.locked(database, delta.feed):
        dead_letters.add(database, name, partition, delta.seq, cause)
        decisions.record(
            database, delta.feed, "subscriber.skipped", detail, reason=reason, by=by, subject=name
        )


def remove(feed: Feed, name: str, mode: Mode, *, reason: str) -> None:
    """Forget a stopped group's or sink's position and dead letters. Its target is left alone."""
    with mode.open_database() as database:
        if database.is_leased(sink_states.lease_name(feed.name, name)):
            raise StreamsError(f"the sink {name} is running: take it out of the feed file first")
        if not sink_states.remove(database, feed.name, name):
            positions.check_group(name)
            if not mode.remove_group(database, epochs.required(database, feed.name), name):
                raise unknown(feed.name, name)
        dead_letters.remove(database, dead_letters.listed(database, feed.name, name))
        decisions.record(database, feed.name, "subscriber.removed", {}, reason=reason, subject=name)


def move_sink_back(database: Database, feed: str, name: str, seqs: list[int], epoch: Epoch) -> None:
    """Move a sink back, even while it runs. Dead letters that it will meet again go."""
    while state := sink_states.load(database, feed, name):
        moved = sink_states.first_position(epoch, seqs, state.position.moves + 1)
        if state.position.epoch == epoch.number:
            moved = state.position.moved_back(seqs)
        with database.transaction(f"sink {feed} {name}"):
            if sink_states.move(database, feed, name, state.position, moved):
                letters = dead_letters.listed(database, feed, name)
                dead_letters.remove(database, (one for one in letters if _is_beyond(one, moved)))
                return


def _is_beyond(letter: DeadLetter, position: SinkPosition) -> bool:
    if letter.epoch != position.epoch:
        return letter.epoch > position.epoch
    return letter.seq > position.seqs[letter.partition]


def chosen_letters(
    database: Database, feed: str, name: str | None, ids: Collection[str]
) -> list[tuple[DeadLetter, DeltaRecord | None]]:
    """Return the dead letters with their deltas: all, or those whose ids begin like `ids`."""
    letters = [
        (letter, letter.delta(database)) for letter in dead_letters.listed(database, feed, name)
    ]
    for start in ids:
        if not any(delta and delta.id.startswith(start) for _, delta in letters):
            raise SettingsError(f"no dead letter has the id {start}")
    return [
        (letter, delta)
        for letter, delta in letters
        if not ids or (delta and delta.id.startswith((*ids,)))
    ]


def resend(
    database: Database,
    feed: Feed,
    name: str,
    letters: list[DeadLetter],
    why: str,
    by: str | None = None,
) -> None:
    """Have a sink send these dead letters again, the next time that it works."""
    sink, state = sink_named(feed, name), sink_states.load(database, feed.name, name)
    if not (sink and state):
        raise SettingsError(f"{name} is no sink of {feed.name}: move a group with `streams replay`")
    if not letters:
        return
    _record_letters(database, feed.name, "dead_letters.resent", name, letters, why, by)
    if sink.keeps_rows:
        # An old row must not land on a newer one, so all that followed it is applied again.
        epoch = epochs.required(database, feed.name, state.position.epoch)
        if any(letter.epoch != epoch.number for letter in letters):  # from before `feed move`
            first = lineage.of(database, epoch)[0]
            move_sink_back(database, feed.name, name, [0] * first.partitions, first)
            return
        seqs = list(state.position.seqs)
        for letter in letters:
            seqs[letter.partition] = min(seqs[letter.partition], letter.seq - 1)
        move_sink_back(database, feed.name, name, seqs, epoch)
    else:
        dead_letters.ask_resend(database, letters)


def drop(
    database: Database,
    feed: str,
    name: str,
    letters: list[DeadLetter],
    why: str,
    by: str | None = None,
) -> None:
    """Give these dead letters up."""
    if letters:
        with decisions.locked(database, feed):
            dead_letters.remove(database, letters)
            _record_letters(database, feed, "dead_letters.dropped", name, letters, why, by)


def _record_letters(
    database: Database,
    feed: str,
    kind: str,
    name: str,
    letters: list[DeadLetter],
    why: str,
    by: str | None,
) -> None:
    entries_named = msgspec.to_builtins([letter[2:5] for letter in letters])
    decisions.record(
        database, feed, kind, {"places": entries_named}, reason=why, by=by, subject=name
    )


class Move(msgspec.Struct, frozen=True):
    partition: int
    from_seq: int
    to_seq: int
    epoch: int


def replay(feed: Feed, group: str, since: str | None, mode: Mode, *, dry_run: bool) -> list[Move]:
    """Move a sink or a stopped group back to the first poll since a time, or to the start."""
    moves: list[Move] = []

    def plan(epoch: Epoch, stored: Positions) -> Positions | None:
        if not stored:
            raise unknown(feed.name, group)
        to, earlier = _target(database, epoch, since)
        seqs = [0] * epoch.partitions if earlier else to.seqs
        moved = {
            partition: at.settled(group).rewound(seqs[partition])
            for partition, at in sorted(stored.items())
        }
        if earlier:
            if any(at.earlier for at in stored.values()):
                raise StreamsError(f"{group} is still reading from before a move: let it catch up")
            first = lineage.of(database, epoch)[0].number
            moved = {n: replace(at, since_epoch=first, earlier=to) for n, at in moved.items()}
        moves.extend(earlier)
        moves.extend(Move(n, stored[n].seq, at.seq, epoch.number) for n, at in moved.items())
        return None if dry_run else moved

    with mode.open_database() as database:
        if sink_named(feed, group) or sink_states.load(database, feed.name, group):
            return _replay_sink(database, feed.name, group, since, dry_run)
        positions.check_group(group)
        mode.move_group(database, epochs.required(database, feed.name), group, plan)
    return moves


def _replay_sink(
    database: Database, feed: str, name: str, since: str | None, dry_run: bool
) -> list[Move]:
    state = sink_states.load(database, feed, name)
    latest = epochs.required(database, feed)
    if state is None and (time := epochs.reprocessed_at(database, latest)):
        past_history = timeline.seqs_before(database, latest, time)
        state = sink_states.SinkState(sink_states.first_position(latest, past_history))
        if not dry_run:
            sink_states.create(database, feed, name, state.position)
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
        for n, head in enumerate(entries.head_seqs(database, left))
    ]


def relay_as_sink(feed: Feed, settings: KafkaSettings, mode: Mode, known: int | None) -> None:
    """Give a new relay the position that release 0.1 kept in a group of its name.

    `known` is the epoch whose rows the topic's readers expect, if the user has named one.
    """
    with mode.open_database() as database:
        epoch = epochs.required(database, feed.name)
        if known not in (None, *(one.number for one in lineage.of(database, epoch))):
            raise SettingsError(
                f"{feed.name} is in epoch {epoch.number}, which does not continue epoch {known}. "
                f"A new epoch gives every row as new: to relay it, pass --epoch {epoch.number}"
            )

        def adopt(epoch: Epoch, stored: Positions) -> None:
            if not stored:
                return
            if any(at.earlier for at in stored.values()):
                raise StreamsError(
                    f"the group {settings.name} is still reading from before a move: let the "
                    "earlier release catch up, or remove it with `streams subscriber remove`"
                )
            epoch = epochs.required(database, feed.name, max(at.epoch for at in stored.values()))
            seqs = [stored[n].seq if n in stored else 0 for n in range(epoch.partitions)]
            position = sink_states.first_position(epoch, seqs)
            sink_states.create(database, feed.name, settings.name, position)

        if not sink_states.load(database, feed.name, settings.name):
            mode.move_group(database, epoch, settings.name, adopt)
            mode.remove_group(database, epoch, settings.name)
