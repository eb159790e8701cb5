"""The requests of a poll: the client, each page's call, and its conditional headers."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from html import escape
from typing import IO, Any
from urllib.parse import quote

import httpx2
import msgspec

from streams.clients.http.addresses import Call, ClientOptions, form, origin, with_params
from streams.clients.http.client import Client
from streams.clients.http.errors import RateLimited, RequestFailed, TransientError
from streams.clients.http.waits import http_date
from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.secrets import PLACEHOLDER, Secrets
from streams.feed.source_settings import Cursor, HttpSource
from streams.service.deadline import Deadline, Expired
from streams.service.log import log
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import ReadRequest
from streams.sources.http_paging import PagePointer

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
