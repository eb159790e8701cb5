"""A first look at a source and its paging, then some of its rows, through the readers of a poll."""

import glob
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import msgspec

from streams.admin.drafting.layout import Layout, find_layout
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
from streams.sources.formats.envelope import (
    MORE,
    TOTAL,
    TOTAL_HEADERS,
    is_token,
    next_among,
    plain_name,
)
from streams.sources.formats.items import Contradiction, PageEnd, Partial, ReadRequest
from streams.sources.formats.registry import format_of
from streams.sources.registry import open_source

ROWS_MAX = 50_000
_BYTES_MAX = 32 << 20
_PAGES_MAX = 20
_READ_SECONDS = 600
Paging = dict[str, Any]

_NEXT = re.compile(
    r"next(page|records)?(url|link|uri|href|cursor|token)?|continuation(token)?|endcursor|after"
)
_PAGES = re.compile(r"(total|last|num|nb)pages?|pages|pagecount")
_OFFSETS = ("offset", "$offset", "skip", "$skip", "start", "startindex", "startat")
_ROUND = (10, 20, 25, 30, 50, 100, 200, 250, 500, 1000, 2000)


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
    from streams.sources.http import keep_body, open_client, page_call, requesting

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


@dataclass(frozen=True)
class FirstReply:
    headers: Mapping[str, str]
    params: list[str]
    """The names of the address's parameters."""
    body: Any = None
    """What was posted."""


def find_paging(layout: Layout, reply: FirstReply) -> None:
    """Add to `layout` the ways of paging to try, and the source's own count."""
    signs = _Signs(layout, reply)
    layout.pagings = list(signs.pagings())
    if signs.total_at:
        for table in layout.pagings or [layout.settings]:
            table["total_at"] = signs.total_at
    elif not layout.pagings and len(layout.items) in _ROUND:
        layout.notes.append(
            f"Exactly {len(layout.items):,} rows may be a first page. If so, add [source.paging]."
        )


class _Signs:
    def __init__(self, layout: Layout, reply: FirstReply) -> None:
        self._layout = layout
        self._reply = reply
        rows_at = self._rows_at = layout.settings.get("rows_at", "")
        # Of two `pageInfo`, the one beside the rows is theirs.
        nearest = sorted(layout.envelope.items(), key=lambda item: -_shared_steps(item[0], rows_at))
        self._values = dict(nearest) | {
            f"header:{name}": text for name, text in reply.headers.items()
        }
        flags = [path for path in self._at(MORE, bool) if plain_name(path) != "truncated"]
        self._more = {"more_at": flags[0]} if flags else {}
        total_at = self._count(TOTAL, *TOTAL_HEADERS)
        total = int(self._values[total_at]) if total_at else -1
        self._is_short = total > len(layout.items)
        # A `count` that equals a first page's length may be only that page's.
        is_whole = total == len(layout.items) and plain_name(total_at or "") != "count"
        self.total_at = total_at if self._is_short or is_whole else None

    def pagings(self) -> Iterator[Paging]:
        headers = self._reply.headers
        if re.search(r"""rel=["']?(next|last|first)""", headers.get("link", "")) or (
            "x-github-request-id" in headers and isinstance(self._layout.items, list)
        ):
            yield {"type": "link"}
            return
        yield from self._by_link()
        yield from self._by_cursor()
        if pages_at := self._count(_PAGES, "x-total-pages", "x-wp-totalpages", "x-page-count"):
            yield self._numbered() | {"pages_at": pages_at}
        if self._more or self._is_short:
            yield from self._by_counting()

    def _by_link(self) -> Iterator[Paging]:
        for path in self._at(_NEXT, str):
            if re.match(r"https?://|[/?]", self._values[path]):
                yield {"type": "link", "next_at": path}
        for path in self._at(re.compile("links?"), list):
            if next_among(self._values[path]) or "numberMatched" in self._values:
                yield {"type": "link", "next_at": path}
        empty = [
            p for p in self._at(_NEXT, type(None)) if re.search("(next|ur[il]|link)$", p.lower())
        ]
        for path in sorted(empty, key=len)[-1:]:
            yield {"type": "link", "next_at": path}

    def _by_cursor(self) -> Iterator[Paging]:
        if is_token(str(self._values.get("offset"))):
            yield {"type": "cursor", "next_at": "offset"} | self._sent_as("offset")
        for path in self._at(_NEXT, str, int, type(None))[:2]:
            if re.match(r"https?://|[/?]", str(self._values[path])):
                continue
            own = re.sub("^(next|end)[_-]?", "", path.rpartition(".")[2], flags=re.IGNORECASE)
            names = [own[:1].lower() + own[1:] or "cursor", "cursor", "after", "page_token"]
            names.append("start_cursor")
            if plain_name(path) == "endcursor":
                variable = re.search(r"after\s*:\s*\$(\w+)", str(self._reply.body))
                names = [f"variables.{variable[1]}"] if variable else ["after", "cursor"]
            for name in dict.fromkeys(names):
                yield {"type": "cursor", "next_at": path} | self._sent_as(name) | self._more

    def _by_counting(self) -> Iterator[Paging]:
        if plain_name(self._more.get("more_at", "")) == "exceededtransferlimit":
            yield {"type": "offset", "param": "resultOffset"} | self._more
            return
        spelled = [*self._reply.params, *(path.rpartition(".")[2] for path in self._values)]
        known = {name.lower(): name for name in spelled}
        offsets = [known[name] for name in _OFFSETS if name in known]
        by_offset = [{"type": "offset"} | self._sent_as(name) for name in [*offsets, "offset"][:1]]
        by_page, by_id = [self._numbered()], []
        last = self._layout.items[-1] if self._layout.items else None
        if self._more and isinstance(last, dict) and "id" in last and "*" not in self._rows_at:
            names = ["after"] if "last_id" in known else ["starting_after", "after"]
            next_at = f"{self._rows_at}.-1.id"
            by_id = [{"type": "cursor", "next_at": next_at} | self._sent_as(name) for name in names]
        if offsets:
            ways = by_offset + by_page + by_id
        elif known.keys() & {"page", "current_page", "per_page"}:
            ways = by_page + by_id + by_offset
        else:
            ways = by_id + by_page + by_offset
        yield from (way | self._more for way in ways)

    def _numbered(self) -> Paging:
        current = self._at(re.compile("(current)?page(number)?|number"), int)
        from_zero = {"start": 0} if current and self._values[current[0]] == 0 else {}
        return {"type": "page"} | self._sent_as("page") | from_zero

    def _sent_as(self, name: str) -> Paging:
        return {"param": name} | ({"send_in": "body"} if isinstance(self._reply.body, dict) else {})

    def _count(self, pattern: re.Pattern[str], *headers: str) -> str | None:
        paths = [*self._at(pattern, int, str), *(f"header:{name}" for name in headers)]
        counts = [
            path for path in paths if re.fullmatch("[0-9]{1,18}", str(self._values.get(path)))
        ]
        return min(counts, key=lambda path: plain_name(path) == "count", default=None)

    def _at(self, pattern: re.Pattern[str], *kinds: type) -> list[str]:
        """Return the paths in the body whose last name fits, and whose value is of these kinds."""
        return [
            path
            for path, value in self._values.items()
            if pattern.fullmatch(plain_name(path.removesuffix(".href"))) and type(value) in kinds
        ]


def _shared_steps(path: str, other: str) -> int:
    return sum(map(str.__eq__, path.split("."), other.split(".")))
