"""One partition of the deltas topic under the reader's rule, and the ledger for what it has
lost.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from streams.clients.kafka.avro import NotOurs
from streams.clients.kafka.consumer import KafkaPartition, Message, Receiver
from streams.clients.kafka.topics import may_be_same, topic_name
from streams.clients.kafka.wire import decode_all, decode_delta
from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.follower import GAP_SECONDS, Follower
from streams.core.protocol.messages import Undecodable
from streams.core.protocol.position import Earlier, Gap, new_epoch
from streams.core.protocol.records import DeltaRecord, PartitionId, Report
from streams.modes.mode import Mode
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, gates, lineage
from streams.store.ledger.epochs import Epoch

_RECENT_REPORTS = 100
_AWAY_SECONDS = 5
"""How long a reader goes by the erasures that it knows, once the ledger has not answered."""


class LedgerBackfill:
    """The ledger, if its address was given. A reader that meets no gap gets by while it is away."""

    def __init__(self, feed: str, topic_id: str, mode: Mode) -> None:
        self.has_ledger = mode.has_ledger
        self._feed = feed
        self._topic_id = topic_id
        self._mode = mode
        self._admin = mode.admin
        self._database: Database | None = None
        self._ledger_due = 0.0
        self.epoch: int | None = None
        """The topic's, if the ledger has told us."""
        self.line: list[Epoch] = []
        """That epoch, after those that it continues."""
        if self.has_ledger:
            with suppress(Unavailable):
                self.ledger()

    def confirms(self, epoch: int) -> bool:
        return self.epoch == epoch

    def deltas_after(self, partition: PartitionId, seq: int) -> Iterator[list[DeltaRecord]]:
        if self.has_ledger:
            yield from entries.deltas_after(self.ledger(), partition, seq)

    def deltas_since(self, earlier: Earlier) -> Iterator[list[DeltaRecord]]:
        """What a reader has yet to get of the epochs that the feed has left by a move."""
        if not self.has_ledger:
            raise Gap(
                f"{self._feed} was moved before this reader had finished epoch {earlier.epoch}. "
                "Set STREAMS_DATABASE_URL, so that the rest comes from the ledger"
            )
        return lineage.deltas_since(self.ledger(), self.line, earlier)

    def without_erased(self, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        """The topic keeps erased rows until its retention ends, and we do not hand them out."""
        if self.has_ledger and time.monotonic() >= self._ledger_due:
            try:
                return gates.outward(self.ledger(), deltas)
            except Unavailable:
                self._ledger_due = time.monotonic() + _AWAY_SECONDS
        if not self._database:
            return deltas
        return gates.without_erased(gates.last_read(self._database, self._feed), deltas)

    def last_seq(self, partition: PartitionId) -> int:
        """How far a partition has come whose deltas were all removed."""
        seqs = [entries.head(self.ledger(), partition).seq] if self.has_ledger else []
        seqs += [report.seq for report in self._recent_reports(partition)]
        if not seqs:
            raise Gap(
                f"{partition.feed}: retention has removed messages of partition {partition.number} "
                "that this reader has not seen. Set STREAMS_DATABASE_URL, so that they come from "
                "the ledger"
            )
        return max(seqs)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _recent_reports(self, partition_id: PartitionId) -> list[Report]:
        if self.has_ledger:
            return []
        partition = KafkaPartition(topic_name(partition_id.feed, "polls"), partition_id.number)
        first, end = self._admin.bounds(*partition)
        with Receiver(self._admin.cluster, f"{partition_id.feed}.tail") as receiver:
            batches = receiver.scan(partition, max(first, end - _RECENT_REPORTS))
            return [
                report for batch in batches for report in decode_all(Report, partition_id, batch)[0]
            ]

    def ledger(self) -> Database:
        self._database = self._database or self._mode.open_database()
        if self.epoch is None:
            listed = epochs.listed(self._database, self._feed)
            ids = {epoch.number: epoch.topic_ids.get("deltas", "") for epoch in listed}
            ours = [
                number for number, topic_id in ids.items() if may_be_same(topic_id, self._topic_id)
            ]
            if not ours:
                self.close()
                raise SettingsError(
                    f"the ledger does not know this {self._feed}.deltas: check that STREAMS_KAFKA "
                    "and STREAMS_DATABASE_URL belong together, and that no `feed move` is half done"
                )
            self.line = lineage.of(self._database, listed[ours[-1] - 1])
            self.epoch = ours[-1]
        return self._database

    def check_epoch(self, epoch: int) -> None:
        if self.epoch is not None and self.epoch != epoch:
            raise new_epoch(self._feed, epoch, self.epoch)


class PartitionReader:
    """Decodes a partition's messages for its `Follower`, and stops at a gap that stays open."""

    def __init__(
        self, partition: PartitionId, seq: int, offset: int, backfill: LedgerBackfill
    ) -> None:
        self.follower = Follower(seq, offset)
        self._partition = partition
        self._backfill = backfill
        self._ledger = (
            partial(backfill.deltas_after, partition),
            partial(backfill.last_seq, partition),
        )

    def runs(self, messages: list[Message], *, at_end: bool) -> Iterator[list[DeltaRecord]]:
        follower = self.follower
        deltas, strays = decode_all(DeltaRecord, self._partition, messages)
        for stray in strays:
            self._report(stray)
        next_offset = (messages[-1].offset() or 0) + 1 if messages else None
        yield from follower.read(deltas, next_offset, *self._ledger, at_end=at_end)
        hopeless = follower.has_gap and follower.expired and not self._backfill.has_ledger
        if hopeless or follower.gap_is_overdue(time.monotonic()):
            raise self._gap()

    def _gap(self) -> Gap:
        partition, missing = self._partition, self.follower.seq + 1
        cause = (
            f"retention has removed it from {partition.feed}.deltas"
            if self.follower.expired
            else f"later ones passed it, and it was not sent again within {GAP_SECONDS} s"
        )
        advice = (
            "The ledger lacks it too: see that the differ and the ledger writer are running"
            if self._backfill.has_ledger
            else "Set STREAMS_DATABASE_URL, so that it comes from the ledger, or start from an "
            "export"
        )
        return Gap(
            f"{partition.feed}: seq {missing} of partition {partition.number} is next, "
            f"but {cause}. {advice}"
        )

    def _report(self, stray: Undecodable) -> None:
        partition = self._partition
        with suppress(NotOurs):
            other = decode_delta(stray.raw)
            sound = other.feed == partition.feed and other.id == other.expected_id()
            unproven = self.follower.highest == 0 and not self._backfill.confirms(partition.epoch)
            if sound and (
                other.epoch > partition.epoch or (other.epoch < partition.epoch and unproven)
            ):
                raise new_epoch(partition.feed, partition.epoch, other.epoch)
        reason = partition.undecodable("deltas", stray.offset, stray.raw).reason
        log.warning("reader.undecodable", feed=partition.feed, reason=reason)
