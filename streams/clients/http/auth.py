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
        self._token = ""
        self._expiry = 0.0

    def headers(self, values: Mapping[str, str], deadline: Deadline) -> dict[str, str]:
        auth = self._options.auth
        headers: dict[str, str] = self._secrets.fill_all(dict(self._options.headers), values)
        if isinstance(auth, BearerAuth):
            headers["Authorization"] = f"Bearer {self._secret(auth.token)}"
        elif isinstance(auth, BasicAuth):
            user = self._secrets.fill(auth.username)
            headers["Authorization"] = self._basic(user, self._secret(auth.password))
        elif isinstance(auth, ApiKeyAuth) and auth.header:
            headers[auth.header] = self._secret(auth.key)
        elif isinstance(auth, OAuth2):
            headers["Authorization"] = f"Bearer {self._access_token(auth, deadline)}"
        return headers

    def params(self, values: Mapping[str, str]) -> dict[str, Any]:
        auth = self._options.auth
        params: dict[str, Any] = self._secrets.fill_all(dict(self._options.params), values)
        if isinstance(auth, ApiKeyAuth) and auth.param:
            params[auth.param] = self._secret(auth.key)
        return params

    def refused(self, authorization: str | None) -> None:
        """Forget the token that got a 401, unless another scope has renewed it already."""
        if authorization == f"Bearer {self._token}":
            self._expiry = 0.0

    def _secret(self, template: str) -> str:
        return self._secrets.remember(self._secrets.fill(template))

    def _basic(self, user: str, password: str) -> str:
        pair = f"{user}:{password}".encode("utf-8", "surrogateescape")
        return f"Basic {self._secrets.remember(b64encode(pair).decode())}"

    def _access_token(self, auth: OAuth2, deadline: Deadline) -> str:
        if not deadline.until(lambda: self._lock.acquire(timeout=0.1), pause=0):
            raise Expired
        try:
            if time.monotonic() >= self._expiry:
                token = self._post(self._token_call(auth), deadline, _read_token)
                self._token = self._secrets.remember(token.access_token)
                life = token.expires_in or float("inf")
                self._expiry = time.monotonic() + life * _TOKEN_LIFE_USED
            return self._token
        except RateLimited:
            raise
        except RequestFailed as error:
            cause = self._secrets.scrub(str(error))
            raise type(error)(f"no token from {shown(auth.token_url)}: {cause}") from None
        finally:
            self._lock.release()

    def _token_call(self, auth: OAuth2) -> Call:
        client, secret = self._secrets.fill(auth.client_id), self._secret(auth.client_secret)
        fields = {"grant_type": "client_credentials"}
        for name, value in (("scope", auth.scope), ("audience", auth.audience)):
            if value:
                fields[name] = self._secrets.fill(value)
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if auth.send_in == "body":
            fields |= {"client_id": client, "client_secret": secret}
        else:
            headers["Authorization"] = self._basic(quote(client, safe=""), quote(secret, safe=""))
        return Call(address(auth.token_url, self._secrets), "POST", form(fields).encode(), headers)


def _read_token(_response: object, chunks: Iterator[bytes]) -> _Token:
    body = b""
    for chunk in chunks:
        if len(body := body + chunk) > _TOKEN_REPLY_BYTES_MAX:
            raise RequestFailed("the reply is too long to be a token")
    reply = None
    try:
        reply = msgspec.json.decode(body, type=dict)
        return msgspec.convert(reply, _Token, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise RequestFailed(
            error_words(reply) or "the reply is not JSON with an `access_token`"
        ) from None
