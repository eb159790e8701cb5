"""Removing a scope: one last, empty snapshot that is allowed to delete."""

import threading

from msgspec.structs import replace

from streams.connections import Connections
from streams.core.errors import SettingsError
from streams.core.summary import Summary
from streams.feed import Feed
from streams.ledger import epochs, open_database, scopes
from streams.sources import list_scopes
from streams.sources.items import Items, Reading
from streams.stages.pipeline import run_once
from streams.stages.poller import Orders


class _EmptySource:
    def read(self, reading: Reading) -> Items:
        yield from ()

    def close(self) -> None:
        """It holds nothing."""


def remove_scope(
    feed: Feed, scope: str, connections: Connections, stop: threading.Event
) -> Summary:
    if scope in list_scopes(feed):
        raise SettingsError(f"{feed.name} still lists {scope!r}: take it out of [scopes] first")
    with open_database(connections) as database:
        epoch = epochs.required(database, feed.name)
        if scope not in scopes.polled(database, epoch):
            raise SettingsError(f"{feed.name} has no scope {scope!r}: see `streams scope list`")
        bare = replace(feed, cursor=None, documents=None, schema=None)
        orders = Orders(allow_deletes=True)
        summary = run_once(bare, connections, orders, stop, source=_EmptySource(), scopes=[scope])
        if summary.complete and not summary.counts.deletes_held:
            scopes.ScopeRecord(database, epoch, scope).forget()
    return summary
