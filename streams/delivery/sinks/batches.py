"""The batches that take a sink from its position to the ledger's end."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from streams.core.protocol.follower import Follower
from streams.core.protocol.reader_errors import Gap
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.delivery.sinks.sink import Sink
from streams.store.db.database import Database
from streams.store.ledger import entries, timeline
from streams.store.ledger.epochs import Epoch

_PASSED_MAX = 20_000


class Batch(NamedTuple):
    deltas: list[DeltaRecord]
    last: DeltaRecord
    """The last delta that was read, which may be one that the sink does not want."""


def batches(
    database: Database,
    epoch: Epoch,
    seqs: tuple[int, ...],
    sink: Sink,
    wanted: Callable[[DeltaRecord], bool],
) -> Iterator[Batch]:
    """Yield what lies beyond `seqs` now, one partition after the other."""
    for place, seq in zip(epoch.places, seqs, strict=True):
        head = entries.head(database, place).seq
        if seq >= head:
            continue
        if seq == 0 and not sink.needs_every_delta and timeline.has_changes(database, place):
            deltas = _last_deltas(database, place, head)
        else:
            deltas = chain.from_iterable(_pages(database, place, seq, head))
        yield from _cut(deltas, sink, wanted)


def _pages(
    database: Database, place: PartitionId, seq: int, head: int
) -> Iterator[list[DeltaRecord]]:
    follower = Follower(seq)
    for page in entries.deltas_after(database, place, seq):
        yield follower.take(page)
        if follower.has_gap:
            raise Gap(
                f"the ledger lacks seq {follower.seq + 1} of partition {place.partition}: "
                "run `streams ledger verify`"
            )
        if follower.seq >= head:  # or a busy partition could starve the others
            return


def _last_deltas(database: Database, place: PartitionId, head: int) -> Iterator[DeltaRecord]:
    """Yield each key's last delta. That includes deletes, since a replay leaves rows in place."""
    seqs = timeline.last_seqs(database, place, head, deleted=True)
    return (entry.delta for entry in timeline.at_seqs(database, place, seqs))


def _cut(
    deltas: Iterable[DeltaRecord], sink: Sink, wanted: Callable[[DeltaRecord], bool]
) -> Iterator[Batch]:
    batch: list[DeltaRecord] = []
    chars = read = 0
    for delta in deltas:
        read += 1
        if wanted(delta):
            batch.append(delta)
            chars += len(delta.before or "") + len(delta.after or "")
        full = len(batch) >= sink.batch_deltas or chars >= sink.batch_chars
        if full or read - len(batch) >= _PASSED_MAX:
            yield Batch(batch, delta)
            batch, chars, read = [], 0, 0
    if read:
        yield Batch(batch, delta)
