"""Rows that a program hands over: a frame, a file's path, or an iterable of dicts or of those."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, Protocol

import msgspec

from streams.core.errors import PollFailed, SettingsError, StreamsError, needing_extra
from streams.feed.file import Feed
from streams.feed.source_settings import FileSource
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import FileVersion, Items, ReadRequest, Source
from streams.sources.formats.values import as_items

_SLICE_ROWS = 20_000


class ArrowStream(Protocol):
    """A frame of Polars, pandas, pyarrow, DuckDB or any library with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Rows = str | os.PathLike[str] | ArrowStream | Iterable[Mapping[str, Any]]


class GivenRows(Source):
    """The source of one `streams.push`, or of one side of `streams.compare`."""

    def __init__(self, feed: Feed, rows: Rows) -> None:
        if refusal := why_no_rows(rows):
            raise SettingsError(refusal)
        self._feed = feed
        self._rows: Rows | None = rows

    def read(self, reading: ReadRequest) -> Items:
        rows = self._rows
        if rows is None:  # or they would seem to have been deleted
            raise PollFailed("an iterator gives its rows only once: pass a list")
        self._rows = None if isinstance(rows, Iterator) else rows
        try:
            yield from row_items(self._feed, rows, reading)
        except StreamsError:
            raise
        except Exception as error:
            message = "" if self._feed.hides_values else f": {error}"
            raise PollFailed(f"the rows cannot be read: {type(error).__name__}{message}") from error


def why_no_rows(rows: object) -> str | None:
    """Say what is wrong, if this is not something that rows can be read from."""
    kind = type(rows).__name__
    if isinstance(rows, str | os.PathLike):
        return None if os.path.isfile(rows) else f"{os.fspath(rows)[:200]!r} is no file"
    if hasattr(rows, "__arrow_c_stream__"):
        return None
    if kind == "LazyFrame":
        return "call collect() on a LazyFrame first"
    if kind == "DataFrame":
        return "this DataFrame lacks Arrow's stream interface: upgrade its library"
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        return f"rows are a frame, a file's path or an iterable of dicts, not {kind}"
    return None


def row_items(feed: Feed, rows: Any, reading: ReadRequest) -> Items:
    """Read rows that `why_no_rows` has let pass. What their iteration raises is passed on."""
    allowance, paged = Allowance(reading, feed.limits.source_bytes), feed.cursor is not None
    if isinstance(rows, str) or _is_table(rows):
        yield from _table_items(feed, rows, allowance, paged)
        return
    for are_tables, run in groupby(rows, _is_table):
        if are_tables:
            for table in run:
                yield from _table_items(feed, table, allowance, paged)
        else:
            yield from as_items(run, allowance, paged)


def _is_table(rows: object) -> bool:
    """A text among rows is never taken for a path, since it may come from the source's data."""
    return type(rows) is not dict and (
        isinstance(rows, os.PathLike) or hasattr(rows, "__arrow_c_stream__")
    )


def _table_items(feed: Feed, table: Any, allowance: Allowance, paged: bool) -> Items:
    if isinstance(table, str | os.PathLike):
        from streams.sources.file import FileReader

        path = os.path.abspath(table)
        own = feed.source if isinstance(feed.source, FileSource) else FileSource(path=path)
        reader = FileReader(feed, msgspec.structs.replace(own, path=path))
        items = reader.read(replace(allowance.reading, validators={}))
        # The caller has chosen this file, so its age does not say that time runs backward.
        return (
            replace(item, modified=None, name_order=()) if isinstance(item, FileVersion) else item
            for item in items
        )
    with needing_extra("frames", "a frame"):
        import pyarrow as pa
    from streams.sources.formats.arrow import arrow_items

    return _giving_way(arrow_items(_batches(pa, table), allowance, paged=paged))


def _giving_way(items: Items) -> Items:
    """Let go of the GIL around each block, as a file's reader does whenever it reads.

    Or the thread that writes the ledger would wait 5 ms for it after each statement.
    """
    for item in items:
        time.sleep(0)
        yield item
        time.sleep(0)


def _batches(pa: Any, frame: Any) -> Iterator[Any]:
    """Give a frame's record batches. A pandas index is a column if it has a name."""
    if hasattr(frame, "reset_index"):
        names = [name for name in frame.index.names if name not in (None, *frame.columns)]
        frame = (frame.reset_index(names) if names else frame).reset_index(drop=True)
    # Polars would first copy all of a frame's chunks into one.
    is_chunked = hasattr(frame, "iter_slices") and len(frame) > _SLICE_ROWS
    for part in frame.iter_slices(_SLICE_ROWS) if is_chunked else [frame]:
        with pa.RecordBatchReader.from_stream(part) as reader:
            no_rows = [pa.nulls(0, field.type) for field in reader.schema]
            yield pa.record_batch(no_rows, schema=reader.schema)  # an empty frame has types too
            yield from reader
