"""A differ's state, which is what its deltas add up to, and how far it has come."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from streams.core.errors import Unavailable
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.records import DeltaRecord, Quarantined, Report

TALLIES_MAX = 4096


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A key's last delta, as far as the next one needs it. A tombstone has no row."""

    version: int
    fingerprint: bytes | None
    row: bytes | None
    order: str | None
    seq: int | None = None
    """Its ledger entry, where the state reads rows from the ledger."""

    @classmethod
    def in_batch(cls, batch: DeltaBatch, index: int) -> "Entry":
        order = batch.orders[index] if batch.orders else None
        return cls(batch.versions[index], batch.fingerprints[index], batch.afters[index], order)

    @classmethod
    def after(cls, delta: DeltaRecord) -> "Entry":
        fingerprint = bytes.fromhex(delta.fingerprint) if delta.fingerprint else None
        row = None if delta.after is None else delta.after.encode()
        return cls(delta.version, fingerprint, row, delta.order)


_pack = msgspec.msgpack.Encoder().encode
unpack_entry = msgspec.msgpack.Decoder(Entry).decode


def packed_entries(batch: DeltaBatch) -> Iterator[tuple[bytes, bytes]]:
    """Each delta's key, and its entry as `unpack_entry` reads it."""
    orders = batch.orders or [None] * len(batch)
    entries = zip(batch.versions, batch.fingerprints, batch.afters, orders, strict=True)
    return zip(batch.keys, map(_pack, entries), strict=True)


class Tally(msgspec.Struct, array_like=True):
    """How many deltas a poll has given."""

    new: int = 0
    changed: int = 0
    deleted: int = 0


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    offset: int = 0
    """The first snapshot offset that is not yet handled."""
    seq: int = 0
    resume: int = 0
    """The oldest open begin marker's offset, or `offset` if no poll is open."""
    deltas_offset: int = 0
    """Where on the deltas topic to look for what was published beyond `seq`."""
    tallies: dict[str, Tally] = {}
    """By poll id, for at least the open polls."""
    inherited: int = 0
    """How many keys the state has taken over from the epoch before, after `streams feed move`."""

    def folded(self, deltas: Sequence[DeltaRecord]) -> "Checkpoint":
        """Moved past the next deltas, which were published without being checkpointed."""
        tallies = {poll: msgspec.structs.replace(tally) for poll, tally in self.tallies.items()}
        for delta in deltas:
            tally = tallies.setdefault(delta.poll_id, Tally())
            setattr(tally, delta.op, getattr(tally, delta.op) + 1)
        last = deltas[-1]
        return msgspec.structs.replace(
            self,
            # Its block or end marker is run again, since more of its deltas may be owed.
            offset=max(self.offset, last.source_offset),
            seq=last.seq,
            tallies=dict(list(tallies.items())[-TALLIES_MAX:]),
        )

    def forwarded(self, reports: Iterable[Report]) -> "Checkpoint":
        """Moved past the snapshots that some report proves to need no further delta."""
        proofs = [report for report in reports if report.seq <= self.seq]
        return msgspec.structs.replace(
            self,
            offset=max([self.offset, *(report.next_offset for report in proofs)]),
            resume=max([self.resume, *(report.resume_offset for report in proofs)]),
        )


class Refreshed(NamedTuple):
    """Rows that are unchanged, and whose stored digests were of another policy."""

    scope: str
    policy_id: str
    keys: list[bytes]
    fingerprints: list[bytes]


class Step(msgspec.Struct, kw_only=True):
    """The effects of some input, in the order in which they must be made."""

    quarantine: list[Quarantined] = []
    batches: list[DeltaBatch] = []
    report: Report | None = None
    refreshed: list[Refreshed] = []
    inherited: list[DeltaBatch] = []
    """The last deltas of keys that are taken over from an earlier epoch. They are not published."""
    checkpoint: Checkpoint = Checkpoint()

    @property
    def deltas(self) -> list[DeltaRecord]:
        """Make an object of each delta in `batches`."""
        return [delta for batch in self.batches for delta in batch.records()]


class StateDamaged(Unavailable):
    """Part of a partition's state is gone, and its checkpoint is not. It must be rebuilt."""


class State(Protocol):
    """One partition's keys, as of the last step. A read raises `Fenced` if that is not so."""

    def entries(self, scope: str, keys: Sequence[bytes]) -> list[Entry | None]: ...

    def segments(self, scope: str) -> Iterator[bytes]:
        """The scope's packed digests, oldest first. There are none only if it has no entry."""


class StoredState(State, Protocol):
    """A partition's state where it is kept."""

    def load(self) -> Checkpoint:
        """Read the checkpoint. Later reads and writes are fenced by it."""

    def segments_since(self, scope: str, offset: int) -> Iterator[bytes]:
        """The segments, unfenced, for a reader that needs the partition handled up to `offset`."""
