"""A poll that reads what lies beyond a cursor, and chooses where the next one goes on."""

import re
import time
from collections.abc import Container, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import date
from decimal import Decimal
from hashlib import blake2b
from itertools import islice
from math import ceil
from zlib import crc32

from streams.core.errors import BadRow
from streams.core.protocol.messages import Rows, Stamp
from streams.core.rows.instants import (
    AFTER_ALL,
    NUMBER,
    TIME,
    Rank,
    is_ahead,
    per_second,
    rank,
    value_of,
)
from streams.feed.source_settings import Cursor
from streams.sources.formats.items import Inconsistent, NoLineEnd, PageEnd
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.guard.breaker import Breaker, Event
from streams.stages.poller.guard.delete_guard import PageKeys, is_elsewhere
from streams.stages.poller.poll import Poll
from streams.stages.poller.snapshot_log import PollWriter
from streams.store.tables.reviews import Approved
from streams.store.tables.scopes import Baseline, ScopeRecord

LOOKBACK_SECONDS = 60
RECHECKED_SECONDS = 2 * 86_400
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d)\2(\d\d)", re.ASCII)
_UNIX_TIMES = range(10**9, 2**32)
_STEPS = 1000
_DELETES_IN_A_POLL, _DELETES_STORED = 100_000, 1000
_CUT = (
    "the last row has lost its line end, so its last cell may be cut: end the file with one or, if "
    "the row is whole, poll once with --allow-deletes"
)


def _is_time(kind: int, value: Decimal, settings: Cursor) -> bool:
    """Say whether an `order` value is a time. A number may be one by its size."""
    if kind != NUMBER or settings.lookback_amount is not None:
        return kind == TIME or (kind == NUMBER and settings.counts_time)
    return _UNIX_TIMES.start <= value / per_second(value) < _UNIX_TIMES.stop


def set_back(cursor: str, settings: Cursor, date_order: str | None) -> str | None:
    """Give the cursor for a recheck: an earlier one in the same spelling, or `start`."""
    seconds = max(RECHECKED_SECONDS, 2 * (settings.recheck_seconds or 0))
    ranked, earlier = rank(cursor, date_order or "dmy"), None
    if ranked[0] == TIME and (day := _YEAR_FIRST.match(cursor)):
        days = date(int(day[1]), int(day[3]), int(day[4])).toordinal() - ceil(seconds / 86_400)
        earlier = date.fromordinal(max(days, 1)).isoformat().replace("-", day[2]) + cursor[10:]
    elif ranked[0] == NUMBER and _is_time(NUMBER, value := value_of(ranked), settings):
        earlier = f"{value - ceil(seconds) * per_second(value):f}"
    return max(settings.start, earlier, key=lambda order: rank(order, date_order or "dmy"))


class Bookmark:
    """Chooses the cursor: the source's own token, or else one of the `order` values that it gave.

    That value is the greatest that lies more than `lookback` before the newest row, and before
    now. So rows that commit late, or share the newest value, are asked for again, in a spelling
    that the source knows, whether it takes the cursor as "after" or as "from".
    """

    def __init__(
        self, settings: Cursor, start: str | None, date_order: str | None, now: float
    ) -> None:
        self._settings = settings
        self._start = start
        self._date_order = date_order or "dmy"
        self._now = Decimal(now)
        self._token: str | None = None
        self._orders: dict[Decimal, str] = {}
        """The `order` values that may yet become the cursor, by their number or Unix time."""
        self._newest: Decimal | None = None
        self._kind = NUMBER
        self.ascending = True

    @property
    def can_be_set_back(self) -> bool:
        """Whether the cursor is an `order` value, and is a time unless rechecks are asked for."""
        if self._token is not None or self._newest is None:
            return False
        is_asked = self._settings.recheck_every is not True
        return is_asked or _is_time(self._kind, self._newest, self._settings)

    def watch(self, rows: Rows) -> None:
        for stamp in rows.stamps.values():
            if stamp.order is None:
                continue
            ranked = rank(stamp.order, self._date_order)
            value = value_of(ranked)
            self._orders.setdefault(value, stamp.order)
            if self._newest is None or value > self._newest:
                self._newest, self._kind = value, ranked[0]
            elif value < self._newest:
                self.ascending = False
        if len(self._orders) > 4 * _STEPS:
            self._thin_out()

    def after_page(self, token: str | None, *, is_sorted: bool) -> str | None:
        """The cursor once a page is acknowledged. Only a sorted source has no older rows left."""
        self._token = token or self._token
        return self.at_end() if is_sorted and self.ascending else self._token or self._start

    def at_end(self) -> str | None:
        """The cursor once the source was read to its end, and all rows are acknowledged."""
        if self._token is not None:
            return self._token
        settled, start = self._last_settled(), rank(self._start, self._date_order)
        if settled is None or rank(self._orders[settled], self._date_order) <= start:
            return self._start
        return self._orders[settled]

    def _last_settled(self) -> Decimal | None:
        """The greatest value below which no row is still expected."""
        if self._newest is None:
            return None
        edge = self._edge(self._newest)
        return max((value for value in self._orders if value < edge), default=None)

    def _edge(self, newest: Decimal) -> Decimal:
        """The value from which on rows may still be committed."""
        settings, lookback = self._settings, self._settings.lookback_amount
        unit = 1 if self._kind == TIME else per_second(newest)
        if self._kind == TIME or settings.counts_time:
            seconds = LOOKBACK_SECONDS if lookback is None else Decimal(lookback)
            return min(newest, self._now * unit) - seconds * unit
        if lookback is None:  # if it is no Unix time after all, a few more rows are read again
            return newest - LOOKBACK_SECONDS * unit * _is_time(self._kind, newest, settings)
        return newest - Decimal(lookback)

    def _thin_out(self) -> None:
        """Keep the last settled value, the newest two, and an even spread of those between."""
        settled = self._last_settled()
        later = sorted(value for value in self._orders if settled is None or value >= settled)
        kept = later[:: len(later) // _STEPS + 1] + later[-2:]
        self._orders = {value: self._orders[value] for value in kept}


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


def _parked_rank(order: str | None, date_order: str | None) -> Rank:
    """Rank a parked row. Any later row replaces a parked delete that has no order."""
    return rank(None if order == AFTER_ALL else order, date_order)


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
            self._ranks[key] = _parked_rank(order, self._date_order)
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
                self._ranks[key] = _parked_rank(stamp.order, self._date_order)
            else:
                self._record.unpark(key)
                del self._ranks[key]


def heed_earlier_deletes(rows: Rows, deleted_at: dict[str, str], date_order: str | None) -> None:
    """Note each delete, and turn a row that is older than its key's delete into that delete.

    The differ keeps nothing of a deleted key that it never delivered, and would take it for new.
    """
    for index, stamp in sorted(rows.stamps.items()):
        is_delete = stamp.kind == "deleted" and stamp.order != AFTER_ALL
        if not (stamp.order and (is_delete or (deleted_at and stamp.kind == "sound"))):
            continue
        name = blake2b(rows.keys[index], digest_size=10).hexdigest()
        order, dates = deleted_at.pop(name, None), date_order or "dmy"
        if order and rank(stamp.order, dates) < rank(order, dates):
            deleted_at[name], rows.stamps[index] = order, Stamp(kind="deleted", order=order)
        elif is_delete:
            deleted_at[name] = stamp.order


def _latest(entries: dict[str, str], count: int) -> dict[str, str]:
    surplus = len(entries) - count
    return dict(islice(entries.items(), surplus, None)) if surplus > 0 else entries


class CursorPoll(Poll):
    _is_cut = False

    def _read(self, writer: PollWriter) -> str | None:
        settings, date_order, now = self._feed.cursor, self._feed.policy.date_order, time.time()
        assert settings is not None
        start = self._memory.cursor or settings.start
        stored = rank(start, date_order or "dmy")
        absurd = is_ahead(stored, now, counts_time=settings.counts_time)
        if self._options.rewind or absurd or is_elsewhere(self._memory.origin, self._poller.origin):
            start, self._memory.rechecked_at, self._memory.deleted_at = settings.start, None, {}
        memory = self._memory
        memory.cursor, memory.origin = start, self._poller.origin
        memory.baseline, memory.candidate, memory.validators = Baseline(), None, {}
        period, last = settings.recheck_seconds, memory.rechecked_at
        rechecks = period is not None and last is not None and abs(now - last) >= period
        asked = set_back(start, settings, date_order) if rechecks and start else start
        parking = Parking(self._record, date_order, self._kept_out.erased)
        bookmark = Bookmark(settings, start, date_order, now)
        is_sorted = settings.sorted or self._poller.source.is_sorted
        for batch in self._batcher.from_storage(parking.due(self._batcher, self._held)):
            self._deliver(writer, parking, batch)
        is_judged = not (self._options.allow_deletes or self._options.at)
        columns = self._column_watch(writer, expects=is_judged)
        breaker = Breaker(self._feed, self._begin, self._reading, writer, columns)
        for event in self._events(writer, asked, breaker, now):
            if isinstance(event, Batch):
                self._deliver(writer, parking, event)
                bookmark.watch(event.rows)
            # Past its time, the differ may have closed the poll: the cursor must then stay.
            self._reading.check()
            token = event.cursor if isinstance(event, PageEnd) else None
            if isinstance(event, PageEnd) or not bookmark.ascending:
                self._store(bookmark.after_page(token, is_sorted=is_sorted))
        if self._polled.outcome == "held_back":
            return self._polled.reason
        self._store(bookmark.at_end())
        if rechecks or (last is None and bookmark.can_be_set_back):
            memory.rechecked_at = now
        self._reviews.settle(changes=None)
        self._accept_columns(columns, is_whole=breaker.used_approval)
        return None

    def _events(
        self, writer: PollWriter, cursor: str | None, breaker: Breaker, now: float
    ) -> Iterator[Event]:
        """Yield the source's batches and notices, unless the poll is held back."""
        settings, date_order = self._feed.cursor, self._feed.policy.date_order
        assert settings is not None
        memory, is_open, ends_lines = self._memory, False, True
        deleted_at = memory.deleted_at
        with closing(breaker):
            for event in self._read_from(cursor):
                if isinstance(event, Batch):
                    if is_open:
                        self._quarantine_if_cut(writer, event.rows)
                    # First, or a delete that is dated far ahead would hide its key for good.
                    set_future_rows_aside(event.rows, settings, date_order, now)
                    heed_earlier_deletes(event.rows, deleted_at, date_order)
                    deleted_at = _latest(deleted_at, _DELETES_IN_A_POLL)
                    memory.deleted_at = _latest(deleted_at, _DELETES_STORED)
                is_open = isinstance(event, NoLineEnd) and event.is_open
                ends_lines = ends_lines and not is_open
                yield from breaker.pass_on(event)
                self._reading.check()
            if breaker.watch.profile.rows and not self._is_cut:
                memory.ends_lines, memory.cut_row = ends_lines, None
            approved = self._reviews.approved("changes") or Approved()
            if not self._is_held_back(breaker.judge(approved)):
                yield from breaker.release()

    def _read_from(self, cursor: str | None) -> Iterator[Event]:
        """Read the source, and once more if an edit may have pushed a row to an earlier page."""
        source, reading = self._poller.source, replace(self._reading, cursor=cursor)
        pages, may_shift = PageKeys(paged=source.paged), False
        for event in self._batcher.from_source(source.read(reading)):
            if isinstance(event, Batch):
                pages.add(event.rows.keys)
            elif isinstance(event, PageEnd):
                pages.turn()
            may_shift = may_shift or isinstance(event, Inconsistent)
            yield event
        if may_shift and pages.has_repeat:
            yield from self._batcher.from_source(source.read(reading))

    def _quarantine_if_cut(self, writer: PollWriter, rows: Rows) -> None:
        """Doubt a last row that has lost its line end, since no later poll could correct it.

        If the next table ends so too, in another row, the source has changed its habit.
        """
        memory, mark = self._memory, crc32(b"".join(rows.contents))
        is_doubted = memory.ends_lines and memory.cut_row in (None, mark)
        if is_doubted and not self._options.allow_deletes and self._deltas_of(writer, rows) != []:
            self._is_cut, memory.cut_row = True, mark
            rows.stamps = dict.fromkeys(rows.stamps, Stamp(kind="invalid", reason=_CUT))

    def _deliver(self, writer: PollWriter, parking: Parking, batch: Batch) -> None:
        self._send(writer, batch.rows)
        writer.flush()
        self._reading.check()
        parking.settle(*batch)

    def _store(self, cursor: str | None) -> None:
        if cursor != self._memory.cursor and not self._is_cut:
            self._memory.cursor = cursor
            self._record.save(self._memory, settled=False)
