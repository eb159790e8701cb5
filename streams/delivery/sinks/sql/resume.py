"""Where a SQL sink goes on when it connects, and what it first does to its tables."""

from streams.core.errors import SettingsError
from streams.core.protocol.position import SinkPosition
from streams.core.rows.canonical import SCOPE_FIELD
from streams.delivery.sinks.sql.dialect import Dialect
from streams.delivery.sinks.sql.tables import KEY_TYPES, Layout, Tables
from streams.feed.file import Feed
from streams.feed.sink_settings import ColumnType, SqlSettings
from streams.store.db.database import Database
from streams.store.ledger import epochs
from streams.store.ledger.epochs import Epoch
from streams.store.tables import sink_states


class Resumption:
    """The tables are loaded afresh whenever they cannot be trusted to match their position."""

    def __init__(
        self, target: Dialect, tables: Tables, feed: Feed, settings: SqlSettings, epoch: Epoch
    ) -> None:
        self._target = target
        self._tables = tables
        self._settings = settings
        self._epoch = epoch
        self._inherits = any(epoch.inherited or [])
        self._key = [*([SCOPE_FIELD] if feed.scopes else []), *epoch.key_fields]

    def layout(self, ledger: Database, noted: SinkPosition) -> Layout:
        """Return the layout, stored and made, with the position to go on from."""
        target, tables, history = self._target, self._tables, self._settings.history_table
        stored = tables.load()
        layout, is_new = stored or self._first_layout(noted), stored is None
        if layout.feed != self._epoch.feed:
            raise SettingsError(f"the table {tables.name} belongs to the feed {layout.feed}")
        if history and history != layout.history_table:
            tables.refuse_foreign(history)
        was = layout.position
        if self._inherits and sink_states.is_at_start(ledger, self._epoch, was):
            layout.position = was = noted.restarted()
        position = noted.corrected_by(was)
        retyped = self._changed_types(layout)
        intact = (
            not retyped
            and layout.key == self._key
            and (
                all(target.exists(name) for name in (tables.name, history) if name)
                or (self._inherits and not layout.columns and not is_new)
            )
            and position is not None
            and sink_states.is_in_ledger(ledger, self._epoch, position)
        )
        if intact and position == was and history == layout.history_table:
            tables.make(layout)
            return layout
        if self._inherits:  # its rows cannot be loaded from this epoch alone
            layout.position = sink_states.first_of_lineage(ledger, self._epoch)
            return layout
        layout.history_table = history
        layout.position = position if position and intact else noted.restarted()
        self._check_retyping(layout, retyped)
        with target.transaction():
            self._take_back(ledger, layout, was)
            tables.save(layout)
        with target.transaction():
            self._reshape(layout, retyped)
            tables.save(layout)
        with target.transaction():
            tables.make(layout)
        return layout

    def _first_layout(self, noted: SinkPosition) -> Layout:
        self._tables.refuse_foreign(self._tables.name)
        return Layout(feed=self._epoch.feed, position=noted.restarted(), key=self._key)

    def _changed_types(self, layout: Layout) -> dict[str, ColumnType]:
        wanted: dict[str, ColumnType] = {
            field: "text"
            for field in self._key
            if field in layout.columns and layout.columns[field].type not in KEY_TYPES
        }
        wanted |= self._settings.types
        return {
            field: kind
            for field, kind in wanted.items()
            if field in layout.columns and layout.columns[field].type != kind
        }

    def _check_retyping(self, layout: Layout, retyped: dict[str, ColumnType]) -> None:
        """Only this epoch is loaded again, so earlier ones must keep their values by a cast."""
        history, target = layout.history_table, self._target
        lossy = [field for field, kind in retyped.items() if not _casts(layout, field, kind)]
        if lossy and history and target.exists(history):
            sql = f"SELECT 1 FROM {target.table(history)} WHERE _epoch < {target.mark} LIMIT 1"
            if target.execute(sql, self._epoch.number).fetchall():
                raise SettingsError(
                    f"`types`: {lossy[0]!r} has values of earlier epochs in {history}, so it can "
                    "only become text. Or name a new `history_table`"
                )

    def _take_back(self, ledger: Database, layout: Layout, was: SinkPosition) -> None:
        """Remove what lies beyond the position, and end the versions of earlier epochs."""
        target, tables, history, at = self._target, self._tables, layout.history_table, self._epoch
        if not any(layout.position.seqs):
            tables.delete(tables.name)
        if not (history and target.exists(history)):
            return
        known = {epoch.began_at for epoch in epochs.listed(ledger, at.feed)}
        if was.began_at not in known and was.epoch >= at.number:
            raise SettingsError(
                f"{history} holds the history of another ledger, which loading this one would "
                "replace: name a new `history_table`, or drop it"
            )
        tables.delete(history, "_epoch > ?", at.number)
        for partition, seq in enumerate(layout.position.seqs):
            beyond = "_epoch = ? AND _partition = ? AND _seq > ?"
            tables.delete(history, beyond, at.number, partition, seq)
        target.execute(
            f"UPDATE {target.table(history)} SET valid_to = {target.mark} "
            f"WHERE valid_to IS NULL AND _epoch < {target.mark}",
            *(target.timestamp(at.began_at), at.number),
        )

    def _reshape(self, layout: Layout, retyped: dict[str, ColumnType]) -> None:
        if layout.key != self._key or retyped.keys() & self._key:
            self._tables.drop()
            layout.key = self._key
        for field, kind in retyped.items():
            self._tables.retype(layout, field, kind, keep=_casts(layout, field, kind))


def _casts(layout: Layout, field: str, kind: ColumnType) -> bool:
    old = layout.columns[field].type
    return kind == "text" or (old, kind) == ("integer", "decimal") or old is None
