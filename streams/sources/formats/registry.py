"""The formats, and which of them a file is in. Each is imported only by the feeds that use it."""

from collections.abc import Sequence
from hashlib import sha256
from pkgutil import resolve_name
from typing import IO, Any, NamedTuple

from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.source_settings import FileSource, Formatted, HttpSource
from streams.sources.formats.blocks import record_count
from streams.sources.formats.columns import Columns
from streams.sources.formats.content import CHUNK_BYTES, SUFFIX, Allowance, Content, SourceFile
from streams.sources.formats.envelope import (
    ENVELOPE,
    claimed_counts,
    doubt_of_saved_reply,
    failed_status,
    unless_failed,
)
from streams.sources.formats.items import Contradiction, Counted, Items, ReadRequest

_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_XML = "text/xml application/xml application/rss+xml application/atom+xml application/soap+xml"


class Format(NamedTuple):
    reader: str
    """A function in this package that takes a `SourceFile` and gives `Items`."""
    extensions: str
    media_types: str = ""
    nested: bool = False
    """Whether `rows_at` applies to it."""
    is_open_ended: bool = False
    """Whether a file that is cut at a line end is still well formed."""


FORMATS = {
    "csv": Format("delimited:read_csv", "csv", "text/csv application/csv", is_open_ended=True),
    "tsv": Format("delimited:read_tsv", "tsv tab", "text/tab-separated-values", is_open_ended=True),
    "json": Format("json_document:read_json", "json geojson", nested=True),
    "jsonl": Format(
        "json_document:read_json_lines",
        "jsonl ndjson",
        "application/jsonl application/x-ndjson",
        is_open_ended=True,
    ),
    "xlsx": Format("workbook:read_workbook", "xlsx xlsm", _XLSX),
    "xml": Format("xml_document:read_xml", "xml rss atom", _XML, nested=True),
    "parquet": Format("parquet:read_parquet", "parquet", "application/vnd.apache.parquet"),
}
CHOICES = ", ".join(f'"{name}"' for name in FORMATS)
UNKNOWN = f"the name does not tell the format: under [source], set format to one of {CHOICES}"


def format_of(settings: Formatted, path: str, media_type: str = "") -> str | None:
    """Name the format that the settings choose, or else the extension, or else the media type."""
    if settings.format:
        return settings.format
    extension = SUFFIX.sub("", path.partition("::")[0].lower()).rpartition(".")[2]
    fitting = [name for name, kind in FORMATS.items() if extension in kind.extensions.split()]
    fitting += [name for name, kind in FORMATS.items() if media_type in kind.media_types.split()]
    if settings.rows_at:
        return next((name for name in fitting if FORMATS[name].nested), "json")
    return next(iter(fitting), None)


def is_open_ended(kind: str | None) -> bool:
    """Say whether nothing in a format shows that its last lines are lost.

    Compression does not: an export that dies in a pipe to gzip leaves a sound archive.
    """
    return kind is not None and FORMATS[kind].is_open_ended


def hash_of(file: IO[bytes], kind: str | None, reading: ReadRequest) -> str:
    """Give the SHA-256 of a file's format and bytes."""
    digest = sha256(str(kind).encode())
    file.seek(0)
    while chunk := file.read(CHUNK_BYTES):
        digest.update(chunk)
        reading.check()
    return digest.hexdigest()


def read_as(name: str, file: SourceFile) -> Items:
    items: Items = resolve_name(f"streams.sources.formats.{FORMATS[name].reader}")(file)
    return items


class RowReader:
    """Reads the files or pages of one feed."""

    def __init__(self, feed: Feed, settings: Formatted, wanted: Sequence[str] = ()) -> None:
        name = settings.format
        if name and name not in FORMATS:
            raise SettingsError(f"{feed.path}: unknown `format` {name!r}; choose from {CHOICES}")
        if name and settings.rows_at and not FORMATS[name].nested:
            raise SettingsError(f"{feed.path}: `rows_at` is for documents, not for {name}")
        self._settings = settings
        self._columns = Columns(feed)
        self._error_at = settings.error_at if isinstance(settings.error_at, str) else None
        self._wanted = [ENVELOPE, *wanted, *filter(None, [self._error_at])]
        self._may_quote = not feed.hides_values
        self._is_reply = isinstance(settings, HttpSource)
        self._has_parts = isinstance(settings, FileSource) and settings.parts
        # An HTTP feed's file is a saved reply, which is being backfilled.
        by_default = isinstance(feed.source, HttpSource) and settings.error_at is None
        self._heeds_errors = self._error_at or by_default

    def rows(
        self,
        file: IO[bytes],
        kind: str | None,
        allowance: Allowance,
        picked: dict[str, Any],
        charset: str | None = None,
    ) -> Items:
        """Read one file. A document's values at the wanted paths go into `picked`.

        `charset` is the one in a reply's `Content-Type`.
        """
        settings = self._settings
        content = Content(file, settings.encoding, allowance, settings.member)
        if member := content.verify():
            kind = format_of(settings, member) or kind
        if kind is None:
            raise PollFailed(f"it is an archive that was cut short, or else {UNKNOWN}")
        if charset and kind in ("csv", "tsv", "xml"):
            content.heed_charset(charset)
        if settings.columns and kind not in ("csv", "tsv", "xlsx", "json"):
            raise SettingsError(f"`columns` is for a table without a header, not for {kind}")
        if (settings.name_as or settings.columns_at or settings.single_row) and kind != "json":
            raise SettingsError(f"`name_as`, `columns_at` and `single_row` are not for {kind}")
        if settings.carry and not FORMATS[kind].nested:
            raise SettingsError(f"`carry` is for documents, not for {kind}")
        items = read_as(kind, SourceFile(content, settings, self._columns, self._wanted, picked))
        if FORMATS[kind].nested and self._heeds_errors:
            items = unless_failed(items, picked, self._error_at, self._may_quote)
        if FORMATS[kind].nested and not self._is_reply:
            items = self._doubting(items, picked)
        return items

    def _doubting(self, items: Items, picked: dict[str, Any]) -> Items:
        """Heed what a file, or a program's output, says around its rows."""
        heeds_errors, rows = self._settings.error_at is None, 0
        for item in items:
            if heeds_errors and not rows:
                self._check_status(picked)
            rows += record_count(item)
            yield item
        if heeds_errors:
            self._check_status(picked)
        if doubt := doubt_of_saved_reply(picked, heeds_errors=heeds_errors):
            yield Contradiction(doubt)
        if not self._has_parts and (claims := claimed_counts(picked.get(ENVELOPE, {}), {})):
            yield Counted(claims, rows)

    def _check_status(self, picked: dict[str, Any]) -> None:
        if failure := failed_status(picked, self._may_quote):
            raise PollFailed(failure)
