"""The types of source. Each is imported only by the feeds that use it."""

from pkgutil import resolve_name

from streams.core.errors import SettingsError
from streams.feed.file import Feed
from streams.sources.formats.items import Source
from streams.sources.scopes import check_scoped

# By the `type` under [source]. Each class takes the feed and its table in feed/source_settings.py.
_READERS = {
    "file": "file:FileReader",
    "http": "http:HttpReader",
    "sql": "sql:SqlReader",
    "python": "python:PythonReader",
    "command": "command:CommandReader",
    "kafka": "kafka:KafkaReader",
}


def open_source(feed: Feed) -> Source:
    """Make a feed's source, and check its settings. Nothing is read yet."""
    if feed.source is None:
        raise SettingsError(
            f"{feed.path}: `source` is missing: add a [source] table, or hand this feed its rows "
            "with `streams.push`"
        )
    check_scoped(feed)
    reader = _READERS[str(feed.source.__struct_config__.tag)]
    source: Source = resolve_name(f"streams.sources.{reader}")(feed, feed.source)
    return source
