"""A first look at a source, and then some of its rows, through the readers that a poll uses."""

import glob
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import msgspec

from streams.admin.drafting.layout import Layout, find_layout
from streams.admin.drafting.paging import FirstReply, find_paging
from streams.clients.filesystems import filesystem, is_remote, reading_from
from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.rows.canonical import encode, parse
from streams.core.rows.paths import lookup
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import FileSource, Formatted, HttpSource
from streams.sources.file_versions import Listed, LocalFiles, RemoteFiles, is_part
from streams.sources.formats.blocks import RowBlock, Unreadable
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Contradiction, PageEnd, Partial, ReadRequest
from streams.sources.formats.registry import format_of
from streams.sources.registry import open_source

ROWS_MAX = 50_000
_BYTES_MAX = 32 << 20
_PAGES_MAX = 20
_READ_SECONDS = 600


@dataclass
class SourceSample:
    rows: list[dict[str, Any]] = field(default_factory=list)
    whole: bool = True
    troubles: list[str] = field(default_factory=list)
    doubted: bool = False
    """Whether the source contradicted itself, as it does under the wrong paging."""


def _feed(source: dict[str, Any], key: str | None = None) -> Feed:
    try:
        settings = msgspec.convert(source, FileSource | HttpSource)
    except msgspec.ValidationError as error:
        raise SettingsError(str(error)) from None
    return Feed(name="init", key=(key or "id",), source=settings, path=Path.cwd() / "feed.toml")


def _reading() -> ReadRequest:
    return ReadRequest("", time.monotonic() + _READ_SECONDS)


def are_parts(source: dict[str, Any], layout: Layout, key: Sequence[str]) -> bool:
    """Say whether no two of a pattern's files share a key, as versions of one file would."""
    try:
        sample = read(source, replace(layout, settings=layout.settings | {"parts": True}))
    except PollFailed:
        return False
    keys = {encode([lookup(row, path) for path in key]) for row in sample.rows}
    return sample.whole and len(keys) == len(sample.rows)


def look_at_all(
    sources: Sequence[dict[str, Any]], given: dict[str, Any], *, ends: bool = True
) -> list[Layout]:
    """Find the layouts of several exports. Each is read at the first one's sheet, if it has it."""
    layouts = [look_at(source, given, ends=ends) for source in sources]
    sheet = layouts[0].sheet
    return [
        look_at(source, given | {"sheet": sheet}, ends=ends)
        if sheet in layout.other_sheets
        else layout
        for source, layout in zip(sources, layouts, strict=True)
    ]


def look_at(source: dict[str, Any], given: dict[str, Any], *, ends: bool = True) -> Layout:
    """Find the layout of a [source] table's address. `given` is what the user adds to it.

    Without `ends`, a table in a file is not read to its end for its last lines.
    """
    feed, reading = _feed(source | given), _reading()
    allowance = Allowance(reading, feed.limits.source_bytes)
    if isinstance(feed.source, HttpSource):
        return _look_at_reply(feed, feed.source, reading, allowance, given)
    with _listing(source["path"]) as (files, matches):
        latest = max(reversed(matches), key=lambda match: (bool(match.size), match.modified or 0))
        with files.opened(latest.path, allowance) as file:
            layout = find_layout(
                file, allowance, format_of(Formatted(), latest.path), given, ends=ends
            )
    named = format_of(Formatted(), latest.path)
    if glob.has_magic(source["path"]) and any(is_part(match.name) for match in matches):
        layout.settings["parts"] = True
    layout.has_several_files = len(matches) > 1
    return _naming_format(layout, named)


def _naming_format(layout: Layout, named: str | None) -> Layout:
    is_implied = "rows_at" in layout.settings and layout.format == "json" and named != "xml"
    if layout.format != named and not is_implied:
        layout.settings = {"format": layout.format} | layout.settings
    return layout


@contextmanager
def _listing(template: str) -> Iterator[tuple[LocalFiles | RemoteFiles, list[Listed]]]:
    """Give the file that a path names, or else those that it matches, with their file system."""
    secrets = Secrets(Path.cwd())
    with reading_from(secrets, shown(template)):
        path = secrets.fill(template)
        files: LocalFiles | RemoteFiles = LocalFiles(Path.cwd())
        if is_remote(path):
            system, path = filesystem(path, {}, secrets)
            files = RemoteFiles(system)
        elif Path(path).exists() and not Path(path).is_file():
            raise SettingsError(f"{template}: name one file, not a folder, a pipe or a device")
        is_pattern = glob.has_magic(path) and not files.exists(path)
        yield files, files.matching(path) if is_pattern else [files.named(path)]


def _look_at_reply(
    feed: Feed,
    settings: HttpSource,
    reading: ReadRequest,
    allowance: Allowance,
    given: dict[str, Any],
) -> Layout:
    from streams.sources.http_requests import keep_body, open_client, page_call, requesting

    with closing(open_client(feed, settings)) as client, TemporaryFile() as body:
        secrets = client.secrets
        with reading_from(secrets, shown(settings.url)), requesting(reading) as deadline:
            call = page_call(client, settings, None, None, reading)
            response = client.fetch(call, deadline, partial(keep_body, body, allowance))
            named = format_of(Formatted(), settings.url.partition("?")[0])
            layout = find_layout(body, allowance, named, given)
    if layout.format == "json":
        find_paging(layout, FirstReply(response.headers, list(response.url.params), settings.body))
    return _naming_format(layout, named)


def read(source: dict[str, Any], layout: Layout) -> SourceSample:
    sample, size, pages = SourceSample(), 0, 0
    feed = _feed(source | layout.settings, layout.first_column)
    with closing(open_source(feed)) as opened, closing(opened.read(_reading())) as items:
        for item in items:
            troubles = [item] if isinstance(item, Unreadable | Contradiction) else []
            if isinstance(item, RowBlock):
                for index, row in enumerate(item.rows()):
                    try:
                        sample.rows.append(parse(row))
                        size += len(row)
                    except BadRow as error:
                        troubles.append(item.unreadable(index, error))
            if troubles and not sample.troubles:
                line, reason = getattr(troubles[0], "line", None), troubles[0].reason
                sample.troubles.append(f"line {line}: {reason}" if line else reason)
            sample.doubted |= isinstance(item, Contradiction)
            if isinstance(item, Partial):
                layout.settings["partial"] = True
                layout.notes.append("It lists only its latest items, so none is ever deleted.")
            pages += isinstance(item, PageEnd)
            if len(sample.rows) >= ROWS_MAX or size > _BYTES_MAX or pages > _PAGES_MAX:
                sample.whole = False
                del sample.rows[ROWS_MAX:]
                break
    return sample
