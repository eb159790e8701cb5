"""JSON and JSON Lines: each row in its own bytes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import msgspec

from streams.core.rows.canonical import lines_of
from streams.sources.formats.blocks import RowBlock, Unreadable, in_blocks
from streams.sources.formats.columns import skipper
from streams.sources.formats.content import LINE_ENDS, SourceFile
from streams.sources.formats.envelope import ENVELOPE
from streams.sources.formats.items import Contradiction, Item, Items, NoLineEnd, Partial
from streams.sources.formats.json_scanner import Scanner
from streams.sources.formats.json_shapes import Shape
from streams.sources.formats.json_walk import JsonWalk, Run

_GAPS_MAX = 4096
_JSON_FEED = "https://jsonfeed.org/version/"
"""How the `version` of a JSON Feed begins. Like RSS, it lists only its latest items."""
_SINGLE = "there is one object in place of a list of rows: if that is right, set single_row = true"


def read_json(file: SourceFile) -> Items:
    return in_blocks(_items(file))


def _items(file: SourceFile) -> Iterator[tuple[int, bytes] | Item]:
    settings, shape = file.settings, Shape(file)
    walk = JsonWalk(
        Scanner(file.content.utf8()),
        settings.rows_at or "",
        named=settings.name_as is not None,
        is_row=shape.has_key,
    )
    gaps: dict[bytes | None, str] = {}
    for run in walk.runs(file.wanted, shape.carried, file.picked):
        if run.gap:
            mark = shape.parent_of(run) if len(gaps) < _GAPS_MAX else None
            gaps.setdefault(None if mark in gaps else mark, run.gap)
        else:
            yield from _rows(run, shape, file.content.encoding)
    for mark, gap in gaps.items():
        yield Contradiction(f"a parent has no rows at `{settings.rows_at}`: {gap}", mark)
    if walk.more_at:
        yield Contradiction(f"a parent says at `{walk.more_at}` that it has more rows")
    elif walk.is_single and not settings.single_row:
        yield Contradiction(_SINGLE)
    version = str(file.picked.get(ENVELOPE, {}).get("version"))
    if version.startswith(_JSON_FEED) and settings.partial is None:
        yield Partial()


def _rows(run: Run, shape: Shape, encoding: str) -> Iterator[tuple[int, bytes] | Item]:
    has_breaks = b"\n" in run.text or b"\r" in run.text
    try:
        rows = list(map(_on_one_line, run.items)) if has_breaks else run.items
    except (msgspec.DecodeError, RecursionError) as error:
        # The scanner gives several items at once only if all of them are well formed.
        shape.take_header(run)
        yield Unreadable.recoded(
            run.text, f"the row is not valid JSON: {error}", run.line, encoding
        )
        return
    lines = _Lines(run.line, run.text, run.items)
    start = shape.take_header(run)
    if shape.applies(run):
        yield from shape.rows(run, zip(lines[start:], rows[start:], strict=True))
    elif len(rows) == 1 and encoding == "utf-8":
        yield run.line, rows[0]
    else:
        yield RowBlock(rows, lines, encoding=encoding)


class _Lines(Sequence[int]):
    """The line of each item in a run of them, counted only if someone asks."""

    def __init__(self, first: int, run: bytes, items: list[bytes]) -> None:
        self._first = first
        self._run = run
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._counted[index]

    @cached_property
    def _counted(self) -> list[int]:
        lines, line, start, end = [], self._first, 0, 0
        for item in self._items:
            at = self._run.find(item, end)
            line += self._run.count(b"\n", start, at)
            start, end = at, at + len(item)
            lines.append(line)
        return lines


def _on_one_line(item: bytes) -> bytes:
    if item.find(b"\n") < 0 and item.find(b"\r") < 0:
        return item
    return msgspec.json.format(item, indent=-1)


def read_json_lines(file: SourceFile) -> Items:
    first, skips = 1, skipper(file.settings.skip_lines)
    for text in file.content.blocks():
        records = lines_of(text)
        lines: range | list[int] = range(first, first + len(records))
        first += len(records)
        # One byte is found many times as fast as three.
        has_fence = any(mark in text and mark * 3 in text for mark in (b"`", b"~"))
        if file.settings.skip_lines or has_fence or not all(map(bytes.strip, records)):
            kept = [bool(r.strip()) and not skips(r.decode(errors="replace")) for r in records]
            lines, records = list(compress(lines, kept)), list(compress(records, kept))
        if records and not text.endswith(LINE_ENDS):  # such a block is the last line alone
            yield NoLineEnd()
        if records:
            yield RowBlock(records, lines, encoding=file.content.encoding)
