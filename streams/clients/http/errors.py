"""How a request fails, and the server's own words for it."""

from typing import Any

from streams.core.errors import StreamsError

_WORDS_CHARS_MAX = 2000
_TELLING = (
    *("error", "code", "errors", "error_description", "message", "msg"),
    *("title", "reason", "description", "info", "detail", "details"),
)


class RequestFailed(StreamsError):
    """A request failed. `status` is the reply's, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TransientError(RequestFailed):
    """A request failed, and the same request may succeed later."""


class RateLimited(TransientError):
    """The server asked for a wait that outlasts the deadline, so nothing was sent."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


def error_words(value: Any) -> str:
    """Return the codes and messages of a JSON error, on one line.

    A text is kept whole or left out, since half a secret could not be scrubbed.
    """
    return ": ".join(dict.fromkeys(_texts(value, depth=4)))


def _texts(value: Any, depth: int) -> list[str]:
    if isinstance(value, dict | list):
        parts = value[:3] if isinstance(value, list) else _telling_parts(value)
        return [text for part in parts if depth for text in _texts(part, depth - 1)]
    if value is None or isinstance(value, bool) or len(str(value)) > _WORDS_CHARS_MAX:
        return []
    text = " ".join(str(value).split())
    return [text] if text else []


def _telling_parts(members: dict[str, Any]) -> list[Any]:
    folded = {name.lower(): value for name, value in members.items()}
    return [folded[name] for name in _TELLING if name in folded]
