"""How long to wait before a request: our own rate limit, and what a server asks for."""

import re
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from streams.clients.http.errors import RateLimited
from streams.service.deadline import Deadline, Expired

HOLD_SECONDS_MAX = 86_400
# No server asks for a wait of thirty years: so large a number is a Unix time.
_UNIX_TIME_MIN = 1e9
_PREFIXES = ("x-ratelimit-", "x-rate-limit-", "ratelimit-")
_STRUCTURED = re.compile(r"\b(?:r|remaining)=0 *[;,] *(?:t|reset)=([0-9]+)")


class Pace:
    """Spaces out a client's requests, and holds back those to a server that asked for a wait."""

    def __init__(self, per_second: float | None) -> None:
        self._gap = 1 / per_second if per_second else 0.0
        self._lock = threading.Lock()
        self._next = 0.0
        self._holds: dict[str, float] = {}

    def hold(self, origin: str, seconds: float) -> None:
        """Send nothing to `origin` for `seconds`."""
        now = time.monotonic()
        with self._lock:
            until = max(now + min(seconds, HOLD_SECONDS_MAX), self._holds.get(origin, 0))
            self._holds = {o: at for o, at in (self._holds | {origin: until}).items() if at > now}

    def wait(self, origin: str, deadline: Deadline) -> None:
        """Wait for a request's turn. Raises `RateLimited` at once if it is past the deadline."""
        if (held := self._holds.get(origin, 0) - time.monotonic()) > 0:
            if held > deadline.seconds_left:
                raise RateLimited(f"the server's rate limit asks for a wait of {held:,.0f} s", held)
            deadline.sleep(held)
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next)
            if turn > max(now, deadline.at):
                raise RateLimited("`requests_per_second` leaves no turn", turn - now)
            self._next = turn + self._gap
        if not deadline.sleep(turn - now):
            raise Expired


def http_date(text: str | None) -> float | None:
    try:
        moment = parsedate_to_datetime(text or "")
    except (ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(text or "")
        except ValueError:
            return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that `Retry-After` asks for, or None without that header."""
    return _seconds(headers["retry-after"], headers) if "retry-after" in headers else None


def quota_reset(headers: Mapping[str, str]) -> float | None:
    """Return the seconds until a used-up quota is reset, or None if it is not used up."""
    for prefix in _PREFIXES:
        if re.fullmatch(r"0+(\.0+)?", headers.get(f"{prefix}remaining", "").strip()):
            return _seconds(headers.get(f"{prefix}reset", ""), headers)
    match = _STRUCTURED.search(headers.get("ratelimit", ""))
    return _seconds(match[1], headers) if match else None


def _seconds(text: str, headers: Mapping[str, str]) -> float:
    """Read seconds, a date or a Unix time. A time is measured on the server's own clock."""
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)s?(?:, *\1)*", text.strip()):
        if (number := float(match[1])) < _UNIX_TIME_MIN:
            return number
        until: float | None = number / 1000 if number >= _UNIX_TIME_MIN * 1000 else number
    else:
        until = http_date(text.strip())
    now = http_date(headers.get("date")) or time.time()
    return 0.0 if until is None else max(until - now, 0.0)
