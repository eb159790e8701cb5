"""The public functions that only read. Each takes a feed's file, or its name."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streams.api.changes import SHOWN, Changes, field_names, html_table
from streams.core.errors import SettingsError
from streams.core.protocol.records import Op
from streams.core.rows.canonical import decode_exact
from streams.core.rows.policy import CompiledPolicy
from streams.core.source_memory import SourceMemory
from streams.delivery.subscribers.delta import Delta, public
from streams.feed.connections import Connections
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.monitor.watcher import Watcher, examine
from streams.queries.export import Export
from streams.queries.field_changes import shortened
from streams.queries.history import whole_history
from streams.queries.net_changes import net_changes
from streams.queries.page import as_stored, named_key, typed_filter, typed_time
from streams.queries.status import FeedStatus, feed_status
from streams.runtime.context import FeedContext
from streams.service.deadline import now_text
from streams.service.log import printable
from streams.store.audit import heads
from streams.store.audit import verify as chains
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch
from streams.store.tables import scopes

_SCOPES_ASKED = 8


def status(feed_file: str | Path, *, connections: Connections | None = None) -> FeedStatus:
    """The feed's health. A server that is down is one of its `findings`, and raises nothing."""
    with _context(feed_file, connections) as context:
        watcher = Watcher(context.feed, context.mode)
    return feed_status(examine([watcher], threading.Event())[0])


def verify(
    feed_file: str | Path,
    *,
    head_files: Iterable[str | Path] = (),
    public_key: str | Path | None = None,
    epoch: int | None = None,
    connections: Connections | None = None,
) -> chains.Verification:
    """Check the feed's ledger. The answer has `ok`, `entries` and `breaks`.

    head_files: earlier output of `streams ledger head`, which catches a cut or a rewrite.
    public_key: a file with the key whose signature each head must have.
    """
    files = [head_files] if isinstance(head_files, str | Path) else list(head_files)
    if public_key and not files:
        raise SettingsError("`public_key` checks a head's signature: pass `head_files` too")
    kept = [heads.read(Path(file), Path(public_key) if public_key else None) for file in files]
    with _context(feed_file, connections) as context:
        name = context.name
        return chains.verify(context.database, name, kept, epoch)


def history(
    feed_file: str | Path,
    *key: str | int | Mapping[str, str | int],
    scope: str = "",
    epoch: int | None = None,
    connections: Connections | None = None,
) -> list[Delta]:
    """One row's deltas, oldest first; none if the ledger does not know the key.

    key: each key field's value in order, or one mapping such as a delta's `key`.
    """
    parts = [str(part) for part in key]
    with _context(feed_file, connections) as context:
        feed, database, chosen = context.feed, context.database, context.epoch(epoch)
        if len(key) == 1 and isinstance(key[0], Mapping):
            parts = [str(key[0][name]) for name in chosen.key_fields if name in key[0]]
        fields = named_key(replace(feed, key=chosen.key_fields), scope, parts)
        named = as_stored(feed, dict(zip(fields, parts, strict=True)))
        return [public(item.delta) for item in whole_history(database, chosen, scope, named)]


class ExportedRows:
    """A feed's rows at one moment. Iterate to read a few at a time, or make a frame of them."""

    def __init__(self, export: Export, mode: Mode, sources: list[SourceMemory]) -> None:
        self.position = export.position.text
        """Pass it to `subscribe` as `start`, to get each change after these rows."""
        self._export = export
        self._mode = mode
        self._sources = sources

    def __len__(self) -> int:
        return len(self._export)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(decode_exact, self._texts())

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        from streams.api import frames

        return frames.table(list(self), self._sources).__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return "\n".join(map(printable, [f"{len(self):,} rows", *self._first()]))

    def _repr_html_(self) -> str:
        return html_table(f"{len(self):,} rows", [["row"], *([row] for row in self._first())])

    def _first(self) -> list[str]:
        shown = [shortened(text.decode()) for text in islice(self._texts(), SHOWN)]
        return shown + [f"and {len(self) - SHOWN:,} more"] * (len(self) > SHOWN)

    def _texts(self) -> Iterator[bytes]:
        with self._mode.open_database() as database:
            yield from self._export.rows(database)


def export(
    feed_file: str | Path,
    *,
    as_of: date | str | None = None,
    epoch: int | None = None,
    connections: Connections | None = None,
) -> ExportedRows:
    """Return the rows as they are, or were at `as_of`, with the `position` to subscribe from."""
    time = None if as_of is None else typed_time(_text(as_of), just_after=True)
    with _context(feed_file, connections) as context:
        chosen = context.epoch(epoch)
        rows = Export(context.database, chosen, time)
        return ExportedRows(rows, context.mode, _sources(context.database, chosen))


def changes(
    feed: str | Path,
    *,
    since: date | str,
    until: date | str | None = None,
    ops: Op | Iterable[Op] = (),
    fields: str | Iterable[str] = (),
    when: str | None = None,
    epoch: int | None = None,
    connections: Connections | None = None,
) -> Changes:
    """Return each key's net change between two times. A row that changed back is left out.

    since, until: a time or a date, or text such as "2026-03-01" or "2h". `until` is now by default.
        A date means the start of that day, in `until` too.
    ops, fields, when: only some of the changes, as for `subscribe`.
    """
    span = typed_filter(_text(since), None if until is None else _text(until), after_since=True)
    only = typed_filter(None, None, ops=field_names(ops), fields=field_names(fields), when=when)
    with _context(feed, connections) as context:
        chosen, mode, policy = context.epoch(epoch), context.mode, context.feed.policy
        every = list(net_changes(context.database, chosen, CompiledPolicy(policy), span))
        sources = _sources(context.database, chosen)
    as_of = typed_time(span.until or now_text(), just_after=True)
    touched = sum(change.op != "deleted" for change in every)

    def count_unchanged() -> int:
        with mode.open_database() as database:
            return len(Export(database, chosen, as_of)) - touched

    return Changes(filter(only.matches, every), count_unchanged, sources)


def _context(feed: str | Path, connections: Connections | None) -> FeedContext:
    return FeedContext(feed, choose_mode(connections))


def _text(time: date | str) -> str:
    return time.isoformat() if isinstance(time, date) else str(time)


def _sources(database: Database, epoch: Epoch) -> list[SourceMemory]:
    """Load what the source declared of its columns, in the scopes that were polled last."""
    polled = scopes.polled(database, epoch)
    latest = nlargest(_SCOPES_ASKED, polled, key=polled.__getitem__)
    memories = (scopes.ScopeRecord(database, epoch, scope).read() for scope in latest)
    return [memory.source for memory in memories if memory and memory.source]
