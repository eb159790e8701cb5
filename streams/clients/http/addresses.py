"""What a client is told, and the requests that it makes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode

import httpx2

from streams.clients.http.errors import RequestFailed
from streams.core.errors import SettingsError
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import Auth, Tls


@dataclass(frozen=True)
class Call:
    """A request, before credentials are added to it."""

    url: httpx2.URL
    method: str = "GET"
    body: bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    """What the placeholders in the client's options stand for."""
    conditions: Callable[[httpx2.URL], dict[str, str]] = lambda _url: {}
    """Returns the headers that are for one address only. It is asked again after a redirect."""
    follow: bool = True
    """Whether redirects are followed. One may turn a POST into a GET."""


def address(template: str, secrets: Secrets, **values: str) -> httpx2.URL:
    """Return an address from a template, with each value escaped and filled in."""
    for name, value in values.items():
        if value in (".", "..") and f"{{{name}}}" in template:
            raise RequestFailed(f"the {name} {value!r} cannot be part of an address")
    text = secrets.fill(template, values, is_address=True)
    try:
        url = httpx2.URL(text.strip())
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    if not _is_http(url):
        raise SettingsError(f"{shown(template)}: write the address as https://host/path")
    return url


def join(base: httpx2.URL, link: str) -> httpx2.URL:
    """Return where a link or a redirect from `base` leads."""
    try:
        url = base.join(link)
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    if not _is_http(url):
        raise RequestFailed("the server links to something that is no HTTP address")
    if base.scheme == "https" and url.scheme == "http":
        raise RequestFailed(f"the server leads from HTTPS to {origin(url)}, which is not encrypted")
    return url


def _is_http(url: httpx2.URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.raw_host) and 0 < (url.port or 1) < 1 << 16


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def with_params(url: httpx2.URL, params: dict[str, Any]) -> httpx2.URL:
    """Set some parameters. The others keep their spelling, which a signature may cover."""
    if not params:
        return url
    pairs = url.query.decode().split("&")
    kept = [pair for pair in pairs if pair and unquote_plus(pair.partition("=")[0]) not in params]
    try:
        return url.copy_with(query="&".join([*kept, form(params)]).encode())
    except httpx2.InvalidURL as error:
        raise RequestFailed(f"the parameters make no address: {error}") from None


def form(params: dict[str, Any]) -> str:
    pairs = [
        (name, str(item).lower() if isinstance(item, bool) else item)
        for name, value in params.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    return urlencode(pairs, quote_via=quote)


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    """Texts are templates: their secrets, and each call's `values`, are filled in per request."""

    url: str
    """The home address. Credentials, `headers` and `params` go to its origin only."""
    headers: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    auth: Auth | None = None
    tls: Tls = field(default_factory=Tls)
    timeout: float = 30
    retries: int = 4
    requests_per_second: float | None = None
    quotes_errors: bool = True
    """Whether a failure's message has the server's own words, which may echo personal data."""
