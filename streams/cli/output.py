"""Results on standard output: JSON lines for programs, and deltas and reports for people."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from streams.core.protocol.records import DeltaRecord
from streams.core.protocol.summary import Summary
from streams.core.rows.canonical import encode_exact, fields_of
from streams.core.rows.keys import key_label
from streams.queries.field_changes import Excerpt, field_changes, shortened
from streams.service.log import printable
from streams.service.poll_log import HELD_BACK_ADVICE, WITHHELD_ADVICE
from streams.service.progress import progress

if TYPE_CHECKING:  # Rich is slow to import, and `--json` needs none of it
    from rich.console import Console, RenderableType
    from rich.text import Text
# JSON lets these stand raw in a string: DEL, the C1 controls, and Unicode's line separators.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")
_UNSAFE_STARTS = b"\x7f", b"\xc2", b"\xe2"
_WRITE_BYTES = 8 << 10
T = TypeVar("T")
_feed = ContextVar("feed", default="")
if TYPE_CHECKING:
    from streams.queries.net_changes import NetChange

STYLES = {"new": "green", "changed": "yellow", "deleted": "red"}
_REASONS_MAX = 10
_HELD_ADVICE = (
    "under a legal hold until `streams hold release`, or erased until `streams ledger erase --lift`"
)


@contextmanager
def naming_feed(name: str) -> Iterator[None]:
    """Put a feed's name in each JSON object and above each table, to tell several feeds apart."""
    token = _feed.set(name)
    try:
        yield
    finally:
        _feed.reset(token)


def print_heading() -> None:
    """Name the feed whose lines follow, if it is one of several."""
    if feed := _feed.get():
        say((feed, "bold"))


def print_json(objects: Iterable[Any]) -> None:
    feed, lines = _feed.get(), bytearray()
    with _printing(objects) as ready:
        try:
            for item in ready:
                lines += encode_exact(
                    {"feed": feed} | fields_of(encode_exact(item)) if feed else item
                )
                lines += b"\n"
                if len(lines) > _WRITE_BYTES:
                    _write_lines(lines)
        finally:
            _write_lines(lines)
        sys.stdout.buffer.flush()


@contextmanager
def _printing(items: Iterable[T]) -> Iterator[Iterable[T]]:
    """Hide the progress while items go to a terminal, but not while the first is worked out."""
    rest = iter(items)
    first = list(islice(rest, 1))
    with progress.hidden(is_terminal=sys.stdout.isatty()):
        yield chain(first, rest)


def _write_lines(lines: bytearray) -> None:
    text = bytes(lines)
    lines.clear()
    if any(start in text for start in _UNSAFE_STARTS):
        text = _UNSAFE.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), text)
    sys.stdout.buffer.write(text)


@cache
def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def line(*parts: str | tuple[str, str]) -> "Text":
    """One line. A part is text, or text and its style. No control character gets through."""
    from rich.text import Text

    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    styled = ((printable(text), style) for text, style in pairs)
    return Text.assemble(*styled, no_wrap=False, overflow="fold")


def say(*parts: str | tuple[str, str]) -> None:
    show([line(*parts)])


def show(parts: Iterable["RenderableType"]) -> None:
    """Print lines, which the terminal wraps, and tables, which are fitted to it."""
    from rich.text import Text

    with _printing(parts) as ready:
        for part in ready:
            console().print(part, soft_wrap=isinstance(part, Text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.table import Table

    print_heading()
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(line(str(cell)) for cell in row))
    with progress.hidden():
        console().print(table, soft_wrap=False, width=None if sys.stdout.isatty() else 10_000)


def print_csv(rows: Iterable[Sequence[str]]) -> None:
    shown = printable if sys.stdout.isatty() else str
    with (
        _printing(rows) as ready,
        open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out,
    ):
        csv.writer(out).writerows(map(shown, cells) for cells in ready)


def brief(time: str) -> str:
    """One of our own times, to the second."""
    return re.sub(r"\.\d+Z$", "Z", time)


def print_delta(delta: DeltaRecord) -> None:
    print_change(delta, f"v{delta.version} {brief(delta.polled_at)}")


def print_change(change: "DeltaRecord | NetChange", note: str) -> None:
    say(
        (f"{change.op:8}", STYLES[change.op]),
        (key_label(change.scope, change.key), "bold"),
        (f"  {note}", "dim"),
    )
    print_rows(change.before, change.after, change.changed_fields)


def print_rows(before: str | None, after: str | None, changed_fields: list[str]) -> None:
    """A new or deleted row, or else each changed field, with the part that differs in bold."""
    if before is None or after is None:
        say("        ", (shortened(after or before or ""), "dim"))
        return
    for change in field_changes(before, after, changed_fields):
        old, new = change.excerpts()
        say(f"        {change.path}: ", *_marked(old, "red"), " → ", *_marked(new, "green"))


def _marked(value: Excerpt, colour: str) -> list[tuple[str, str]]:
    if not any(value):
        return [("(absent)", colour)]
    return [(value.lead, colour), (value.differing, f"bold {colour}"), (value.trail, colour)]


def count_parts(summary: Summary) -> list[str | tuple[str, str]]:
    counts = msgspec.structs.asdict(summary.counts)
    shown = [name for name in counts if counts[name] or name in (*STYLES, "unchanged")]
    parts: list[str | tuple[str, str]] = []
    for name in shown:
        style = STYLES.get(name, "") if counts[name] else "dim"
        parts += [", " if parts else "", (f"{counts[name]:,} {name.replace('_', ' ')}", style)]
    scopes = f" in {summary.polls:,} scopes" if summary.polls != 1 else ""
    return [f"{summary.counts.rows:,} rows{scopes}: ", *parts]


def print_summary(summary: Summary) -> None:
    if summary.outcome == "not_modified" and not summary.counts.rows:
        say((summary.feed, "bold"), ": the source says that nothing changed")
    else:
        say((summary.feed, "bold"), ": ", *count_parts(summary))
    if summary.outcome == "held_back":
        say(("  held back", "bold yellow"), f": {HELD_BACK_ADVICE}")
    elif not summary.complete:
        say((f"  {summary.outcome}", "bold red"))
    for reason in summary.reasons[:_REASONS_MAX]:
        say("  ", (reason, "yellow"))
    if len(summary.reasons) > _REASONS_MAX:
        say(f"  and {len(summary.reasons) - _REASONS_MAX} more: --json lists them all")
    if summary.deletes_withheld:
        moving_key = summary.storm is not None and summary.storm.kind == "key"
        say(("  deletes withheld", "bold yellow"), "" if moving_key else f": {WITHHELD_ADVICE}")
    if summary.counts.held or summary.counts.deletes_held:
        say(("  held", "bold"), f": {_HELD_ADVICE}")
    if summary.storm:
        say(("  change storm", "bold yellow"), f": {summary.storm.message}")
