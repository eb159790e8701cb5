"""Conditional requests: a reply's validators, sent back only to the address that gave them."""

from hashlib import sha256

import httpx2

from streams.clients.http.addresses import origin
from streams.clients.http.waits import http_date
from streams.feed.secrets import Secrets
from streams.feed.source_settings import HttpSource

_CONDITIONS = {"etag": "If-None-Match", "last-modified": "If-Modified-Since"}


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
