"""Times, counts and health as the pages put them. All of it is text, which templates escape."""

import re
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from zlib import crc32

from streams.core.guard.columns import is_compared
from streams.core.health import NOTICES, Scope, Status, moment, moment_text, span
from streams.core.rows.instants import time_text
from streams.feed.file import Feed
from streams.monitor.verdicts import command
from streams.queries.field_changes import shortened
from streams.queries.polls import Poll
from streams.queries.status import BAD_STATES, state_of
from streams.web.values import cells, edit, edits, readable, summary

_REVIEWED = (
    *("deletes_withheld", "changes_held_back", "rows_quarantined"),
    *("sink_failing", "dead_letters"),
)
_STALE_SECONDS = 30
_OUTLIER_TIMES = 20
_NEED_CHOICES = ("replay", "subscriber remove", "quarantine dismiss")
"""Commands that messages name, and that a feed's file alone does not make whole."""
_BARE_COMMAND = re.compile(r"streams ([a-z][a-z-]*(?: [a-z][a-z-]*)?)(?: FEED)?( --.*)?")


class Badge(NamedTuple):
    tone: str
    words: str


def failing(status: Status) -> list[Scope]:
    """List the scopes whose source could not be read at the last try, paused or not."""
    scopes = status.polls.scopes if status.polls else []
    return [scope for scope in scopes if scope.failure and not scope.held_back]


def health(status: Status) -> Badge:
    if status.removed:
        return Badge("quiet", "Removed")
    paused_scopes = len({pause.scope for pause in status.pauses})
    paused = "Paused" if status.paused else f"{counted(paused_scopes, 'scope')} paused"
    if any(scope.paused for scope in failing(status)):
        return Badge("bad", f"{paused}, and failing")
    if not status.healthy:
        return Badge(
            "bad", f"{paused}, and needs attention" if paused_scopes else "Needs attention"
        )
    return Badge("warn", paused) if paused_scopes else Badge("good", "Healthy")


def source_health(status: Status) -> Badge:
    scopes = status.polls.scopes if status.polls else []
    if failed := len(failing(status)):
        return Badge("bad", "Failing" if failed == len(scopes) else f"{failed:,} failing")
    if any(scope.held_back for scope in scopes):
        return Badge("warn", "Held back")
    was_read = any(scope.finished_at for scope in scopes)
    return Badge("good", "Read") if was_read else Badge("quiet", "Not read yet")


def poller_health(status: Status, feed: Feed) -> Badge:
    codes = {finding.code for finding in status.findings}
    if status.paused:
        return Badge("warn", "Paused")
    if codes & {"poller_dead", "never_run"}:
        return Badge("bad", "Stopped")
    if "poll_slow" in codes:
        return Badge("bad", "Slow")
    if not (feed.timetable and status.next_poll_at):
        return Badge("quiet", "Nothing due" if feed.timetable else "On request")
    is_late = status.at - status.next_poll_at > _STALE_SECONDS
    return Badge("warn", "Overdue") if is_late else Badge("good", "On time")


def last_poll(status: Status) -> tuple[float, str] | None:
    """Return when the source was last tried, and what went wrong then, if anything."""
    tries = [
        (scope.began_at, "held back" if scope.held_back else "failed")
        if scope.failure
        else (scope.finished_at or 0, "")
        for scope in (status.polls.scopes if status.polls else [])
        if scope.failure or scope.finished_at
    ]
    return max(tries, default=None)


def outcome(poll: Poll) -> Badge:
    if poll.deletes_withheld:
        return Badge("warn", "Deletes withheld")
    tone = {"finished": "good", "not_modified": "good", "held_back": "warn"}.get(poll.outcome)
    return Badge(tone or "bad", poll.outcome.replace("_", " ").capitalize())


def totals(polls: list[Poll], ops: list[str]) -> list[int]:
    return [sum(getattr(poll.counts, op) for op in ops) for poll in polls]


def chart_top(counts: list[int]) -> int:
    """The count that fills a chart's height. A first load must not flatten every other column."""
    ranked = sorted(filter(None, counts), reverse=True) or [1]
    usual = ranked[len(ranked) // 2]
    return next(count for count in ranked if count <= _OUTLIER_TIMES * usual)


def source_type(feed: Feed) -> str:
    """All that a page says of the source, whose address may hold a secret."""
    if feed.source is None:
        return "pushed" if feed.has_file else ""
    return str(feed.source.__struct_config__.tag)


def runnable(code: str, feed: Feed | None) -> str:
    """Add the feed's file to a command that a message names without it."""
    match = _BARE_COMMAND.fullmatch(code)
    if not (match and feed) or match[2] == " --help" or match[1] == "ledger migrate":
        return code
    if match[1] in _NEED_CHOICES:
        return f"streams {match[1]} --help"
    return command(match[1], feed) + (match[2] or "")


def clock(at: str | float) -> str:
    return (at if isinstance(at, str) else moment_text(at))[:19].replace("T", " ")


def just_before(at: str) -> str:
    return time_text(datetime.fromisoformat(at) - timedelta(microseconds=1))


def as_typed(at: str, typed: str | None) -> str:
    """Return a time for a link: as it was typed, if that means the same on any day."""
    return typed if typed and at.startswith(typed) else at


def ago(at: str | float) -> str:
    seconds = time.time() - (moment(at) if isinstance(at, str) else at)
    return f"{span(seconds)} ago" if seconds >= 1 else "just now"


def due(at: float) -> str:
    seconds = at - time.time()
    if seconds >= 1:
        return f"in {span(seconds)}"
    return "due now" if -seconds < _STALE_SECONDS else "overdue"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    """A name that has to be typed keeps its case."""
    first = text.partition(" ")[0]
    return text[:1].upper() + text[1:] if first.isalpha() else text


def name_parts(name: str) -> list[str]:
    """Split a field's name where a line may break."""
    return re.split(r"(?<=[._])", name)


def named(value: str, name: str) -> tuple[str, str]:
    return name, value


def referred(schema: str) -> str | None:
    """Return the name of the first component that a piece of OpenAPI's JSON refers to."""
    match = re.search(r"#/components/schemas/(\w+)", schema)
    return match[1] if match else None


def slug(text: str) -> str:
    """Return a name for any text that is fit for an element's id."""
    return f"{crc32(text.encode(errors='replace')):08x}"


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(health, source_health, poller_health, failing, last_poll, outcome, source_type),
        *(edit, edits, cells, summary, readable, shortened),
        *(named, name_parts, referred, runnable, sentence, slug),
        *(totals, chart_top, counted, clock, just_before, as_typed, ago, due, span),
    )
} | {"number": "{:,}".format}
GLOBALS: dict[str, Any] = {
    "command": command,
    "is_compared": is_compared,
    "state_of": state_of,
    "is_stale": lambda status: time.time() - status.at > _STALE_SECONDS,
    "BAD_STATES": tuple(BAD_STATES.values()),
    "NOTICES": NOTICES,
    "REVIEWED": _REVIEWED,
}
