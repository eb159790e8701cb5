"""Readers of deltas: the names that they go by, how far they have come, and why they stop."""

from typing import Annotated, Literal, Self

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.records import DeltaRecord

FORMAT = 1
_ID_CHARS = 16
OVERTAKEN_MAX = 50_000
"""How many lost deltas a later one can pass: a producer has no more than this unacknowledged."""


def differ_group(feed: str) -> str:
    return f"{feed}.differ"


def ledger_group(feed: str) -> str:
    return f"{feed}.ledger"


def stage_groups(feed: str) -> list[str]:
    return [differ_group(feed), ledger_group(feed)]


def subscriber_lease(feed: str, group: str) -> str:
    """What a running group holds in embedded mode."""
    return f"subscriber {feed} {group}"


EntryId = tuple[int, int, int]
"""A ledger entry's epoch, partition and `seq`."""
BEFORE_ALL: EntryId = (0, 0, 0)


def safe_offset(seq: int) -> int:
    """No delta beyond `seq` lies below it, since each delta up to `seq` takes up an offset."""
    return max(0, seq - OVERTAKEN_MAX)


class Earlier(msgspec.Struct, frozen=True):
    """A position in an epoch that the feed has left by `streams feed move`."""

    epoch: int
    seqs: list[int]
    """By partition. One that is not listed is at its start."""

    def seq_at(self, partition: int) -> int:
        return self.seqs[partition] if partition < len(self.seqs) else 0

    def after(self, epoch: int, partition: int, seq: int) -> "Earlier":
        seqs = [*self.seqs] if epoch == self.epoch else []
        seqs += [0] * (partition + 1 - len(seqs))
        seqs[partition] = seq
        return Earlier(epoch, seqs)


class ReaderPosition(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A subscriber's position on one partition.

    As JSON: the note on its committed offset or, embedded, its record in `group_positions`.
    """

    format: int
    epoch: int
    seq: int
    """The last delta that it has finished."""
    replay_to: int | None = None
    """After `streams replay`, the `seq` that it must reach again; until then, lag is intended."""
    since_epoch: int | None = None
    """After a move, the first of the epochs that this one continues."""
    earlier: Earlier | None = None
    """After a move, where this partition's keys must first be read on from, in the ledger."""
    snapshot: EntryId | None = None
    """While the rows as of `seq` are being handed out, the entry of the last one finished."""

    @classmethod
    def moved(cls, epoch: int, since_epoch: int, earlier: Earlier | None) -> Self:
        return cls(format=FORMAT, epoch=epoch, seq=0, since_epoch=since_epoch, earlier=earlier)

    @classmethod
    def first(cls, epoch: int, seq: int = 0) -> Self:
        return cls(format=FORMAT, epoch=epoch, seq=seq)

    @classmethod
    def parse(cls, text: str, group: str) -> Self:
        try:
            position = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            raise SettingsError(
                f"the position of the group {group} was set by another program: choose another "
                "group, or set it with `streams replay`"
            ) from None
        if position.format != FORMAT:
            raise SettingsError(f"the group {group} was last run by a later release: upgrade")
        return position

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def advanced(self, seq: int) -> Self:
        replay_to = self.replay_to if self.replay_to and seq < self.replay_to else None
        return msgspec.structs.replace(self, seq=seq, replay_to=replay_to, earlier=None)

    def settled(self, group: str) -> Self:
        """Return this position, for a command that moves it. Half a snapshot cannot be moved."""
        if self.snapshot is not None:
            raise SettingsError(
                f"the group {group} has yet to get all of the current rows: run it until it has, "
                "or begin again with `streams subscriber remove`"
            )
        return self

    def rewound(self, seq: int) -> Self:
        if seq >= self.seq:
            return self
        return msgspec.structs.replace(self, seq=seq, replay_to=self.replay_to or self.seq)


class FeedPosition(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A position on every partition. As JSON: what an export gives, and what a caller keeps.

    The offsets follow from it, by `safe_offset`.
    """

    format: Literal[1]
    feed: str
    epoch: Annotated[int, msgspec.Meta(ge=1)]
    seqs: list[Annotated[int, msgspec.Meta(ge=0)]]
    """The last delta that was finished on each partition."""
    history: str | None = None
    """The epoch's `history`. An older release's positions have none."""
    last_id: str | None = None
    """With one partition, the start of the id of the delta at its `seq`, if that is known."""
    snapshot: list[EntryId | None] | None = None
    """By partition, as `ReaderPosition.snapshot`."""

    @classmethod
    def at(
        cls,
        feed: str,
        epoch: int,
        seqs: list[int],
        history: str | None = None,
        last_id: str | None = None,
    ) -> Self:
        last_id = last_id[:_ID_CHARS] if last_id and len(seqs) == 1 else None
        return cls(format=1, feed=feed, epoch=epoch, seqs=seqs, history=history, last_id=last_id)

    def foreign(self) -> SettingsError:
        """The error for a position that was taken from other deltas with the same numbers."""
        return SettingsError(
            f"`start` belongs to another history of {self.feed}: the feed was started afresh or "
            "restored from a backup, or this is another installation. Check the STREAMS_* "
            "settings, or clear what you built and start again from an export"
        )

    @classmethod
    def parse(cls, text: str, feed: str) -> Self:
        try:
            position = msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, TypeError):
            raise SettingsError(
                "`start` must be the text of a position, as `streams export` or "
                "`Subscription.position` gave it"
            ) from None
        if position.feed != feed:
            raise SettingsError(f"`start` is a position in {position.feed}, not in {feed}")
        return position

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()


def replay_of(note: str, epoch: int | None) -> int | None:
    """The `seq` that a replay must reach, if a position says that one is under way."""
    position = position_in(note)
    if position is None or epoch not in (None, position.epoch):
        return None
    return position.replay_to if position.seq < (position.replay_to or 0) else None


def position_in(note: str) -> ReaderPosition | None:
    try:
        return msgspec.json.decode(note, type=ReaderPosition)
    except msgspec.DecodeError:
        return None


class SinkPosition(msgspec.Struct, frozen=True, kw_only=True):
    """A sink's position on every partition. The ledger keeps it, and so may the sink's target."""

    format: Literal[1] = 1
    epoch: int
    began_at: str
    """When the epoch began, which tells this ledger's epoch from another's."""
    seqs: tuple[int, ...]
    moves: int = 0
    """How often a person has moved it back. A copy with another count has missed a move."""
    last: tuple[int, str] | None = None
    """The partition and id of the last delta, which a ledger restored from a backup may lack."""
    replay_to: tuple[int, ...] | None = None
    ahead: tuple[tuple[int, int, int], ...] = ()
    """What was delivered beyond `seqs`, out of turn: each a partition, a first and a last `seq`."""

    def after(self, delta: DeltaRecord) -> Self:
        seqs = list(self.seqs)
        seqs[delta.partition] = delta.seq
        ahead = tuple(span for span in self.ahead if span[2] > seqs[span[0]])
        last = delta.partition, delta.id
        return msgspec.structs.replace(self, seqs=tuple(seqs), last=last, ahead=ahead)

    def with_ahead(self, deltas: list[DeltaRecord]) -> Self:
        """Return the position after a batch was delivered out of turn."""
        if not self.undelivered(deltas):
            return self
        span = deltas[0].partition, deltas[0].seq, deltas[-1].seq
        return msgspec.structs.replace(self, ahead=(*self.ahead, span))

    def undelivered(self, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        for partition, first, last in self.ahead:
            deltas = [d for d in deltas if d.partition != partition or not first <= d.seq <= last]
        return deltas

    def moved_back(self, seqs: list[int]) -> Self:
        """Return the position after a replay, which never moves a partition forward."""
        return msgspec.structs.replace(
            self,
            seqs=tuple(map(min, self.seqs, seqs)),
            moves=self.moves + 1,
            ahead=(),
            last=None,
            replay_to=tuple(map(max, self.seqs, self.replay_to or self.seqs)),
        )

    def corrected_by(self, target: Self) -> Self | None:
        """Return the true position, given the target's own copy; None if that is of another epoch.

        The target's copy was written with its data, so it counts, unless it has missed a move.
        """
        if (target.epoch, target.began_at) != (self.epoch, self.began_at):
            return None
        if target.moves == self.moves:
            return target
        seqs = tuple(map(min, self.seqs, target.seqs))
        reached = tuple(map(max, target.seqs, target.replay_to or seqs, self.replay_to or seqs))
        return msgspec.structs.replace(self, seqs=seqs, last=None, replay_to=reached)

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


class Gap(StreamsError):
    """The next delta cannot be had, and a reader never skips one."""


class NewEpoch(StreamsError):
    """The feed has started afresh: its rows come again as new, and the old ones get no deletes."""


def new_epoch(feed: str, ours: int, latest: int | None) -> NewEpoch:
    """`latest` is None where all we know is that the topic was replaced."""
    what = f"is in epoch {latest}" if latest else "has lost its deltas topic, as at a new epoch"
    return NewEpoch(
        f"{feed} {what}, and this reader is in epoch {ours}. A new epoch gives every row as new, "
        f"and deletes none of the old. Clear what you built, then subscribe with "
        f"epoch={latest or ours + 1} (or --epoch). `streams tail --epoch {ours}` reads the old one"
        ". But after `streams feed move`, clear nothing: start again, with STREAMS_DATABASE_URL set"
    )


def group_running(group: str) -> StreamsError:
    return StreamsError(f"the group {group} is running: stop it first")
