"""One read of one scope, from its begin marker to its end marker."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from streams.core.errors import PollFailed, SettingsError, Unavailable
from streams.core.guard import rules
from streams.core.protocol.messages import Begin, Ending, Forecast, Rows
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.instants import time_text
from streams.core.rows.policy import CompiledPolicy
from streams.core.rows.reshaping import folded
from streams.sources.formats.items import ReadRequest
from streams.stages.poller.batcher import RowBatcher
from streams.stages.poller.guard.breaker import DIFFER_SECONDS, HeldBack, draw_columns
from streams.stages.poller.guard.column_watch import ColumnWatch
from streams.stages.poller.kept_out import KeptOut, legal_holds
from streams.stages.poller.snapshot_log import PollWriter
from streams.stages.poller.transform import check_mask_key
from streams.store.ledger import decisions, findings
from streams.store.tables.reviews import ScopeReviews
from streams.store.tables.scopes import COLUMNS_CHANGED, Memory, ScopeRecord

if TYPE_CHECKING:
    from streams.stages.poller.poller import Poller

REASON_CHARS_MAX = 2000
_DAY_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class PollOptions:
    """What the user asks of a poll."""

    allow_deletes: bool = False
    only_warns: bool = False
    """For a dry run: note what would hold the poll back, and show its rows all the same."""
    rewind: bool = False
    """Read a cursor feed from its start, and ask for no 304."""
    progress: Callable[[int], None] | None = None
    """Told of each batch's number of rows."""
    at: str | None = None
    """A past time to poll as of, in our own spelling."""
    reason: str = ""
    """Why that is done, or why deletes are allowed, for the ledger."""
    remove: bool = False
    """Read nothing, and delete all the scope's rows."""
    erase: bytes | None = None
    """Read nothing, and delete this key with a delta that holds none of its row."""


@dataclass(kw_only=True)
class Polled:
    """What the poller knows of a poll. Only the differ's reports say what changed."""

    poll_id: str
    scope: str
    outcome: Ending = "finished"
    rows: int = 0
    invalid: int = 0
    unchanged: int = 0
    """How many rows were left unread, in a file whose bytes had not changed."""
    reason: str | None = None
    """Why it failed, or why known keys that it lacks may not be deleted."""
    note: str | None = None
    """What was let pass: a change of columns in the past, or what would hold a dry run back."""


class Poll:
    """Opens the poll, has `_read` send its rows, and ends it."""

    def __init__(self, poller: "Poller", scope: str, options: PollOptions) -> None:
        feed = poller.feed
        self._poller = poller
        self._feed = feed
        self._options = options
        self._polled = Polled(poll_id=uuid.uuid4().hex, scope=scope)
        now = datetime.now(UTC)
        as_of = datetime.fromisoformat(options.at) if options.at else now
        window = None if options.remove else feed.window
        self._reading = ReadRequest(
            scope,
            time.monotonic() + feed.limits.poll_time,
            stop=poller.stop,
            days=window.days(as_of) if window else {},
        )
        self._no_holds: PollFailed | None = None
        self._kept_out = KeptOut(poller.database, poller.epoch, scope)
        self._kept_out.read_erased()
        try:
            self._kept_out.keys.update(legal_holds(feed, poller.database, self._reading))
        except PollFailed as error:  # the poll is opened all the same, so that it is reported
            self._no_holds = error
        self._held = self._kept_out.keys
        self._begin = Begin(
            feed=feed.name,
            epoch=poller.epoch.number,
            key_fields=list(feed.key),
            poll_id=self._polled.poll_id,
            scope=scope,
            polled_at=time_text(as_of),
            time_allowed_ms=round(feed.limits.poll_time * 1000),
            policy=CompiledPolicy(feed.policy).text,
            row_bytes=feed.limits.row_bytes,
            cursor=feed.cursor is not None and not options.remove,
            held=sorted(self._held),
            window=window.at(as_of) if window else None,
            backfilled_at=time_text(now) if options.at else None,
        )
        self._record = ScopeRecord(poller.database, poller.epoch, scope)
        remembered = self._record.claim(self._begin.poll_id, self._begin.polled_at)
        poller.began_at[scope] = self._begin.polled_at
        self._is_first = remembered is None
        self._memory = remembered or Memory()
        self._memory.emptied_by = None
        self._stored_types = dict(self._memory.source.types)
        self._reviews = ScopeReviews(poller.database, poller.epoch, scope)
        self._name_hidden_fields()
        self._is_partial = False
        self._forecast: Forecast | None = None
        self._reading = replace(
            self._reading, spellings=self._memory.spellings, memory=self._memory.source
        )
        self._batcher = RowBatcher(
            feed,
            self._reading,
            self._begin.poll_id,
            self._kept_out,
            poller.validator,
            poller.documents,
            hashes=poller.snapshot_log.takes_fingerprints,
        )

    def run(self) -> Polled:
        polled, wrong_settings = self._polled, None
        with self._poller.snapshot_log.open(self._begin) as writer:
            # An erasure that this misses comes after our begin marker, where the differ sees it.
            self._kept_out.read_erased()
            try:
                if self._no_holds:
                    raise self._no_holds
                if not self._options.remove:
                    check_mask_key(self._poller.database, self._feed)
                withheld = self._read(writer)
            except (PollFailed, SettingsError) as error:
                polled.outcome = "failed"
                polled.reason = withheld = str(error)[:REASON_CHARS_MAX]
                wrong_settings = error if isinstance(error, SettingsError) else None
            if polled.outcome == "finished":
                self._memory.source.upgraded, self._memory.source.was_read = False, True
            deletes_allowed = polled.outcome == "finished" and not (withheld or self._is_partial)
            if deletes_allowed or self._memory.masked is None:
                self._memory.masked = self._masked
            writer.end(polled.outcome, deletes_allowed, withheld, polled.unchanged, self._forecast)
        try:
            self._record.save(self._memory, settled=True)
        except PollFailed as error:
            polled.reason = polled.reason or str(error)
        if self._poller.documents and (altered := self._poller.documents.take_finding()):
            findings.store(self._poller.database, self._feed.name, altered, seconds=_DAY_SECONDS)
        if wrong_settings:
            raise wrong_settings
        return polled

    def _read(self, writer: PollWriter) -> str | None:
        """Send the rows, and say why deletes are withheld, if they are."""
        raise NotImplementedError

    def _name_hidden_fields(self) -> None:
        """Tell the differ what to keep out of `before`. A new mask's stored values are all raw."""
        transform, earlier = self._feed.transform, self._memory.masked
        dropped = list(map(folded, transform.drop if transform else ()))
        self._masked = list(map(folded, transform.mask if transform else ()))
        self._reading.unmatched.update(dropped, self._masked)
        dropped += [path for path in self._masked if earlier is not None and path not in earlier]
        self._begin = msgspec.structs.replace(self._begin, dropped=dropped, masked=self._masked)

    def _column_watch(self, writer: PollWriter, *, expects: bool) -> ColumnWatch:
        is_needed = expects or self._reading.unmatched
        if is_needed and self._memory.source.upgraded and not self._memory.columns:
            draw_columns(self._feed, self._begin, self._memory, writer)
        return ColumnWatch(self._feed, self._begin.scope, self._memory, expects=expects)

    def _deltas_of(self, writer: PollWriter, rows: Rows) -> list[DeltaRecord] | None:
        """Give the deltas that some rows would make, or None if the differ cannot be asked."""
        deltas: list[DeltaRecord] = []
        wait = self._reading.as_deadline.within(DIFFER_SECONDS)
        try:
            with writer.dry_run(lambda step: deltas.extend(step.deltas), wait) as dry:
                dry.send(rows)
        except Unavailable:
            return None
        return deltas

    def _is_held_back(self, held: HeldBack | None) -> bool:
        """Carry out the breaker's verdict."""
        if held is None:
            return False
        reason = held.review.reason[:REASON_CHARS_MAX]
        if self._options.only_warns and held.review.rule != rules.unhidden_field.__name__:
            self._polled.note = f"it would be held back: {reason}"
            return False
        self._reviews.store(held.review, held.deletes, held.marks)
        self._reviews.settle(changes=held.review)
        self._polled.outcome, self._polled.reason = "held_back", reason
        return True

    def _accept_columns(self, watch: ColumnWatch, *, is_whole: bool) -> None:
        begin = self._begin
        if changes := watch.accept(begin.polled_at, is_whole=is_whole):
            poll = {"epoch": begin.epoch, "poll_id": begin.poll_id, "polled_at": begin.polled_at}
            detail, database = poll | msgspec.to_builtins(changes), self._poller.database
            decisions.record(database, begin.feed, COLUMNS_CHANGED, detail, subject=begin.scope)
            if self._options.at:
                self._polled.note = f"the columns changed: {changes}"

    def _send(self, writer: PollWriter, rows: Rows) -> None:
        if rows.keys:
            if (types := self._memory.source.types) != self._stored_types:
                self._record.save_types(types)  # a sink may make its columns before the poll ends
                self._stored_types = dict(types)
            writer.send(rows)
            self._polled.rows += len(rows.keys)
            self._polled.invalid += sum(mark.kind == "invalid" for mark in rows.stamps.values())
            if self._options.progress:
                self._options.progress(len(rows.keys))


class RemovalPoll(Poll):
    """Reads nothing, so that all the scope's rows are deleted."""

    def _read(self, writer: PollWriter) -> str | None:
        self._memory = Memory(emptied_by=self._polled.poll_id)
        self._reviews.settle(deletes=None, changes=None)
        return None
