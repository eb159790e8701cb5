"""Removing a scope: one last, empty snapshot that is allowed to delete."""

import threading

from msgspec.structs import replace

from streams.core.errors import SettingsError
from streams.core.protocol.summary import Summary
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.runtime.pipeline import run_once
from streams.sources.formats.items import Source
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.scope_list import ScopeList
from streams.store.ledger import epochs
from streams.store.tables import scopes


def remove_scope(feed: Feed, scope: str, mode: Mode, stop: threading.Event) -> Summary:
    with mode.open_database() as database:
        if scope in ScopeList(feed, database).listed():
            raise SettingsError(f"{feed.name} still lists {scope!r}: take it out of [scopes] first")
        epoch = epochs.required(database, feed.name)
        if scope not in scopes.polled(database, epoch):
            raise SettingsError(f"{feed.name} has no scope {scope!r}: see `streams scope list`")
        bare = replace(feed, documents=None, schema=None)
        options = PollOptions(remove=True)
        summary = run_once(bare, mode, options, stop, source=Source(), scopes=[scope])
        if summary.complete and not summary.counts.deletes_held:
            scopes.ScopeRecord(database, epoch, scope).forget()
    return summary
