"""The HTTP client: one request with its credentials, redirects, retries and rate limits."""

import logging
import re
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from http.client import responses
from typing import TypeVar

import httpx2
import msgspec

from streams.clients.http.addresses import Call, ClientOptions, address, join, origin, with_params
from streams.clients.http.auth import Credentials
from streams.clients.http.connections import ConnectionPool, certificate_problem, tls_context
from streams.clients.http.errors import RateLimited, RequestFailed, TransientError, error_words
from streams.clients.http.waits import Pace, quota_reset, retry_after
from streams.core.errors import SettingsError
from streams.core.rows.canonical import NOT_JSON
from streams.feed.secrets import Secrets, has_scoped_secret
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
