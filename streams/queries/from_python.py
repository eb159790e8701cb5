"""`streams.status`, `streams.verify`, `streams.history` and `streams.export`."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streams.core.errors import SettingsError
from streams.core.rows.canonical import decode_exact
from streams.delivery.subscribers.delta import Delta, public
from streams.feed.connections import Connections
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.monitor.watcher import Watcher, examine
from streams.queries.export import Export
from streams.queries.history import whole_history
from streams.queries.page import as_stored, named_key, typed_time
from streams.queries.status import FeedStatus, feed_status
from streams.store.audit import heads
from streams.store.audit import verify as chains
from streams.store.ledger import epochs


def status(feed_file: str | Path, *, connections: Connections | None = None) -> FeedStatus:
    """The feed's health. A server that is down is one of its `findings`, and raises nothing."""
    watcher = Watcher(load_feed(feed_file), choose_mode(connections))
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
    name = load_feed(feed_file).name
    with choose_mode(connections).open_database() as database:
        return chains.verify(database, name, kept, epoch)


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
    feed, parts = load_feed(feed_file), [str(part) for part in key]
    with choose_mode(connections).open_database() as database:
        chosen = epochs.required(database, feed.name, epoch)
        if len(key) == 1 and isinstance(key[0], Mapping):
            parts = [str(key[0][name]) for name in chosen.key_fields if name in key[0]]
        fields = named_key(replace(feed, key=chosen.key_fields), scope, parts)
        named = as_stored(feed, dict(zip(fields, parts, strict=True)))
        return [public(item.delta) for item in whole_history(database, chosen, scope, named)]


class ExportedRows:
    """A feed's rows at one moment. Iterating reads them from the ledger, a few at a time."""

    def __init__(self, export: Export, mode: Mode) -> None:
        self.position = export.position.text
        """Pass it to `subscribe` as `start`, to get each change after these rows."""
        self._export = export
        self._mode = mode

    def __len__(self) -> int:
        return len(self._export)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._mode.open_database() as database:
            yield from map(decode_exact, self._export.rows(database))


def export(
    feed_file: str | Path,
    *,
    as_of: datetime | str | None = None,
    epoch: int | None = None,
    connections: Connections | None = None,
) -> ExportedRows:
    """The rows as they are, or were at `as_of`, with the `position` to subscribe from."""
    name, mode = load_feed(feed_file).name, choose_mode(connections)
    text = as_of.isoformat() if isinstance(as_of, datetime) else as_of
    time = None if text is None else typed_time(text, just_after=True)
    with mode.open_database() as database:
        return ExportedRows(Export(database, epochs.required(database, name, epoch), time), mode)
