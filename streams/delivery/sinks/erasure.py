"""Removes one key's content from the sinks that can do so."""

from contextlib import closing, suppress
from typing import NamedTuple

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.erasure import Cover, Exclusion
from streams.delivery.sinks.sink import SinkContext
from streams.delivery.sinks.sql.sink import KeysByEpoch, SqlSink
from streams.feed.sink_settings import FilesSettings, SqlSettings
from streams.store import erasing
from streams.store.db.database import Database
from streams.store.ledger import epochs
from streams.store.tables import sink_states

TRYING_SECONDS = 10.0
"""For how long a target is tried. DuckDB is locked while the sink delivers the erasure's delete."""
_PAUSE_SECONDS = 0.5


class Left(NamedTuple):
    """Until when a sink's target may still hold the content."""

    until: str
    uncleared: bool = False
    """Whether it stays, in a place that we wrote, until a person acts."""
    failed: bool = False


def erase_in_sinks(
    context: SinkContext, database: Database, exclusion: Exclusion, covers: list[Cover]
) -> dict[str, Left]:
    """Erase a key in each SQL sink's tables. Returns what is left, by sink.

    It is safe to repeat, and to call while the sinks run.
    """
    feed = context.feed
    known = epochs.listed(database, feed.name)
    keys = {epoch.number: erasing.keys_in(database, epoch, exclusion) for epoch in known}
    unknown = Left("you erase it there: the feed file lacks it", uncleared=bool(covers))
    left = dict.fromkeys(sink_states.names(database, feed.name), unknown)
    for settings in feed.sink:
        has_run = left.pop(settings.name, None) is not None
        if isinstance(settings, SqlSettings):
            if in_tables := _erase(settings, context, exclusion.scope, keys, known):
                left[settings.name] = in_tables
            with suppress(SettingsError):  # which `_erase` has named
                for url in SqlSink(settings, context).earlier_databases(database):
                    until = "you erase it there: `url` no longer names that database"
                    left[f"{settings.name}, earlier at {url}"] = Left(until, bool(covers))
        elif isinstance(settings, FilesSettings):
            until = "you remove it from the files that were written before"
            left[settings.name] = Left(until, uncleared=has_run and bool(covers))
        elif not settings.sends_findings:
            left[settings.name] = Left("what it has delivered cannot be called back")
    return left


def _erase(
    settings: SqlSettings,
    context: SinkContext,
    scope: str,
    keys: KeysByEpoch,
    known: list[epochs.Epoch],
) -> Left | None:
    cause = "it was stopped"
    for _ in context.deadline.within(TRYING_SECONDS).tries(_PAUSE_SECONDS):
        try:
            with closing(SqlSink(settings, context)) as sink:
                is_gone = sink.erase(scope, keys, known)
            return None if is_gone else Left("its database reuses the space of the deleted rows")
        except StreamsError as error:
            cause = str(error)
            if not isinstance(error, Unavailable):
                break
    return Left(f"its tables could not be changed: {cause}", uncleared=True, failed=True)
