"""A first look at a source, and then some of its rows, through the readers that a poll uses."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec

from streams.admin.drafting.layout import Layout, find_layout
from streams.admin.drafting.paging import FirstReply, find_paging
from streams.core.errors import BadRow, SettingsError
from streams.core.rows.canonical import parse
from streams.feed.file import Feed
from streams.feed.places import failing_poll, filesystem, is_remote
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import FileSource, Formatted, HttpSource
from streams.sources.formats.blocks import RowBlock, Unreadable
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import Contradiction, PageEnd, ReadRequest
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


def look_at(source: dict[str, Any], given: dict[str, str], *, ends: bool = True) -> Layout:
    """Find the layout of a [source] table's address. `given` is what the user adds to it.

    Without `ends`, a table in a file is not read to its end for its last lines.
    """
    feed, reading = _feed(source | given), _reading()
    allowance = Allowance(reading, feed.limits.source_bytes)
    if isinstance(feed.source, HttpSource):
        return _look_at_reply(feed, feed.source, reading, allowance, given)
    named = format_of(Formatted(), source["path"])
    with _opened(source["path"]) as file:
        layout = find_layout(file, allowance, named, given, ends=ends)
    return _naming_format(layout, named)


def _naming_format(layout: Layout, named: str | None) -> Layout:
    is_implied = "rows_at" in layout.settings and layout.format == "json" and named != "xml"
    if layout.format != named and not is_implied:
        layout.settings = {"format": layout.format} | layout.settings
    return layout


@contextmanager
def _opened(template: str) -> Iterator[IO[bytes]]:
    secrets = Secrets(Path.cwd())
    with secrets.naming(shown(template)), failing_poll(secrets, "cannot read"):
        place = secrets.fill(template)
        if is_remote(place):
            system, path = filesystem(place, {}, secrets)
            with system.open(path, "rb") as file:
                yield file
        elif Path(place).exists() and not Path(place).is_file():
            raise SettingsError(f"{template}: name one file, not a folder, a pipe or a device")
        else:
            with Path(place).open("rb") as file:
                yield file


def _look_at_reply(
    feed: Feed,
    settings: HttpSource,
    reading: ReadRequest,
    allowance: Allowance,
    given: dict[str, str],
) -> Layout:
    from streams.sources.http_requests import open_client, page_call, requesting

    with closing(open_client(feed, settings)) as client, TemporaryFile() as body:

        def keep(response: Any, chunks: Iterator[bytes]) -> Any:
            body.seek(0)
            body.truncate()
            for chunk in chunks:
                allowance.check(body.tell() + len(chunk))
                body.write(chunk)
            body.seek(0)
            return response

        secrets = client.secrets
        with (
            secrets.naming(shown(settings.url)),
            failing_poll(secrets, "cannot read"),
            requesting(reading) as deadline,
        ):
            call = page_call(client, settings, None, None, reading)
            response = client.fetch(call, deadline, keep)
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
            pages += isinstance(item, PageEnd)
            if len(sample.rows) >= ROWS_MAX or size > _BYTES_MAX or pages > _PAGES_MAX:
                sample.whole = False
                del sample.rows[ROWS_MAX:]
                break
    return sample
