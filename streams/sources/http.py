"""A source that is an HTTP address, read page by page."""

from dataclasses import replace
from email.utils import formatdate
from functools import partial
from hashlib import sha256
from tempfile import SpooledTemporaryFile
from typing import IO

import httpx2
import msgspec

from streams.clients.filesystems import reading_from
from streams.clients.http.waits import http_date
from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.rows.canonical import parse_only
from streams.core.rows.keys import key_of
from streams.feed.file import Feed
from streams.feed.secrets import shown
from streams.feed.source_settings import HttpSource
from streams.service.deadline import Deadline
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
from streams.sources.http_requests import (
    Revalidation,
    keep_body,
    open_client,
    page_call,
    requesting,
)

_IN_MEMORY_BYTES = 4 << 20
# Stands in until the source gives a token, or the poller would send an `order` value as one.
_FIRST_PAGE = "(first page)"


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
