"""The tables of a feed file that say where rows come from."""

from streams.settings import Positive, Table


class FileSource(Table, tag="file", kw_only=True):
    path: str
    format: str | None = None
    rows_at: str | None = None
    encoding: str = "utf-8"


class HttpSource(Table, tag="http", kw_only=True):
    url: str
    format: str | None = None
    rows_at: str | None = None


Source = FileSource | HttpSource


class Scopes(Table, kw_only=True):
    concurrency: Positive = 8


class Cursor(Table, kw_only=True):
    order: str
    deleted: str | None = None
    start: str | None = None


class Documents(Table, kw_only=True):
    store: str
