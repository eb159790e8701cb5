"""Removes one key's content from the sinks that can do so."""

from contextlib import closing
from typing import NamedTuple

from streams.core.errors import StreamsError, Unavailable
from streams.delivery.sinks.sink import SinkContext
from streams.delivery.sinks.sql.sink import KeysByEpoch, SqlSink
from streams.feed.sink_settings import SinkSettings, SqlSettings

PATIENCE_SECONDS = 10.0
"""For how long a target is tried. DuckDB is locked while the sink delivers the erasure's delete."""
_PAUSE_SECONDS = 0.5


class Left(NamedTuple):
    """Until when a sink's target may still hold the content."""

    until: str
    failed: bool = False


def erase_in_sinks(context: SinkContext, scope: str, keys: KeysByEpoch) -> dict[str, Left]:
    """Erase a key in each SQL sink's tables. Returns what is left, by sink.

    It is safe to repeat, and to call while the sinks run.
    """
    left = {settings.name: _erase(settings, context, scope, keys) for settings in context.feed.sink}
    return {name: it for name, it in left.items() if it}


def _erase(
    settings: SinkSettings, context: SinkContext, scope: str, keys: KeysByEpoch
) -> Left | None:
    if not isinstance(settings, SqlSettings):
        return Left("what it has delivered cannot be called back")
    cause = "it was stopped"
    for _ in context.deadline.within(PATIENCE_SECONDS).tries(_PAUSE_SECONDS):
        try:
            with closing(SqlSink(settings, context)) as sink:
                is_gone = sink.erase(scope, keys)
            return None if is_gone else Left("its database reuses the space of the deleted rows")
        except StreamsError as error:
            cause = str(error)
            if not isinstance(error, Unavailable):
                break
    return Left(f"its tables could not be changed: {cause}", failed=True)
