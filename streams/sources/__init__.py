"""Where rows come from. Each kind of source is imported only by the feeds that use it."""

from streams.feed import Feed
from streams.source_settings import FileSource, HttpSource, SqlSource
from streams.sources.documents import Documents, open_documents
from streams.sources.items import Source
from streams.sources.scopes import check_scoped, list_scopes
from streams.sources.store import Stored, stored_hash
from streams.sources.validator import Validator, open_validator

__all__ = [
    "Documents",
    "Source",
    "Stored",
    "Validator",
    "list_scopes",
    "open_documents",
    "open_source",
    "open_validator",
    "stored_hash",
]


def open_source(feed: Feed) -> Source:
    """A feed's source, with its settings checked. Nothing is read yet."""
    check_scoped(feed)
    settings = feed.source
    if isinstance(settings, FileSource):
        from streams.sources.file import FileReader

        return FileReader(feed, settings)
    if isinstance(settings, HttpSource):
        from streams.sources.http import HttpReader

        return HttpReader(feed, settings)
    if isinstance(settings, SqlSource):
        from streams.sources.sql import SqlReader

        return SqlReader(feed, settings)
    from streams.sources.python import PythonReader

    return PythonReader(feed, settings)
