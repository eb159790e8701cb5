"""Recovery: brings a partition's stored state up to what was published.

It trusts the deltas topic first, the state second, and the group's offset not at all. It publishes
nothing. Its last step, reading the open polls again, is the differ's own.
"""

from collections.abc import Iterator
from typing import Protocol

from msgspec.structs import astuple, replace

from streams.core.errors import StreamsError
from streams.core.protocol.checkpoint import Checkpoint, State, Step
from streams.core.protocol.delta_batch import DeltaBatch, batches_of
from streams.core.protocol.follower import BACKLOG_CHARS_MAX, Follower
from streams.core.protocol.records import DeltaRecord, PartitionId, Report


class StateStore(State, Protocol):
    def load(self) -> Checkpoint: ...

    def write(self, step: Step) -> None:
        """Write all at once, and only at the checkpoint that we last saw; or raise `Fenced`."""


class Published(Protocol):
    """What one partition of a feed's topics, and of its ledger, holds."""

    def snapshot_bounds(self) -> tuple[int, int]:
        """The first offset that retention has left, and the end."""

    def delta_bounds(self) -> tuple[int, int]: ...

    def deltas_from(self, offset: int) -> Iterator[tuple[list[DeltaRecord], int]]:
        """The deltas topic to its end, in batches, each with the offset that follows it."""

    def ledger_after(self, seq: int) -> Iterator[list[DeltaRecord]]: ...

    def inherited_after(self, count: int) -> Iterator[list[DeltaRecord]]:
        """After a move, the last deltas of the keys that are taken over, but for the first few."""

    def last_reports(self, seq: int) -> list[Report]:
        """Some of the latest reports, among them the last that needs no delta beyond `seq`."""


class Recovery:
    def __init__(self, partition: PartitionId, store: StateStore, published: Published) -> None:
        self.checkpoint = Checkpoint()
        self.folded = 0
        """How many deltas were found beyond the stored checkpoint."""
        self.first_offset = 0
        """The oldest snapshot that retention has left."""
        self._partition = partition
        self._store = store
        self._published = published
        self._end_offset = 0
        self._highest_seq = 0
        """The highest `seq` that any delta or report shows to exist."""

    def run(self) -> None:
        self._load_checkpoint()
        self._inherit_keys()
        self._fold_published_deltas()
        self._skip_reported_snapshots()
        self._refuse_holes()

    @property
    def snapshots_gone(self) -> bool:
        """Whether retention has removed snapshots that the checkpoint still needs."""
        return self.checkpoint.resume < self.first_offset

    def _load_checkpoint(self) -> None:
        self.checkpoint = self._store.load()
        # An earlier owner may still be at work, so this is asked before its output is read.
        self.first_offset, self._end_offset = self._published.snapshot_bounds()

    def _inherit_keys(self) -> None:
        """Take over the keys of the epoch that this one continues, if the state lacks any."""
        for deltas in self._published.inherited_after(self.checkpoint.inherited):
            count = self.checkpoint.inherited + len(deltas)
            self._write(
                Step(
                    inherited=_batches(deltas), checkpoint=replace(self.checkpoint, inherited=count)
                )
            )

    def _fold_published_deltas(self) -> None:
        """Add the unbroken run of deltas beyond the checkpoint, from the ledger if they expired."""
        # After a rollback, copies can have carried `deltas_offset` past later deltas. That only
        # matters if their snapshots are gone, so that they cannot be made again.
        offset = 0 if self.snapshots_gone else self.checkpoint.deltas_offset
        # Likewise, only then must a delta that lies ahead of its turn be kept.
        backlog = BACKLOG_CHARS_MAX if self.snapshots_gone else 0
        published, follower = self._published, Follower(self.checkpoint.seq, backlog_chars=backlog)
        first, end = published.delta_bounds()
        if offset < first:
            for deltas in published.ledger_after(follower.seq):
                self._fold(follower.take(deltas))
        if max(offset, first) < end:
            for deltas, next_offset in published.deltas_from(max(offset, first)):
                for taken in follower.follow(deltas, published.ledger_after):
                    self._fold(taken, None if follower.has_gap else next_offset)
        self._highest_seq = follower.highest

    def _skip_reported_snapshots(self) -> None:
        """Move past the polls that a published report proves to be handled."""
        state_was_behind = self.folded > 0
        state_was_lost = self._end_offset > 0 and self.checkpoint.offset == 0
        if state_was_behind or state_was_lost or self.snapshots_gone:
            reports = self._published.last_reports(self.checkpoint.seq)
            self._highest_seq = max([self._highest_seq, *(report.seq for report in reports)])
            if (forwarded := self.checkpoint.forwarded(reports)) != self.checkpoint:
                self._write(Step(checkpoint=forwarded))

    def _refuse_holes(self) -> None:
        """Stop where going on could give one `seq` two meanings."""
        checkpoint, partition, end = self.checkpoint, self._partition, self._end_offset
        if checkpoint.offset > end:  # an earlier owner may have handled more since we asked
            end = self._published.snapshot_bounds()[1]
        if checkpoint.offset > end:
            problem = (
                f"the snapshots topic ends at {end}, before the checkpoint {checkpoint.offset}"
            )
        elif self.snapshots_gone and self._highest_seq > checkpoint.seq:
            problem = (
                f"delta {checkpoint.seq + 1} is in neither the topic nor the ledger, and the "
                "snapshots that gave it are gone"
            )
        else:
            return
        raise StreamsError(
            f"{partition.feed}, partition {partition.number}: {problem}. Restore what was lost, or "
            "run `streams epoch new FEED --force`"
        )

    def _fold(self, deltas: list[DeltaRecord], deltas_offset: int | None = None) -> None:
        if deltas:
            checkpoint = self.checkpoint.folded(deltas)
            offset = deltas_offset or checkpoint.deltas_offset
            self._write(
                Step(batches=_batches(deltas), checkpoint=replace(checkpoint, deltas_offset=offset))
            )
            self.folded += len(deltas)

    def _write(self, step: Step) -> None:
        self._store.write(step)
        self.checkpoint = step.checkpoint


def _batches(deltas: list[DeltaRecord]) -> list[DeltaBatch]:
    """Batch deltas for the state. An erased one's key stands in for its row, as it needs one."""
    return batches_of(DeltaRecord(*astuple(d)) if d.content_erased else d for d in deltas)
