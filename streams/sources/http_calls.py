"""The request for one page: its address, its parameters and its body."""

import re
from collections.abc import Callable
from html import escape
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from streams.clients.http.addresses import Call, form, with_params
from streams.clients.http.client import Client
from streams.core.errors import SettingsError
from streams.feed.source_settings import Cursor, HttpSource
from streams.sources.formats.items import ReadRequest
from streams.sources.http_paging import PagePointer
from streams.sources.http_requests import template_values

_MEDIA_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}
_TEXT_TYPES = {"<": "text/xml; charset=utf-8", "{": "application/json", "[": "application/json"}
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\{\w+\}")
# By a word in the media type.
_ESCAPES: dict[str, Callable[[str], str]] = {
    "xml": escape,
    "json": lambda text: msgspec.json.encode(text).decode()[1:-1],
    "urlencoded": lambda text: quote(text, safe=""),
}


def page_call(
    client: Client,
    settings: HttpSource,
    cursor: Cursor | None,
    position: PagePointer,
    reading: ReadRequest,
) -> Call:
    paging, values = settings.paging, template_values(reading)
    table = settings.body if isinstance(settings.body, dict) else {}
    params, body = client.secrets.fill_all([settings.params, table], values)
    moves: list[tuple[str, str, object]] = []
    if cursor and cursor.param and reading.cursor:
        moves.append((cursor.send_in, cursor.param, reading.cursor))
    is_in_text = isinstance(settings.body, str) and "{page}" in settings.body
    if paging and isinstance(position, str | int) and not is_in_text:
        moves.append((paging.send_in, paging.param or paging.type, position))
    for place, name, value in moves:
        if place == "body" and settings.body_format == "json":
            _put(body, name, value)
        else:
            (body if place == "body" else params)[name] = value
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
