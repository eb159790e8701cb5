"""The poller: one read of one scope, from its begin marker to its end marker."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.instants import stamp
from streams.core.messages import Begin, Ending, Rows
from streams.core.policy import Comparer
from streams.core.records import identity
from streams.feed import Feed
from streams.ledger import holds
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch
from streams.ledger.scopes import Memory, ScopeRecord
from streams.sources import Source, open_documents, open_validator
from streams.sources.items import (
    Contradiction,
    Items,
    NotModified,
    PageEnd,
    Reading,
    Unreadable,
    Validators,
)
from streams.stages.cursor_poll import Bookmark, Parking
from streams.stages.outlet import Outlet, Passage
from streams.stages.screen import Screen
from streams.stages.snapshot_poll import Guard, drawn_sample, review

_REASON_CHARS_MAX = 2000


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What the user asks of a poll."""

    allow_deletes: bool = False
    rewind: bool = False
    """Read a cursor feed from its start, and ask for no 304."""
    progress: Callable[[int], None] | None = None
    """Told of each batch's number of rows."""


@dataclass(kw_only=True)
class Polled:
    """What the poller knows of a poll. Only the differ's reports say what changed."""

    poll_id: str
    scope: str
    outcome: Ending = "finished"
    rows: int = 0
    invalid: int = 0
    reason: str | None = None
    """Why it failed, or why known keys that it lacks may not be deleted."""


class Batch(NamedTuple):
    rows: Rows
    deferred: dict[int, bytes]


Event = Batch | PageEnd | Contradiction | Validators | NotModified


def screened(items: Items, screen: Screen) -> Iterator[Event]:
    """A source's items with its rows in batches. Rows read before a failure still come out."""
    failure = None
    try:
        with closing(items):
            while (item := screen.absorb(items)) is not None:
                if isinstance(item, str):
                    yield Batch(*screen.take())
                    continue
                if type(item) is bytes:
                    try:
                        if screen.add(item):
                            yield Batch(*screen.take())
                        continue
                    except BadRow as error:
                        item = items.throw(error)
                if isinstance(item, Unreadable):
                    if screen.add_unreadable(item):
                        yield Batch(*screen.take())
                elif not isinstance(item, bytes):
                    yield Batch(*screen.take())
                    yield item
    except PollFailed as error:
        failure = error
    yield Batch(*screen.take())
    if failure:
        raise failure


class Poller:
    """Several threads may poll at once, each a scope whose lease it holds."""

    def __init__(
        self,
        feed: Feed,
        source: Source,
        epoch: Epoch,
        database: Database,
        outlet: Outlet,
        stop: threading.Event,
    ) -> None:
        self.feed = feed
        self.source = source
        self.epoch = epoch
        self.database = database
        self.outlet = outlet
        self.stop = stop
        self.began_at: dict[str, str] = {}
        """When our last poll of each scope began."""
        self.validator = open_validator(feed)
        self.documents = open_documents(feed, source)

    def poll(self, scope: str, orders: Orders) -> Polled:
        """A source's failure is an outcome. Ours raises, and leaves the poll without an end."""
        return (_CursorPoll if self.feed.cursor else _SnapshotPoll)(self, scope, orders).run()


class _Poll:
    def __init__(self, poller: Poller, scope: str, orders: Orders) -> None:
        feed = poller.feed
        self._poller = poller
        self._feed = feed
        self._orders = orders
        self._polled = Polled(poll_id=uuid.uuid4().hex, scope=scope)
        self._reading = Reading(scope, time.monotonic() + feed.limits.poll_time, stop=poller.stop)
        self._held = holds.in_force(holds.events(poller.database, feed.name, scope))
        self._begin = Begin(
            feed=feed.name,
            epoch=poller.epoch.number,
            key_fields=list(feed.key),
            poll_id=self._polled.poll_id,
            scope=scope,
            polled_at=stamp(datetime.now(UTC)),
            time_allowed_ms=round(feed.limits.poll_time * 1000),
            policy=Comparer(feed.policy).text,
            row_bytes=feed.limits.row_bytes,
            cursor=feed.cursor is not None,
            held=sorted(self._held),
        )
        self._record = ScopeRecord(poller.database, poller.epoch, scope)
        remembered = self._record.claim(self._begin.poll_id, self._begin.polled_at)
        poller.began_at[scope] = self._begin.polled_at
        self._is_first = remembered is None
        self._memory = remembered or Memory()
        self._screen = Screen(
            feed, self._reading, self._begin.poll_id, self._held, poller.validator, poller.documents
        )

    def run(self) -> Polled:
        polled, wrong_settings = self._polled, None
        with self._poller.outlet.open(self._begin) as passage:
            try:
                withheld = self._read(passage)
            except (PollFailed, SettingsError) as error:
                polled.outcome = "failed"
                polled.reason = withheld = str(error)[:_REASON_CHARS_MAX]
                wrong_settings = error if isinstance(error, SettingsError) else None
            passage.end(polled.outcome, polled.outcome == "finished" and not withheld, withheld)
        try:
            self._record.save(self._memory, settled=True)
        except PollFailed as error:
            polled.reason = polled.reason or str(error)
        if wrong_settings:
            raise wrong_settings
        return polled

    def _read(self, passage: Passage) -> str | None:
        """Send the rows, and say why deletes are withheld, if they are."""
        raise NotImplementedError

    def _send(self, passage: Passage, rows: Rows) -> None:
        if rows.keys:
            passage.send(rows)
            self._polled.rows += len(rows.keys)
            self._polled.invalid += sum(mark.kind == "invalid" for mark in rows.stamps.values())
            if self._orders.progress:
                self._orders.progress(len(rows.keys))


class _SnapshotPoll(_Poll):
    def _read(self, passage: Passage) -> str | None:
        memory, orders = self._memory, self._orders
        circumstances = self._circumstances()
        settled = review(self._poller.database, memory) and memory.validators_under == circumstances
        validators = memory.validators if settled and not orders.rewind else {}
        memory.validators = {}
        if memory.baseline.sample is None and not (self._is_first or orders.allow_deletes):
            memory.baseline = memory.baseline.with_sample(drawn_sample(self._feed.name, passage))
        guard = Guard(memory, self._held, paged=bool(getattr(self._feed.source, "paging", None)))
        try:
            validators = self._read_rows(passage, guard, validators)
        except (PollFailed, SettingsError):
            guard.fail()
            raise
        memory.validators, memory.validators_under = validators, circumstances
        if self._polled.outcome == "not_modified":
            return None
        memory.last_finished = self._polled.poll_id
        doubt = guard.judge(self._feed.deletes, allow_deletes=orders.allow_deletes)
        if doubt and guard.census.lacks_known_keys:
            self._polled.reason = doubt.reason
        return doubt.reason if doubt else None

    def _read_rows(self, passage: Passage, guard: Guard, sent: dict[str, str]) -> dict[str, str]:
        """Gives the validators for the next poll."""
        validators, retry = {}, False
        items = self._poller.source.read(replace(self._reading, validators=sent))
        for event in screened(items, self._screen):
            if isinstance(event, Batch):
                guard.watch(event.rows)
                self._send(passage, event.rows)
                retry = retry or any(event.rows.stamps[i].kind != "held" for i in event.deferred)
            elif isinstance(event, PageEnd):
                guard.turn_page()
            elif isinstance(event, Contradiction):
                guard.note(event)
            elif isinstance(event, Validators):
                validators = event.values
            else:
                self._polled.outcome, validators = "not_modified", sent
            self._reading.check()
        return {} if retry or guard.census.contradiction else validators

    def _circumstances(self) -> str:
        """What could make the same answer from the source give other deltas."""
        feed, validator = self._feed, self._poller.validator
        settings = (feed.source, feed.documents, feed.limits.row_bytes, self._begin.held)
        plain = msgspec.to_builtins(settings, enc_hook=float)
        return identity(plain, self._begin.policy, validator and validator.digest)


class _CursorPoll(_Poll):
    def _read(self, passage: Passage) -> str | None:
        date_order = self._feed.policy.date_order
        first = self._feed.cursor.start if self._feed.cursor else None
        start = first if self._orders.rewind else self._memory.cursor or first
        self._memory = Memory(cursor=start)
        parking, bookmark = Parking(self._record, date_order), Bookmark(start, date_order)
        parked = (row for row in parking.due(self._screen, self._held))
        for event in screened(parked, self._screen):
            if isinstance(event, Batch):
                self._deliver(passage, parking, event)
        items = self._poller.source.read(replace(self._reading, cursor=start))
        for event in screened(items, self._screen):
            if isinstance(event, Batch):
                self._deliver(passage, parking, event)
                bookmark.watch(event.rows)
            # Past its time, the differ may have closed the poll: the cursor must then stay.
            self._reading.check()
            token = event.cursor if isinstance(event, PageEnd) else None
            if isinstance(event, PageEnd) or not bookmark.ascending:
                self._store(bookmark.cursor(token))
        self._store(bookmark.cursor(finished=True))
        return None

    def _deliver(self, passage: Passage, parking: Parking, batch: Batch) -> None:
        self._send(passage, batch.rows)
        passage.flush()
        self._reading.check()
        parking.settle(*batch)

    def _store(self, cursor: str | None) -> None:
        if cursor != self._memory.cursor:
            self._memory.cursor = cursor
            self._record.save(self._memory, settled=False)
