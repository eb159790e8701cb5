"""Values, times, counts and health as the pages put them. All of it is text."""

import re
import time
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec

from streams.core.health import NOTICES, Status, moment, moment_text, span
from streams.core.protocol.delta_filter import with_parents
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import fields_of
from streams.feed.file import Feed
from streams.queries.field_changes import FieldChange, field_changes, shortened
from streams.queries.polls import Poll
from streams.queries.status import BAD_STATES, state_of
from streams.service.log import printable

_SHORT_CHARS, _SUMMARY_CHARS = 24, 64
_EMPTY = ("null", '""', "[]", "{}")
_WORD = re.compile(r"\s*(?:[0-9A-Za-z\u00c0-\u052f]+(?:\.[0-9]+)?|\S)|\s+")
Pieces = list[tuple[str, bool]]
"""Each piece of a text, and whether it is marked. An absent value has none."""
_REVIEWED = ("deletes_withheld", "changes_held_back", "rows_quarantined", "dead_letters")
_STALE_SECONDS = 30
_OUTLIER_TIMES = 20


class Edit(NamedTuple):
    path: str
    old: Pieces
    new: Pieces
    is_long: bool


class Summary(NamedTuple):
    cells: list[tuple[str, str]]
    more: int


def edits(delta: DeltaRecord, most: int, chars_max: int) -> list[Edit]:
    found = field_changes(delta.before or "{}", delta.after or "{}", delta.changed_fields[:most])
    return [_edit(change, chars_max) for change in found]


def cells(row: str | msgspec.Raw | None, chars_max: int) -> list[tuple[str, str]]:
    """Each field's dotted path and its value."""
    return [(path, _shown(value, chars_max)) for path, value in _leaves(row or "{}")]


def summary(row: str | msgspec.Raw | None, feed: Feed, most: int) -> Summary:
    """The fields that say most about a row: those with a value, and first those beside its key."""
    parent = "".join(feed.key[0].rpartition(".")[:2])
    left_out = {*feed.key, *feed.policy.ignore}
    found = [leaf for leaf in _leaves(row or "{}") if left_out.isdisjoint(with_parents([leaf[0]]))]
    found.sort(key=lambda leaf: (leaf[1] in _EMPTY, not leaf[0].startswith(parent)))
    shown = [(path.removeprefix(parent), _shown(it, _SUMMARY_CHARS)) for path, it in found[:most]]
    return Summary(shown, len(found) - len(shown))


def _leaves(text: str | msgspec.Raw, parent: str = "") -> Iterator[tuple[str, str]]:
    for name, raw in fields_of(text).items():
        value = bytes(raw).decode()
        if value.startswith("{") and value[1:-1].strip():
            yield from _leaves(raw, f"{parent}{name}.")
        else:
            yield parent + name, value


def _shown(value: str, chars_max: int) -> str:
    return printable(shortened(_unquoted(value), chars_max))


def _edit(change: FieldChange, chars_max: int) -> Edit:
    """Quotes are dropped unless they tell a text from another kind of value."""
    texts = [change.before, change.after]
    if all(text in (None, "null") or str(text).startswith('"') for text in texts):
        texts = [text and _unquoted(text) for text in texts]
    parts = FieldChange(change.path, *texts).excerpts(chars_max)
    old, new = (printable("".join(part)) for part in parts)
    is_long = bool(old and new) and max(len(old), len(new)) > _SHORT_CHARS
    if (is_long or (" " in old and " " in new)) and (marked := _marked(old, new)):
        return Edit(change.path, *marked, is_long)
    return Edit(change.path, [(old, False)] * bool(old), [(new, False)] * bool(new), is_long)


def _marked(old: str, new: str) -> tuple[Pieces, Pieces] | None:
    """None if they have nothing in common, since marking everything says nothing."""
    words = _WORD.findall(old), _WORD.findall(new)
    steps = SequenceMatcher(None, *words, autojunk=False).get_opcodes()
    if not any(step[0] == "equal" for step in steps):
        return None
    sides: tuple[Pieces, Pieces] = [], []
    for kind, *ends in steps:
        for pieces, its, start, end in zip(sides, words, ends[::2], ends[1::2], strict=True):
            text = "".join(its[start:end])
            space = " " * (text[:1] == " " and text[1:2].strip() != "")
            pieces += [(space, False), (text[len(space) :], kind != "equal")] if text else []
    return sides


def _unquoted(value: str) -> str:
    text = msgspec.json.decode(value, type=str) if value.startswith('"') else ""
    return text if text and text == text.strip() and text != "null" else value


class Health(NamedTuple):
    tone: str
    words: str


def health(status: Status) -> Health:
    if status.removed:
        return Health("quiet", "Removed")
    if not status.healthy:
        return Health("bad", "Needs attention")
    return Health("warn", "Paused") if status.paused else Health("good", "Healthy")


def to_review(status: Status | None) -> int:
    return sum(one.code in _REVIEWED for one in status.findings) if status else 0


def totals(polls: list[Poll], ops: list[str]) -> list[int]:
    return [sum(getattr(poll.counts, op) for op in ops) for poll in polls]


def chart_top(counts: list[int]) -> int:
    """The count that fills a chart's height. A first load must not flatten every other column."""
    ranked = sorted(filter(None, counts), reverse=True) or [1]
    usual = ranked[len(ranked) // 2]
    return next(count for count in ranked if count <= _OUTLIER_TIMES * usual)


def row_query(scope: str, key: dict[str, str]) -> str:
    named = not any("=" in name for name in key)
    parts = [("key", f"{name}={text}" if named else text) for name, text in key.items()]
    return "?" + urlencode([("scope", scope)] * bool(scope) + parts)


def source_type(feed: Feed) -> str:
    """All that a page says of the source, whose address may hold a secret."""
    if feed.source is None:
        return "pushed" if feed.has_file else ""
    return str(feed.source.__struct_config__.tag)


def clock(at: str | float) -> str:
    return (at if isinstance(at, str) else moment_text(at))[:19].replace("T", " ")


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


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (edits, cells, health, to_review, source_type, clock, ago, due, counted)
} | {
    "summary": summary,
    "totals": totals,
    "chart_top": chart_top,
    "sentence": sentence,
    "span": span,
    "printable": printable,
    "shortened": shortened,
    "number": "{:,}".format,
}
GLOBALS: dict[str, Any] = {
    "row_query": row_query,
    "state_of": state_of,
    "is_stale": lambda status: time.time() - status.at > _STALE_SECONDS,
    "BAD_STATES": tuple(BAD_STATES.values()),
    "NOTICES": NOTICES,
    "REVIEWED": _REVIEWED,
}
