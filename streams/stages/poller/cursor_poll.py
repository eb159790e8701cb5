"""A poll that reads what lies beyond a cursor, and parks the rows that must wait."""

import time
from collections.abc import Container, Iterator
from dataclasses import replace

from streams.core.errors import BadRow
from streams.core.protocol.messages import Rows, Stamp
from streams.core.rows.order import Rank, is_ahead, rank
from streams.feed.source_settings import Cursor
from streams.sources.formats.items import PageEnd
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.bookmark import Bookmark
from streams.stages.poller.guard.origin import is_elsewhere
from streams.stages.poller.poll import Poll
from streams.stages.poller.snapshot_log import PollWriter
from streams.store.tables.scopes import Memory, ScopeRecord


def set_future_rows_aside(rows: Rows, settings: Cursor, date_order: str | None, now: float) -> None:
    """Stamp as invalid the rows dated far ahead. Every later row would seem older than they are."""
    for index, stamp in rows.stamps.items():
        if is_ahead(rank(stamp.order, date_order), now, counts_time=settings.counts_time):
            reason = (
                f"{settings.order!r} holds {stamp.order!r}, which is more than a day ahead: fix "
                "the row, or this machine's clock"
            )
            invalid = Stamp(kind="invalid", reason=reason)
            rows.stamps[index] = Stamp(kind="held") if stamp.kind == "held" else invalid
            rows.digests[index] = b""


class Parking:
    """Each key's latest row that is held, or whose document failed. The cursor moves past it."""

    def __init__(
        self, record: ScopeRecord, date_order: str | None, erased: Container[bytes]
    ) -> None:
        self._record = record
        self._erased = erased
        self._date_order = date_order
        self._ranks: dict[bytes, Rank] = {}

    def due(self, batcher: RowBatcher, held: Container[bytes]) -> Iterator[bytes]:
        """The parked rows to try again."""
        for row in self._record.parked():
            try:
                key, order = batcher.key_and_order(row)
            except BadRow:  # `order` names another field by now, so this row cannot be placed
                continue
            self._ranks[key] = rank(order, self._date_order)
            if key not in held:
                yield row

    def settle(self, rows: Rows, deferred: dict[int, bytes]) -> None:
        """Call it once `rows` are acknowledged, and before the cursor is stored."""
        for index, stamp in rows.stamps.items():
            key = rows.keys[index]
            waits = index in deferred or key in self._ranks
            if stamp.order is None or not waits or key in self._erased:
                continue
            ranked = rank(stamp.order, self._date_order)
            if key in self._ranks and ranked < self._ranks[key]:
                continue
            if index in deferred:
                self._record.park(key, deferred[index])
                self._ranks[key] = ranked
            else:
                self._record.unpark(key)
                del self._ranks[key]


class CursorPoll(Poll):
    def _read(self, writer: PollWriter) -> str | None:
        settings, date_order, now = self._feed.cursor, self._feed.policy.date_order, time.time()
        assert settings is not None
        start = self._memory.cursor or settings.start
        stored = rank(start, date_order or "dmy")
        absurd = is_ahead(stored, now, counts_time=settings.counts_time)
        if self._options.rewind or absurd or is_elsewhere(self._memory.origin, self._poller.origin):
            start = settings.start
        self._memory = Memory(
            cursor=start, origin=self._poller.origin, spellings=self._memory.spellings
        )
        parking = Parking(self._record, date_order, self._kept_out.erased)
        bookmark = Bookmark(settings, start, date_order, now)
        is_sorted = settings.sorted or self._poller.source.is_sorted
        for batch in self._batcher.from_storage(parking.due(self._batcher, self._held)):
            self._deliver(writer, parking, batch)
        items = self._poller.source.read(replace(self._reading, cursor=start))
        for event in self._batcher.from_source(items):
            if isinstance(event, Batch):
                set_future_rows_aside(event.rows, settings, date_order, now)
                self._deliver(writer, parking, event)
                bookmark.watch(event.rows)
            # Past its time, the differ may have closed the poll: the cursor must then stay.
            self._reading.check()
            token = event.cursor if isinstance(event, PageEnd) else None
            if isinstance(event, PageEnd) or not bookmark.ascending:
                self._store(bookmark.after_page(token, is_sorted=is_sorted))
        self._store(bookmark.at_end())
        return None

    def _deliver(self, writer: PollWriter, parking: Parking, batch: Batch) -> None:
        self._send(writer, batch.rows)
        writer.flush()
        self._reading.check()
        parking.settle(*batch)

    def _store(self, cursor: str | None) -> None:
        if cursor != self._memory.cursor:
            self._memory.cursor = cursor
            self._record.save(self._memory, settled=False)
