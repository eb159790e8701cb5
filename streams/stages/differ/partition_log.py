"""One partition of a feed's topics and of its ledger, as a differ reads and writes them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice

from streams.clients.kafka.consumer import KafkaPartition, Message, Receiver
from streams.clients.kafka.producer import KafkaProducer, PooledProducer
from streams.clients.kafka.topics import Kind
from streams.clients.kafka.wire import decode_all, encode_batch, encode_record
from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.position import differ_group
from streams.core.protocol.records import DeltaRecord, PartitionId, Quarantined, Report
from streams.core.rows.keys import encode_key
from streams.store.db.database import Database, OpenDatabase
from streams.store.ledger import lineage, pages, polls, timeline
from streams.store.topology import Topology

INHERITED_AT_ONCE = 500
_RECENT_REPORTS = 1000


class PartitionLog:
    """A recovery's `Published` and a worker's `Publisher`, on Kafka and PostgreSQL."""

    def __init__(
        self,
        topology: Topology,
        partition: PartitionId,
        producer: KafkaProducer | PooledProducer,
        open_database: OpenDatabase,
        stop: threading.Event,
    ) -> None:
        self._topology = topology
        self._partition = partition
        self._producer = producer
        self._open_database = open_database
        self._stop = stop

    def snapshot_bounds(self) -> tuple[int, int]:
        return self._topology.admin.bounds(*self._of_topic("snapshots"))

    def delta_bounds(self) -> tuple[int, int]:
        return self._topology.admin.bounds(*self._of_topic("deltas"))

    def deltas_from(self, offset: int) -> Iterator[tuple[list[DeltaRecord], int]]:
        for messages in self._scan("deltas", offset, self.delta_bounds()[1]):
            deltas, _ = decode_all(DeltaRecord, self._partition, messages)
            yield deltas, (messages[-1].offset() or 0) + 1

    def ledger_after(self, seq: int) -> Iterator[list[DeltaRecord]]:
        """Read without the gate, or an erasure under way could change a later delta's `before`."""
        with self._open_database() as database:
            for page in pages.beyond(database, self._partition, seq):
                self._check_stop()
                yield self._with_last_rows(
                    database, pages.deltas_in(database, self._partition, page)
                )

    def _with_last_rows(self, database: Database, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        """Take from the topic each live key's last delta that the ledger has blank.

        The ledger blanks a key as soon as it is kept out, but the polls from before that must
        still be compared with its row.
        """
        epoch = self._topology.epoch
        blank = {
            delta.seq
            for delta in deltas
            if delta.content_erased
            and delta.op != "deleted"
            and timeline.seqs_of_key(database, epoch, delta.scope, delta.key)[1][-1:] == [delta.seq]
        }
        if not blank:
            return deltas
        published = chain.from_iterable(
            some for some, _ in self.deltas_from(self.delta_bounds()[0])
        )
        whole = {delta.seq: delta for delta in published if delta.seq in blank}
        return [whole.get(delta.seq, delta) for delta in deltas]

    def inherited_after(self, count: int) -> Iterator[list[DeltaRecord]]:
        epoch, number = self._topology.epoch, self._partition.number
        if not epoch.inherited or count >= epoch.inherited[number]:
            return
        with self._open_database() as database:
            last_seqs = lineage.last_seqs(database, epoch, [0] * epoch.partitions, deleted=True)
            last = (  # without the gate, as in `ledger_after`
                delta
                for earlier, seqs in last_seqs.items()
                for page in pages.holding(database, earlier, seqs)
                for delta in pages.deltas_in(database, earlier, page)
            )
            ours = islice(lineage.routed_to(epoch, number, last), count, None)
            while deltas := list(islice(ours, INHERITED_AT_ONCE)):
                self._check_stop()
                count += len(deltas)
                yield deltas
        if count != epoch.inherited[number]:
            raise StreamsError(
                f"{epoch.feed}: the ledger has {count:,} of the {epoch.inherited[number]:,} keys "
                f"that partition {number} took over in its move: run `streams ledger verify`"
            )

    def last_reports(self, seq: int) -> list[Report]:
        first, end = self._topology.admin.bounds(*self._of_topic("polls"))
        start = max(first, end - _RECENT_REPORTS)
        reports = []
        for messages in self._scan("polls", start, end) if start < end else []:
            reports += decode_all(Report, self._partition, messages)[0]
        # What retention has left may be only an evicted differ's stale copies.
        needed = self.snapshot_bounds()[0]
        if start and not any(r.seq <= seq and r.resume_offset >= needed for r in reports):
            with self._open_database() as database:
                reports += polls.latest_within(database, self._partition, seq)
        return reports

    def atomically(self) -> AbstractContextManager[object]:
        return self._producer.atomically()

    def publish_quarantine(self, records: Sequence[Quarantined]) -> None:
        keys = [encode_key(record.scope, (record.key or {}).values()) for record in records]
        self._publish("quarantine", keys, list(map(encode_record, records)))

    def publish_deltas(self, batches: Sequence[DeltaBatch]) -> int:
        keys = [key for batch in batches for key in batch.keys]
        self._publish("deltas", keys, [value for batch in batches for value in encode_batch(batch)])
        return self._producer.next_offset(*self._of_topic("deltas"))

    def publish_report(self, report: Report) -> None:
        self._publish("polls", [encode_key(report.scope, [])], [encode_record(report)])

    def _publish(self, kind: Kind, keys: list[bytes], values: list[bytes]) -> None:
        topic, number = self._of_topic(kind)
        self._producer.send(topic, zip([number] * len(keys), keys, values, strict=True))
        self._producer.flush()

    def _of_topic(self, kind: Kind) -> KafkaPartition:
        return KafkaPartition(self._topology.topic(kind), self._partition.number)

    def _scan(self, kind: Kind, offset: int, end: int) -> Iterator[list[Message]]:
        with Receiver(self._topology.cluster, differ_group(self._partition.feed)) as receiver:
            for messages in receiver.scan(self._of_topic(kind), offset, end):
                self._check_stop()
                yield messages

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise Unavailable("the differ was stopped during its recovery")
