"""A source that is an HTTP address, read page by page."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from email.utils import formatdate
from functools import partial
from hashlib import sha256
from html import escape
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from urllib.parse import quote

import httpx2
import msgspec

from streams.clients.filesystems import reading_from
from streams.clients.http.addresses import Call, ClientOptions, form, origin, with_params
from streams.clients.http.client import Client
from streams.clients.http.errors import RateLimited, RequestFailed, TransientError
from streams.clients.http.waits import http_date
from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.rows.canonical import parse_only
from streams.core.rows.keys import key_of
from streams.feed.file import Feed
from streams.feed.secrets import PLACEHOLDER, Secrets, shown
from streams.feed.source_settings import Cursor, HttpSource
from streams.service.deadline import Deadline, Expired
from streams.service.log import log
from streams.sources.formats.blocks import RowBlock, Unreadable, record_count
from streams.sources.formats.content import Allowance
from streams.sources.formats.envelope import PARENTS, reported_failure
from streams.sources.formats.items import (
    CacheValidators,
    Contradiction,
    FileVersion,
    Inconsistent,
    Items,
    NotModified,
    PageEnd,
    ReadRequest,
    Source,
)
from streams.sources.formats.registry import RowReader, format_of, hash_of, is_open_ended
from streams.sources.http_paging import Page, PagePointer, Pager, next_link

_IN_MEMORY_BYTES = 4 << 20
# Stands in until the source gives a token, or the poller would send an `order` value as one.
_FIRST_PAGE = "(first page)"
_CONDITIONS = {"etag": "If-None-Match", "last-modified": "If-Modified-Since"}
_MEDIA_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}
_TEXT_TYPES = {"<": "text/xml; charset=utf-8", "{": "application/json", "[": "application/json"}
_PLACEHOLDER = re.compile(rf"{PLACEHOLDER.pattern}|\{{page\}}")
# By a word in the media type.
_ESCAPES: dict[str, Callable[[str], str]] = {
    "xml": escape,
    "json": lambda text: msgspec.json.encode(text).decode()[1:-1],
    "urlencoded": lambda text: quote(text, safe=""),
}


class HttpReader(Source):
    def __init__(self, feed: Feed, settings: HttpSource) -> None:
        self._feed = feed
        self._settings = settings
        paging, cursor = settings.paging, feed.cursor
        wanted = [settings.total_at]
        if paging:
            wanted += [paging.total_at, paging.pages_at, paging.next_at, paging.more_at]
        self._reader = RowReader(feed, settings, list(filter(None, wanted)))
        templated = b"{cursor}" in msgspec.json.encode(
            [settings.url, settings.params, settings.body, settings.headers]
        )
        if templated and not (cursor and cursor.start):
            raise SettingsError(f"{feed.path}: {{cursor}} needs a first value: `start` in [cursor]")
        if cursor and cursor.send_in == "body" and settings.method == "GET":
            raise SettingsError(f'{feed.path}: a cursor in the body needs method = "POST"')
        if cursor and cursor.send_in == "body" and isinstance(settings.body, str):
            raise SettingsError(
                f"{feed.path}: in a text `body`, write {{cursor}} in place of `param`"
            )
        by_token = paging is not None and paging.type == "cursor"
        self._resumes_by_token = bool(cursor and by_token and not cursor.param and not templated)
        # A 304 speaks for one reply's body, so that body must itself say that no page follows.
        next_at = (paging and paging.next_at) or "header:"
        ends_in_body = paging is None or not next_at.startswith("header:")
        self.conditional = ends_in_body and cursor is None and settings.method == "GET"
        self.paged = paging is not None
        self._counts_pages = paging is not None and paging.type in ("page", "offset")
        self.client = open_client(feed, settings)
        self._cache = Revalidation(settings, self.client.secrets)

    def read(self, reading: ReadRequest) -> Items:
        secrets = self.client.secrets
        with (
            reading_from(secrets, shown(self._settings.url, reading.scope)),
            requesting(reading) as deadline,
        ):
            yield from self._pages(reading, deadline)

    def close(self) -> None:
        self.client.close()

    def _pages(self, reading: ReadRequest, deadline: Deadline) -> Items:
        limits, is_cursor_feed = self._feed.limits, self._feed.cursor is not None
        allowance = Allowance(reading, limits.source_bytes)
        token = reading.cursor if self._resumes_by_token and reading.cursor != _FIRST_PAGE else None
        pager = Pager(self._settings, token, self._resumes_by_token)
        for number in range(1, limits.pages + 1):
            call = page_call(
                self.client, self._settings, self._feed.cursor, pager.position, reading
            )
            also = (*pager.ends, 204) if is_cursor_feed else pager.ends
            if number == 1 and self.conditional:
                call = replace(call, conditions=partial(self._cache.conditions, reading.validators))
                also = (304,)
            # The whole page first: it can then be asked for again, and never waits on the broker.
            with SpooledTemporaryFile(_IN_MEMORY_BYTES) as body:
                keep = partial(keep_body, body, allowance)
                page = Page(self.client.fetch(call, deadline, keep, also))
                if page.response.status_code == 304:
                    if not call.conditions(page.response.url):
                        raise PollFailed("the server answered 304 to a request without a condition")
                    yield NotModified()
                    return
                if number == 2 and (self._counts_pages or not is_cursor_feed):
                    yield Inconsistent()
                if page.response.status_code in also:
                    break
                yield from self._rows(body, page, allowance)
            if not (self._settings.paging or is_cursor_feed) and next_link(page.response):
                raise PollFailed(
                    'the reply links to a next page: add paging = { type = "link" } under [source]'
                )
            more = pager.advance(page)
            yield PageEnd(_token(pager.position) if self._resumes_by_token else None)
            if not more:
                break
        else:
            raise PollFailed(
                f"there are more than {limits.pages:,} pages: raise `pages` in [limits]"
            )
        if not is_cursor_feed and (counted := pager.counted()):
            yield counted
        if not is_cursor_feed and (reason := pager.contradiction()):
            yield Contradiction(reason)
        elif self.conditional and number == 1 and (values := self._cache.validators(page.response)):
            yield CacheValidators(values)

    def _rows(self, body: IO[bytes], page: Page, allowance: Allowance) -> Items:
        at, quote = self._settings.error_at, not self._feed.hides_values
        if isinstance(at, str) and (
            failure := reported_failure({at: page.value_at(at)}, at, quote)
        ):
            raise PollFailed(failure)  # only a header is known so far
        media_type = page.response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        kind = (
            format_of(self._settings, self._settings.url.partition("?")[0], media_type)
            or format_of(self._settings, page.response.url.path)
            or "json"
        )
        if allowance.reading.keeps_validators and not self._settings.paging:
            yield _version(body, kind, page.response, allowance.reading)
        first: RowBlock | Unreadable | None = None
        last = first
        for item in self._reader.rows(
            body, kind, allowance, page.picked, page.response.charset_encoding
        ):
            if isinstance(item, RowBlock | Unreadable):
                page.rows += record_count(item)
                first, last = first or item, item
            yield item
        page.parents = page.picked.get(PARENTS) if self._settings.carry else None
        if first and last and self._settings.paging:
            page.edges = self._key(first, 0), self._key(last, -1)

    def _key(self, item: RowBlock | Unreadable, index: int) -> bytes:
        if isinstance(item, Unreadable):
            return sha256(item.raw).digest()
        [row] = replace(item, records=[item.records[index]]).rows()
        try:
            return key_of(parse_only(row, self._feed.key), "", self._feed.key)
        except BadRow:
            return sha256(row).digest()


def _version(
    body: IO[bytes], kind: str, response: httpx2.Response, reading: ReadRequest
) -> FileVersion:
    modified = http_date(response.headers.get("Last-Modified"))
    version = FileVersion(
        "the reply" if modified is None else formatdate(modified, usegmt=True), modified
    )
    if is_open_ended(kind):
        return replace(version, sha256=hash_of(body, kind, reading), may_be_cut=True)
    return version


def _token(position: PagePointer) -> str:
    return _FIRST_PAGE if position is None else str(position)


def open_client(feed: Feed, settings: HttpSource) -> Client:
    def log_retry(call: Call, error: TransientError) -> None:
        log.warning("source.retry", feed=feed.name, scope=call.values["scope"], reason=str(error))

    secrets = Secrets(feed.folder)
    secrets.fill_all([settings.params, settings.body])
    options = ClientOptions(
        url=settings.url,
        headers=settings.headers,
        # A next link may well leave out the parameters that hold a secret.
        params={name: item for name, item in settings.params.items() if "${" in str(item)},
        auth=settings.auth,
        tls=settings.tls,
        timeout=settings.timeout,
        retries=settings.retries,
        requests_per_second=settings.requests_per_second,
        quotes_errors=not feed.hides_values,
    )
    return Client(options, secrets, log_retry)


@contextmanager
def requesting(reading: ReadRequest) -> Iterator[Deadline]:
    """Yield the poll's deadline, and fail the poll if a request does."""
    try:
        yield reading.as_deadline
    except Expired:
        reading.check()
        raise PollFailed("the poll ran out of time: raise `poll_time` under [limits]") from None
    except RateLimited as error:
        raise PollFailed(f"{error}, which is past `poll_time` under [limits]") from None
    except RequestFailed as error:
        raise PollFailed(str(error)) from None


def keep_body(
    body: IO[bytes], allowance: Allowance, response: httpx2.Response, chunks: Iterator[bytes]
) -> httpx2.Response:
    """Write a reply's body to a file, over that of an earlier try."""
    body.seek(0)
    body.truncate()
    for chunk in chunks:
        allowance.check(body.tell() + len(chunk))
        body.write(chunk)
    body.seek(0)
    return response


class Revalidation:
    def __init__(self, settings: HttpSource, secrets: Secrets) -> None:
        self._settings = settings
        self._secrets = secrets

    def validators(self, response: httpx2.Response) -> dict[str, str]:
        """Return what to keep for the next poll; empty if the reply gives nothing sound."""
        headers = response.headers
        kept = {
            name: headers[name] for name in _CONDITIONS if headers.get(name, "\0").isprintable()
        }
        modified, now = http_date(kept.get("last-modified")), http_date(headers.get("date"))
        # It counts whole seconds, so a second edit within this one would look like none.
        if modified is None or (now is not None and modified >= now):
            kept.pop("last-modified", None)
        return kept and kept | {"request": self._identity(response.url)}

    def conditions(self, known: dict[str, str], url: httpx2.URL) -> dict[str, str]:
        """Return the headers that ask `url` whether it still has what `known` came from."""
        if not known or known.get("request") != self._identity(url):
            return {}
        return {header: known[name] for name, header in _CONDITIONS.items() if name in known}

    def _identity(self, url: httpx2.URL) -> str:
        address = origin(url), url.path, self._secrets.scrub(str(url.params))
        return sha256(repr((address, self._settings)).encode()).hexdigest()


def page_call(
    client: Client,
    settings: HttpSource,
    cursor: Cursor | None,
    position: PagePointer,
    reading: ReadRequest,
) -> Call:
    paging, values = settings.paging, reading.placeholders_and_cursor
    table = settings.body if isinstance(settings.body, dict) else {}
    params, body = client.secrets.fill_all([settings.params, table], values)
    moves: list[tuple[str, str, object]] = []
    if cursor and cursor.param and reading.cursor:
        moves.append((cursor.send_in, cursor.param, reading.cursor))
    is_in_text = isinstance(settings.body, str) and "{page}" in settings.body
    if paging and isinstance(position, str | int) and not is_in_text:
        moves.append((paging.send_in, paging.param or paging.type, position))
    for send_in, name, value in moves:
        if send_in == "body" and settings.body_format == "json":
            _put(body, name, value)
        else:
            (body if send_in == "body" else params)[name] = value
    url = position if isinstance(position, httpx2.URL) else with_params(client.home(values), params)
    if isinstance(settings.body, str):
        media_type = _media_type(settings.body, settings.headers)
        page = str(position) if isinstance(position, str | int) else ""
        content = _text_body(client, settings.body, media_type, values, page)
    elif body or settings.body is not None:
        media_type = _MEDIA_TYPES[settings.body_format]
        content = (
            msgspec.json.encode(body) if settings.body_format == "json" else form(body).encode()
        )
    else:
        return Call(url, settings.method, values=values)
    return Call(url, "POST", content, {"Content-Type": media_type}, values)


def _media_type(text: str, headers: dict[str, str]) -> str:
    given = (value for name, value in headers.items() if name.lower() == "content-type")
    return next(given, _TEXT_TYPES.get(text.lstrip()[:1], "text/plain; charset=utf-8"))


def _text_body(
    client: Client, template: str, media_type: str, values: dict[str, str], page: str
) -> bytes:
    """Fill in a text body, with each value escaped as its media type asks."""
    escaped = next((how for word, how in _ESCAPES.items() if word in media_type.lower()), str)

    def fill(match: re.Match[str]) -> str:
        value = page if match[0] == "{page}" else client.secrets.fill(match[0], values)
        if match[0].startswith("$"):
            return client.secrets.remember(escaped(value))
        return value if value == match[0] else escaped(value)

    return _PLACEHOLDER.sub(fill, template).encode("utf-8", "surrogateescape")


def _put(body: dict[str, Any], path: str, value: object) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        body = body.setdefault(parent, {})
        if not isinstance(body, dict):
            raise SettingsError(f"`{path}` cannot be set: `{parent}` in `body` is not a table")
    body[name] = value
