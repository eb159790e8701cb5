"""A feed's rows across `streams feed move`, after which an epoch continues the one before."""

from collections.abc import Iterable, Iterator, MutableSequence, Sequence

from msgspec.structs import replace

from streams.core.protocol.erasure import Exclusion
from streams.core.protocol.position import Earlier, EntryId
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.core.rows.keys import encode_key
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import entries, epochs, timeline
from streams.store.ledger.epochs import Epoch


def of(database: Database, epoch: Epoch) -> list[Epoch]:
    """The epochs whose entries add up to this one's rows, oldest first, and ending with it."""
    line = [epoch]
    while line[0].continues:
        line.insert(0, epochs.required(database, epoch.feed, line[0].number - 1))
    return line


def position_before(database: Database, epoch: Epoch, time: str | None) -> tuple[Epoch, list[int]]:
    """As `timeline.seqs_before`, in the epoch of the lineage that `time` falls into."""
    for earlier in of(database, epoch)[:-1] if time else []:
        seqs = timeline.seqs_before(database, earlier, time)
        if seqs != entries.head_seqs(database, earlier):
            return earlier, seqs
    return epoch, timeline.seqs_before(database, epoch, time)


def last_seqs(
    database: Database,
    epoch: Epoch,
    seqs: Sequence[int],
    *,
    deleted: bool = False,
    as_of: str | None = None,
) -> dict[PartitionId, MutableSequence[int]]:
    """Where each key's last entry is, as of `seqs` in `epoch`. Some may be in earlier epochs.

    Later entries count too if they were backfilled with a time before `as_of`.
    """
    also = {
        partition: timeline.backfilled_beyond(database, partition, seq, as_of)
        for partition, seq in zip(epoch.partition_ids, seqs, strict=True)
        if as_of
    }
    if not epoch.continues:
        return {
            partition: timeline.last_seqs(
                database, partition, until, deleted=deleted, also=also.get(partition, ())
            )
            for partition, until in zip(epoch.partition_ids, seqs, strict=True)
        }
    ends = {
        partition: entries.head(database, partition).seq
        for earlier in of(database, epoch)[:-1]
        for partition in earlier.partition_ids
    }
    ends |= dict(zip(epoch.partition_ids, seqs, strict=True))
    spans = [(partition, 0, until) for partition, until in ends.items()]
    spans += [(partition, *span) for partition, later in also.items() for span in later]
    return timeline.last_in_spans(database, spans, deleted=deleted)


def last_deltas(
    database: Database, epoch: Epoch, seqs: Sequence[int], *, deleted: bool = False
) -> Iterator[DeltaRecord]:
    """The entries at `last_seqs`, oldest epoch first."""
    for partition, last in last_seqs(database, epoch, seqs, deleted=deleted).items():
        yield from entries.deltas_at(database, partition, last)


def current_rows(
    database: Database, epoch: Epoch, partition: int, seq: int, after: EntryId
) -> Iterator[DeltaRecord]:
    """Yield a partition's rows as of `seq`, each as `new`, from beyond the entry `after`."""
    seqs = [seq if number == partition else 0 for number in range(epoch.partitions)]
    for partition_id, live in last_seqs(database, epoch, seqs).items():
        rest = (one for one in live if (partition_id.epoch, partition_id.number, one) > after)
        deltas = entries.deltas_at(database, partition_id, rest)
        for delta in (
            deltas if partition_id.epoch == epoch.number else routed_to(epoch, partition, deltas)
        ):
            yield replace(
                delta, op="new", before=None, previous_fingerprint=None, changed_fields=[]
            )


def partition_in(epoch: Epoch, about: DeltaRecord | Exclusion) -> int:
    """The partition that a key has in an epoch on Kafka, as the poller spreads them."""
    from streams.clients.kafka.snapshot_wire import partition_of

    key = encode_key(about.scope, []) if about.scope else about.key_bytes
    return partition_of(key, epoch.partitions)


def routed_to(epoch: Epoch, partition: int, deltas: Iterable[DeltaRecord]) -> Iterator[DeltaRecord]:
    """Those of an earlier epoch's deltas whose keys are on this partition now."""
    return (delta for delta in deltas if partition_in(epoch, delta) == partition)


def deltas_since(
    database: Database, line: Sequence[Epoch], earlier: Earlier
) -> Iterator[list[DeltaRecord]]:
    """Pages of the entries beyond `earlier`, in the epochs that the last of `line` continues."""
    for epoch in (epoch for epoch in line[:-1] if epoch.number >= earlier.epoch):
        for partition in epoch.partition_ids:
            seq = earlier.seq_at(partition.number) if epoch.number == earlier.epoch else 0
            yield from entries.unbroken_after(database, partition, seq)


def id_at(database: Database, partition: PartitionId, seq: int) -> str | None:
    sql = f"SELECT id FROM entries WHERE {AT_PARTITION} AND seq = ?"
    return database.value(sql, *partition.columns, seq) or None
