"""Our log: an event's name and its fields.

Inside another program, events go to the `logging` logger "streams", and that program decides what
becomes of them. The command line calls `log.write_to_standard_error`, for JSON lines, or plain
lines if that is a terminal.
"""

import logging
import sys
import traceback
from collections.abc import Callable, MutableMapping
from pathlib import PurePath
from typing import Any

import orjson

from streams.core.errors import StreamsError
from streams.service.deadline import now_text
from streams.service.progress import progress

hushed: set[str] = set()
"""Events that a command shows in its own way."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal only shows them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def explain(error: BaseException) -> str:
    """An error's message. Another library's may hold a secret, so only its place is given."""
    if isinstance(error, StreamsError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    lines = " < ".join(f"{PurePath(at.filename).name}:{at.lineno}" for at in reversed(frames))
    return f"an unexpected {type(error).__name__} at {lines}"


def _plain(start: str, fields: MutableMapping[str, Any]) -> str:
    shown = (f"{name}={value}" for name, value in fields.items() if value not in ("", None, []))
    return printable(" ".join([start, *shown]))


def _to_host(level: int, event: str, /, **fields: Any) -> None:
    logger = logging.getLogger("streams")
    if logger.isEnabledFor(level):
        logger.log(level, "%s", _plain(event, fields), extra={"event": event, "fields": fields})


def _write_line(_logger: object, _method: str, event: MutableMapping[str, Any]) -> str:
    """Write an event to standard error. It has the form of a structlog processor."""
    if sys.stderr.isatty():
        when, level = event.pop("timestamp")[11:19], event.pop("level")
        line = _plain(f"{when} {level:7} {event.pop('event')}", event)
    else:
        try:
            line = orjson.dumps(event, default=str).decode()
        except TypeError:  # a lone surrogate, or an integer past 64 bits
            import json

            line = json.dumps(event, default=str, separators=(",", ":"))
    with progress.hidden():
        sys.stderr.write(line + "\n")
        sys.stderr.flush()
    return line


def _to_standard_error(level: int, event: str, /, **fields: Any) -> None:
    name = logging.getLevelName(level).lower()
    _write_line(None, name, fields | {"event": event, "level": name, "timestamp": now_text()})


class Log:
    def __init__(self) -> None:
        self._write: Callable[..., None] = _to_host

    @property
    def owns_process(self) -> bool:
        """Whether this is our own command, and not another program that imports us."""
        return self._write is not _to_host

    def write_to_standard_error(self) -> None:
        """Take over this process's log."""
        # Or its remarks on a lost connection, which we report ourselves, would be no JSON lines.
        logging.getLogger("psycopg").addHandler(logging.NullHandler())
        self._write = _to_standard_error

    def hand_to_structlog(self) -> None:
        """Log a service through structlog. Importing it takes a fifth of a small poll's time."""
        import structlog

        steps = structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")
        bound = structlog.make_filtering_bound_logger("info")
        self._write = structlog.wrap_logger(
            structlog.ReturnLogger(), [*steps, _write_line], bound
        ).log

    def info(self, event: str, /, **fields: Any) -> None:
        self._log(logging.INFO, event, fields)

    def warning(self, event: str, /, **fields: Any) -> None:
        self._log(logging.WARNING, event, fields)

    def error(self, event: str, /, **fields: Any) -> None:
        self._log(logging.ERROR, event, fields)

    def _log(self, level: int, event: str, fields: dict[str, Any]) -> None:
        if event not in hushed:
            self._write(level, event, **fields)


log = Log()
