"""Where a SQL sink goes on, and how it loads its tables again without a reader seeing less.

Tables that cannot be trusted to match their position stay as they are, while drafts are loaded
beside them. One transaction then puts the drafts' rows in their place.
"""

import time
from contextlib import ExitStack

from msgspec.structs import replace

from streams.core.errors import SettingsError
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import identity
from streams.core.rows.canonical import SCOPE_FIELD
from streams.delivery.sinks.sink import SinkContext, require_every_row
from streams.delivery.sinks.sql.dialect import Dialect
from streams.delivery.sinks.sql.tables import KEY_TYPES, Column, Layout, Tables
from streams.feed.sink_settings import SqlSettings
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import epochs, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import sink_states

_SECONDS_BETWEEN_COUNTS = 200
"""For each second that the last count took, so that a large table is counted seldom."""


class RowCounter:
    """The cheap check: whether the tables have as many rows as the sink has put there."""

    def __init__(self) -> None:
        self._due_at = 0.0

    def agrees(self, tables: Tables, layout: Layout, *, now: bool = False) -> bool:
        began = time.monotonic()
        if layout.rows is None or not (now or began >= self._due_at):
            return True
        if tables.counts(layout) != (layout.rows, layout.versions):
            self._due_at = 0
            return False
        self._due_at = began + _SECONDS_BETWEEN_COUNTS * (time.monotonic() - began)
        return True


class Reload:
    """The sink's tables and their drafts, for one spell of work in one epoch."""

    def __init__(
        self,
        target: Dialect,
        settings: SqlSettings,
        context: SinkContext,
        ledger: Database,
        epoch: Epoch,
    ) -> None:
        self._target = target
        self._settings = settings
        self._context = context
        self._ledger = ledger
        self._epoch = epoch
        self._line = lineage.of(ledger, epochs.required(ledger, epoch.feed))
        self._key = [*([SCOPE_FIELD] if context.feed.scopes else []), *epoch.key_fields]
        self._history = history = settings.history_table
        self._draft_history = history and _draft_name(settings.table, history)
        self.tables = Tables(target, settings.table)
        self.drafts = Tables(target, _draft_name(settings.table, settings.table))

    def resume(self, noted: SinkPosition, counter: RowCounter) -> tuple[Tables, Layout]:
        """Return the tables to write to, and their layout, with the position to go on from."""
        tables, drafts, history = self.tables, self.drafts, self._history
        start = sink_states.first_of_lineage(self._ledger, self._epoch, noted.moves)
        stored, draft = tables.claim(self._epoch.feed), drafts.load()
        layout = stored or Layout(feed=self._epoch.feed, position=start, key=self._key)
        is_drafted = draft is not None and draft.history_table == self._draft_history
        if history and history != layout.history_table and not is_drafted:
            tables.refuse_foreign(history)
        if layout.history_table and not history:
            layout.use_history(None)
        goes_on = stored and self._goes_on(tables, layout, history, noted)
        if goes_on and counter.agrees(tables, layout, now=draft is not None):
            drafts.discard(draft)
            return tables, layout
        if not any(self._target.exists(name) for name in (tables.name, history) if name):
            drafts.discard(draft)  # there is nothing to keep showing
            layout.use_history(history)
            return tables, self._begin(tables, layout, start)
        if draft and self._goes_on(drafts, draft, self._draft_history, noted):
            return drafts, draft
        self._check_history(layout)
        drafts.discard(draft)
        log.info("sink.reloading", feed=self._epoch.feed, sink=self._settings.name)
        draft = replace(layout, history_table=self._draft_history, former_histories=[])
        return drafts, self._begin(drafts, draft, start)

    def finish(self, position: SinkPosition) -> Layout | None:
        """Put the drafts' rows in the tables, if they are complete. Returns the new layout."""
        old = self.tables.load()
        if old and self._is_in_ledger(old.position):
            is_complete = self._epoch == self._line[-1]
        else:  # a ledger that was restored may be behind the tables
            since = old.polled_at if old and self._epoch_of(old.position) else ""
            given = self._context, self._ledger, self._epoch, position, since
            is_complete = require_every_row(*given)
        if not is_complete:
            return None
        with self._target.transaction():
            old, draft = self.tables.load(locking=True), self.drafts.load(locking=True)
            if not (old and draft):
                raise SettingsError(f"the record of {self.tables.name} was removed during a load")
            new = replace(old, position=position, key=draft.key, columns=draft.columns)
            new.use_history(self._history)
            new.polled_at = draft.polled_at
            self._copy(old, draft, new)
            new.rows, new.versions = self.tables.counts(new)
            self.tables.save(new)
        self.drafts.discard(draft)
        return new

    def _goes_on(
        self, tables: Tables, layout: Layout, history: str | None, noted: SinkPosition
    ) -> bool:
        """Whether the tables match their position. If so, it passes the epochs that are done."""
        at, epoch = layout.position, self._epoch_of(layout.position)
        if not (
            epoch
            and at.moves == noted.moves
            and not any(map(int.__lt__, at.seqs, at.replay_to or ()))
            and (layout.key, layout.history_table) == (self._key, history)
            and self._wanted_columns(layout) == layout.columns
            and self._is_in_ledger(at)
            and tables.are_made(layout)
        ):
            return False
        for later in self._line[self._line.index(epoch) + 1 :]:
            if later.number > self._epoch.number or sink_states.has_work(self._ledger, epoch, at):
                break
            epoch, at = later, sink_states.first_position(later, moves=at.moves)
        layout.position = at
        return True

    def _epoch_of(self, position: SinkPosition) -> Epoch | None:
        named = position.epoch, position.began_at
        return next((one for one in self._line if (one.number, one.began_at) == named), None)

    def _is_in_ledger(self, position: SinkPosition) -> bool:
        epoch = self._epoch_of(position)
        return epoch is not None and sink_states.is_in_ledger(self._ledger, epoch, position)

    def _wanted_columns(self, layout: Layout) -> dict[str, Column]:
        """Return a layout's columns under the present settings and key."""
        wanted = {}
        for field, column in layout.columns.items():
            kind = self._settings.types.get(field)
            if not kind and field in self._key and column.type not in KEY_TYPES:
                kind = "text"
            wanted[field] = Column(column.name, kind) if kind else replace(column)
        return wanted

    def _begin(self, tables: Tables, like: Layout, start: SinkPosition) -> Layout:
        """Make empty tables with the columns of an earlier layout."""
        layout = replace(like, position=start, key=self._key, columns=self._wanted_columns(like))
        layout.rows, layout.versions, layout.polled_at = 0, 0, ""
        with self._target.transaction():
            tables.save(layout)
            tables.make(layout)
        return layout

    def _check_history(self, layout: Layout) -> None:
        """Refuse a load that would cost the history what the ledger cannot give again."""
        history, target, first = self._history, self._target, self._line[0].number
        if not (history and history == layout.history_table and target.exists(history)):
            return
        known = {epoch.began_at for epoch in epochs.listed(self._ledger, self._epoch.feed)}
        if layout.position.began_at not in known and layout.position.epoch >= first:
            raise SettingsError(
                f"{history} holds the history of another ledger, which loading this one would "
                "replace: name a new `history_table`, or drop it"
            )
        wanted = self._wanted_columns(layout)
        lossy = [field for field, old in layout.columns.items() if not old.casts_to(wanted[field])]
        sql = f"SELECT 1 FROM {target.table(history)} WHERE _epoch < {target.mark} LIMIT 1"
        if lossy and target.execute(sql, first).fetchall():
            raise SettingsError(
                f"`types`: {lossy[0]!r} has values of earlier epochs in {history}, so it can "
                "only become text. Or name a new `history_table`"
            )

    def _copy(self, old: Layout, draft: Layout, new: Layout) -> None:
        """Give the tables the drafts' shape and rows. Views, indexes and grants stay."""
        target, tables, history = self._target, self.tables, self._history
        retyped = {
            field: new.columns[field]
            for field, column in old.columns.items()
            if column.stored != new.columns[field].stored
        }
        rekeyed = (old.key != new.key or retyped.keys() & new.key) and target.exists(tables.name)
        with ExitStack() as stack:
            if rekeyed:
                stack.enter_context(target.dependents_aside(tables.name, None))
                target.replace(tables.name, self.drafts.name if draft.has_key else None)
            names = [None if rekeyed else tables.name, history]
            stack.enter_context(tables.retyping(old, retyped, *names))
            tables.make(new)
            if not rekeyed:
                tables.delete(tables.name)
                tables.copy(self.drafts.name, tables.name, new.table_columns())
            if history and target.exists(history):
                first = self._line[0]
                tables.delete(history, "_epoch >= ?", first.number)
                sql = f"UPDATE {target.table(history)} SET valid_to = {target.mark}"
                target.execute(f"{sql} WHERE valid_to IS NULL", target.timestamp(first.began_at))
                tables.copy(draft.history_table or "", history, new.history_columns())


def _draft_name(beside: str, of: str) -> str:
    schema, dot, _ = beside.rpartition(".")
    return f"{schema}{dot}streams_draft_{identity(of)[:16]}"
