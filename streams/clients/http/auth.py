"""The credentials of an HTTP client."""

import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from streams.clients.http.addresses import Call, ClientOptions, address, form
from streams.clients.http.errors import RateLimited, RequestFailed, error_words
from streams.core.rows.canonical import NOT_JSON
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import ApiKeyAuth, BasicAuth, BearerAuth, OAuth2
from streams.service.deadline import Deadline, Expired

_TOKEN_REPLY_BYTES_MAX = 1 << 20
_TOKEN_LIFE_USED = 0.9


class _Token(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class Credentials:
    """Gives the headers and parameters for the home origin. Secrets are read for each request."""

    def __init__(
        self,
        options: ClientOptions,
        secrets: Secrets,
        post: Callable[[Call, Deadline, Callable[[Any, Iterator[bytes]], _Token]], _Token],
    ) -> None:
        self._options = options
        self._secrets = secrets
        self._post = post
        self._lock = threading.Lock()
        self._tokens: dict[str, tuple[str, float]] = {}
        """Each token and its expiry, by scope if a scope has credentials of its own."""

    def headers(self, values: Mapping[str, str], deadline: Deadline) -> dict[str, str]:
        auth = self._options.auth
        headers: dict[str, str] = self._secrets.fill_all(dict(self._options.headers), values)
        if isinstance(auth, BearerAuth):
            headers["Authorization"] = f"Bearer {self._secret(auth.token, values)}"
        elif isinstance(auth, BasicAuth):
            user = self._secrets.fill(auth.username, values)
            headers["Authorization"] = self._basic(user, self._secret(auth.password, values))
        elif isinstance(auth, ApiKeyAuth) and auth.header:
            headers[auth.header] = self._secret(auth.key, values)
        elif isinstance(auth, OAuth2):
            headers["Authorization"] = f"Bearer {self._access_token(auth, values, deadline)}"
        return headers

    def params(self, values: Mapping[str, str]) -> dict[str, Any]:
        auth = self._options.auth
        params: dict[str, Any] = self._secrets.fill_all(dict(self._options.params), values)
        if isinstance(auth, ApiKeyAuth) and auth.param:
            params[auth.param] = self._secret(auth.key, values)
        return params

    def refused(self, authorization: str | None) -> None:
        """Forget the token that got a 401, unless another scope has renewed it already."""
        for owner, (token, _) in list(self._tokens.items()):
            if authorization == f"Bearer {token}":
                self._tokens[owner] = token, 0.0

    def _secret(self, template: str, values: Mapping[str, str]) -> str:
        return self._secrets.remember(self._secrets.fill(template, values))

    def _basic(self, user: str, password: str) -> str:
        pair = f"{user}:{password}".encode("utf-8", "surrogateescape")
        return f"Basic {self._secrets.remember(b64encode(pair).decode())}"

    def _access_token(self, auth: OAuth2, values: Mapping[str, str], deadline: Deadline) -> str:
        if not deadline.until(lambda: self._lock.acquire(timeout=0.1), pause=0):
            raise Expired
        try:
            owner = values.get("scope", "") if "{scope}" in repr(auth) else ""
            text, expiry = self._tokens.get(owner, ("", 0.0))
            if time.monotonic() >= expiry:
                token = self._post(self._token_call(auth, values), deadline, _read_token)
                text = self._secrets.remember(token.access_token)
                lifetime = token.expires_in or float("inf")
                self._tokens[owner] = text, time.monotonic() + lifetime * _TOKEN_LIFE_USED
            return text
        except RateLimited:
            raise
        except RequestFailed as error:
            cause = self._secrets.scrub(str(error))
            raise type(error)(f"no token from {shown(auth.token_url)}: {cause}") from None
        finally:
            self._lock.release()

    def _token_call(self, auth: OAuth2, values: Mapping[str, str]) -> Call:
        client, secret = (
            self._secrets.fill(auth.client_id, values),
            self._secret(auth.client_secret, values),
        )
        fields = {"grant_type": "client_credentials"}
        for name, value in (("scope", auth.scope), ("audience", auth.audience)):
            if value:
                fields[name] = self._secrets.fill(value, values)
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if auth.send_in == "body":
            fields |= {"client_id": client, "client_secret": secret}
        else:
            headers["Authorization"] = self._basic(quote(client, safe=""), quote(secret, safe=""))
        return Call(
            address(auth.token_url, self._secrets, **values), "POST", form(fields).encode(), headers
        )


def _read_token(_response: object, chunks: Iterator[bytes]) -> _Token:
    body = b""
    for chunk in chunks:
        if len(body := body + chunk) > _TOKEN_REPLY_BYTES_MAX:
            raise RequestFailed("the reply is too long to be a token")
    reply = None
    try:
        reply = msgspec.json.decode(body, type=dict)
        return msgspec.convert(reply, _Token, strict=False)
    except NOT_JSON:
        raise RequestFailed(
            error_words(reply) or "the reply is not JSON with an `access_token`"
        ) from None
