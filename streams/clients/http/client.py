"""The HTTP client: one request with its credentials, redirects, retries and rate limits."""

import logging
import re
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from http.client import responses
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from streams.clients.http.addresses import (
    Call,
    ClientOptions,
    address,
    form,
    join,
    origin,
    with_params,
)
from streams.clients.http.connections import ConnectionPool, certificate_problem, tls_context
from streams.clients.http.errors import RateLimited, RequestFailed, TransientError, error_words
from streams.clients.http.waits import Pace, quota_reset, retry_after
from streams.core.errors import SettingsError
from streams.core.rows.canonical import NOT_JSON
from streams.feed.secrets import Secrets, has_scoped_secret, shown
from streams.feed.source_settings import ApiKeyAuth, BasicAuth, BearerAuth, OAuth2
from streams.service.backoff import Retries
from streams.service.deadline import Deadline, Expired

Result = TypeVar("Result")
Use = Callable[[httpx2.Response, Iterator[bytes]], Result]

FIRST_PAUSE_SECONDS = 0.4
_PAUSE_SECONDS_MAX = 5.0
_REDIRECTS_MAX = 10
_ERROR_BYTES_MAX = 1 << 16
_TRANSIENT = {408, 425, 429, 500, 502, 503, 504, *range(520, 525)}
_WHOLE = {200, 201, 203}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_DEFAULT_HEADERS = {
    "User-Agent": "snapshot-streams",
    "Accept": "*/*",
    "Accept-Encoding": "gzip, deflate",
}
_ADVICE = {401: ": check the credentials", 403: ": check what the credentials may read"}

# Its INFO lines hold whole addresses, and so any key that is sent as a parameter.
logging.getLogger("httpx2").setLevel(logging.WARNING)
_TOKEN_REPLY_BYTES_MAX = 1 << 20
_TOKEN_LIFE_USED = 0.9


class Client:
    """Sends requests. It is safe to share between threads, and keeps no cookies."""

    def __init__(
        self,
        options: ClientOptions,
        secrets: Secrets,
        on_retry: Callable[[Call, TransientError], object] = lambda _call, _error: None,
    ) -> None:
        self.secrets = secrets
        self._options = options
        self._on_retry = on_retry
        self.pace = Pace(options.requests_per_second)
        self._credentials = Credentials(options, secrets, self._post_for_token)
        self._lock = threading.Lock()
        self._pools: dict[bool, ConnectionPool] = {}
        # So that a wrong setting shows now, rather than in each request.
        secrets.fill_all(msgspec.to_builtins([options.auth, options.headers, options.params]))
        if not has_scoped_secret(options.url):
            self.home(dict.fromkeys(re.findall(r"(?<!\$)\{(\w+)\}", options.url), "a"))
        self._pool(trusted=True)

    def home(self, values: Mapping[str, str] | None = None) -> httpx2.URL:
        """Return the `url` option, filled in."""
        return address(self._options.url, self.secrets, **(values or {}))

    def fetch(
        self, call: Call, deadline: Deadline, use: Use[Result], also: Container[int] = ()
    ) -> Result:
        """Return what `use` makes of a reply with status 200, 201, 203, or one in `also`.

        If the body breaks off, `use` is called again with that of a new reply. Raises
        `RequestFailed` (a `TransientError` if the retries ran out), or `Expired`.
        """
        renewed, tries = False, 0

        def attempt() -> Result:
            nonlocal renewed
            while True:
                with self._follow(call, deadline) as response:
                    if response.status_code != 401 or renewed:
                        return self._finish(response, deadline, use, also)
                renewed = True
                self._credentials.refused(response.request.headers.get("Authorization"))

        def on_failure(failure: TransientError, pause: float) -> float:
            nonlocal tries
            tries += 1
            if isinstance(failure, RateLimited):
                raise failure
            if deadline.expired:
                raise Expired from None
            if tries > self._options.retries or pause > deadline.seconds_left:
                tried = f"{failure} (tried {tries} time{'s' * (tries > 1)})"
                raise TransientError(tried, failure.status) from None
            self._on_retry(call, failure)
            return pause

        retries = Retries(FIRST_PAUSE_SECONDS, _PAUSE_SECONDS_MAX, deadline)
        return retries.run(attempt, TransientError, on_failure)

    def close(self) -> None:
        """Close the connections. A later request reads the certificates again."""
        while self._pools:
            self._pools.popitem()[1].close()

    def _post_for_token(self, call: Call, deadline: Deadline, use: Use[Result]) -> Result:
        """One try: the request that needs the token does the retrying."""
        with self._send(call, deadline, trusted=True) as response:
            return self._finish(response, deadline, use, ())

    @contextmanager
    def _follow(self, call: Call, deadline: Deadline) -> Iterator[httpx2.Response]:
        """Yield the reply at the end of the redirects."""
        for _ in range(_REDIRECTS_MAX + 1):
            with self._send_with_credentials(call, deadline) as response:
                if not (call.follow and response.has_redirect_location):
                    yield response
                    return
            url = join(call.url, response.headers["Location"])
            as_get = call.method == "POST" and response.status_code == 303
            if call.method == "POST" and response.status_code in (301, 302):
                as_get = url.path != call.url.path
            call = Call(url, values=call.values) if as_get else replace(call, url=url)
        raise RequestFailed(f"more than {_REDIRECTS_MAX} redirects in a row")

    def _send_with_credentials(
        self, call: Call, deadline: Deadline
    ) -> AbstractContextManager[httpx2.Response]:
        home = self.home(call.values)
        # An upgrade to HTTPS on the same host and the usual ports is no other party.
        if origin(call.url) in (origin(home), origin(home.copy_with(scheme="https"))):
            url = with_params(call.url, self._credentials.params(call.values))
            if home.userinfo:
                url = url.copy_with(userinfo=home.userinfo)
            headers = call.headers | self._credentials.headers(call.values, deadline)
            return self._send(replace(call, url=url, headers=headers), deadline, trusted=True)
        if call.body or self.secrets.occur_in(call.url.query.decode()):
            raise RequestFailed(
                f"the server leads to {origin(call.url)}, another origin, "
                "which is sent neither a body nor a secret: set `url` to it if you trust it"
            )
        return self._send(call, deadline, trusted=False)

    @contextmanager
    def _send(self, call: Call, deadline: Deadline, trusted: bool) -> Iterator[httpx2.Response]:
        self.pace.wait(origin(call.url), deadline)
        headers = httpx2.Headers(_DEFAULT_HEADERS, encoding="utf-8")
        for name, value in (call.headers | call.conditions(call.url)).items():
            if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise SettingsError(f"the header {name!r} holds a character that cannot be sent")
            headers[name] = value.strip()
        request = httpx2.Request(call.method, call.url, headers=headers, content=call.body)
        response = None
        try:
            with self._pool(trusted).exchange(request, self._options.timeout, deadline) as response:
                if wait := _wait_asked(response):
                    self.pace.hold(origin(call.url), wait)
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            if response is not None:  # not the connection's, but that of whoever used the reply
                raise
            if isinstance(error, httpx2.TimeoutException):
                raise TransientError("no answer within `timeout`") from None
            if problem := certificate_problem(error, self._options.tls):
                raise RequestFailed(problem) from None
            raise TransientError(f"the connection failed: {self.secrets.describe(error)}") from None

    def _finish(
        self, response: httpx2.Response, deadline: Deadline, use: Use[Result], also: Container[int]
    ) -> Result:
        status = response.status_code
        if status in _WHOLE or status in also:
            return use(response, self._body(response, deadline))
        answer = f"the server answered {status} {responses.get(status, '')}".rstrip()
        words = self._error_words(response, deadline) if self._options.quotes_errors else ""
        if words := self.secrets.scrub(words)[:500]:
            answer += f" ({words})"
        if status == 403 and _wait_asked(response) is not None:
            raise TransientError(f"{answer}: its rate limit is used up", status)
        if status in _TRANSIENT:
            raise TransientError(answer, status)
        raise RequestFailed(answer + _ADVICE.get(status, ""), status)

    def _error_words(self, response: httpx2.Response, deadline: Deadline) -> str:
        body, soon = b"", deadline.within(self._options.timeout)
        with suppress(TransientError, Expired, *NOT_JSON):
            for chunk in self._body(response, soon):
                if len(body := body + chunk) > _ERROR_BYTES_MAX:
                    return ""
            return error_words(msgspec.json.decode(body, type=dict))
        return ""

    def _body(self, response: httpx2.Response, deadline: Deadline) -> Iterator[bytes]:
        try:
            for chunk in response.iter_bytes():
                if deadline.expired:
                    break
                yield chunk
        except (httpx2.HTTPError, OSError) as error:
            cause = self.secrets.describe(error)
            raise TransientError(f"the reply was cut short: {cause}") from None
        if deadline.expired:
            raise Expired

    def _pool(self, trusted: bool) -> ConnectionPool:
        """Another origin gets connections of its own, without the client certificate."""
        with self._lock:
            if trusted not in self._pools:
                tls = tls_context(self._options.tls, self.secrets, with_certificate=trusted)
                self._pools[trusted] = ConnectionPool(tls)
            return self._pools[trusted]


def _wait_asked(response: httpx2.Response) -> float | None:
    """Return the seconds for which the server wants no request, or None if it does not say."""
    asked = retry_after(response.headers) if response.is_error else None
    return quota_reset(response.headers) if asked is None else asked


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
