"""One partition of the deltas topic, under the reader's rule."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from streams.clients.kafka.avro import NotOurs
from streams.clients.kafka.consumer import Message
from streams.clients.kafka.wire import decode_all, decode_delta
from streams.core.protocol.follower import GAP_SECONDS, Follower
from streams.core.protocol.messages import Undecodable
from streams.core.protocol.reader_errors import Gap, new_epoch
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.modes.kafka.backfill import LedgerBackfill
from streams.service.log import log


class PartitionReader:
    """Decodes a partition's messages for its `Follower`, and stops at a gap that stays open."""

    def __init__(self, place: PartitionId, seq: int, offset: int, backfill: LedgerBackfill) -> None:
        self.follower = Follower(seq, offset)
        self._place = place
        self._backfill = backfill
        self._ledger = partial(backfill.deltas_after, place), partial(backfill.last_seq, place)

    def runs(self, messages: list[Message], *, at_end: bool) -> Iterator[list[DeltaRecord]]:
        follower = self.follower
        deltas, strays = decode_all(DeltaRecord, self._place, messages)
        for stray in strays:
            self._report(stray)
        next_offset = (messages[-1].offset() or 0) + 1 if messages else None
        yield from follower.read(deltas, next_offset, *self._ledger, at_end=at_end)
        hopeless = follower.has_gap and follower.expired and not self._backfill.has_ledger
        if hopeless or follower.gap_is_overdue(time.monotonic()):
            raise self._gap()

    def _gap(self) -> Gap:
        place, missing = self._place, self.follower.seq + 1
        cause = (
            f"retention has removed it from {place.feed}.deltas"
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
            f"{place.feed}: seq {missing} of partition {place.partition} is next, but {cause}. "
            f"{advice}"
        )

    def _report(self, stray: Undecodable) -> None:
        place = self._place
        with suppress(NotOurs):
            other = decode_delta(stray.raw)
            sound = other.feed == place.feed and other.id == other.expected_id()
            unproven = self.follower.highest == 0 and not self._backfill.confirms(place.epoch)
            if sound and (other.epoch > place.epoch or (other.epoch < place.epoch and unproven)):
                raise new_epoch(place.feed, place.epoch, other.epoch)
        reason = place.undecodable("deltas", stray.offset, stray.raw).reason
        log.warning("reader.undecodable", feed=place.feed, reason=reason)
