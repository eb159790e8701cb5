"""The batches that take a sink from its position to the ledger's end."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from streams.core.protocol.condition import ConditionFailed
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.delivery.sinks.sink import Refused, Sink
from streams.store.db.database import Database
from streams.store.ledger import entries, timeline
from streams.store.ledger.epochs import Epoch

_PASSED_MAX = 20_000


class Batch(NamedTuple):
    """Deltas of one partition, in order."""

    deltas: list[DeltaRecord]
    last: DeltaRecord
    """The last delta that was read, which may be one that the sink does not want."""
    refusal: Refused | None = None
    """Set if the batch is known to be refused, so that it is not sent as it is."""


def batches(
    database: Database,
    epoch: Epoch,
    seqs: tuple[int, ...],
    sink: Sink,
    wanted: Callable[[DeltaRecord], bool] | None,
) -> Iterator[Batch]:
    """Yield what lies beyond `seqs` now, one partition after the other."""
    for partition, seq in zip(epoch.partition_ids, seqs, strict=True):
        head = entries.head(database, partition).seq
        if seq >= head:
            continue
        if seq == 0 and not sink.needs_every_delta and timeline.has_changes(database, partition):
            deltas = _last_deltas(database, partition, head)
        else:
            deltas = chain.from_iterable(_pages(database, partition, seq, head))
        yield from _cut(deltas, sink, wanted)


def _pages(
    database: Database, partition: PartitionId, seq: int, head: int
) -> Iterator[list[DeltaRecord]]:
    for page in entries.unbroken_after(database, partition, seq):
        yield page
        if page[-1].seq >= head:  # or a busy partition could starve the others
            return


def _last_deltas(database: Database, partition: PartitionId, head: int) -> Iterator[DeltaRecord]:
    """Yield each key's last delta. That includes deletes, since the target may have the key."""
    seqs = timeline.last_seqs(database, partition, head, deleted=True)
    return entries.deltas_at(database, partition, seqs)


def _cut(
    deltas: Iterable[DeltaRecord], sink: Sink, wanted: Callable[[DeltaRecord], bool] | None
) -> Iterator[Batch]:
    """A delta that the filter cannot judge is a batch of its own, with that refusal."""
    batch: list[DeltaRecord] = []
    chars = passed = 0
    last = None
    for delta in deltas:
        try:
            is_wanted = wanted is None or wanted(delta)
        except ConditionFailed as failure:
            if last:
                yield Batch(batch, last)
            yield Batch([delta], delta, Refused(str(failure)))
            batch, chars, passed, last = [], 0, 0, None
            continue
        last = delta
        if is_wanted:
            batch.append(delta)
            chars += len(delta.before or "") + len(delta.after or "")
        else:
            passed += 1
        if len(batch) >= sink.batch_deltas or chars >= sink.batch_chars or passed >= _PASSED_MAX:
            yield Batch(batch, delta)
            batch, chars, passed, last = [], 0, 0, None
    if last:
        yield Batch(batch, last)
