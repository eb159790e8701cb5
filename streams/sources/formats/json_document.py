"""JSON and JSON Lines: each row in its own bytes, or put together from where it is spread."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import msgspec

from streams.core.errors import BadRow, PollFailed
from streams.core.rows.canonical import (
    NOT_JSON,
    decode_exact,
    encode_exact,
    fields_of,
    items_of,
    lines_of,
)
from streams.core.rows.paths import EACH
from streams.sources.formats.blocks import RowBlock, Unreadable, in_blocks
from streams.sources.formats.columns import skipper
from streams.sources.formats.content import LINE_ENDS, SourceFile
from streams.sources.formats.envelope import ENVELOPE
from streams.sources.formats.items import Contradiction, Item, Items, NoLineEnd, Partial
from streams.sources.formats.json_scanner import Scanner
from streams.sources.formats.json_walk import JsonWalk, Run

_NAMING = ("fieldName", "name", "id", "label", "title")
_GAPS_MAX = 4096
_JSON_FEED = "https://jsonfeed.org/version/"
"""How the `version` of a JSON Feed begins. Like RSS, it lists only its latest items."""
_SINGLE = "there is one object in place of a list of rows: if that is right, set single_row = true"


def column_names(columns: Any) -> list[str] | None:
    """Return the names in a list of names, or of objects that each have one; else None."""
    if not (isinstance(columns, list) and columns):
        return None
    if all(isinstance(column, dict) for column in columns):
        member = next((name for name in _NAMING if all(name in c for c in columns)), None)
        columns = [column.get(member) for column in columns]
    return columns if all(isinstance(name, str) for name in columns) else None


class Shape:
    """Turns each item at `rows_at` into one whole object."""

    def __init__(self, file: SourceFile) -> None:
        settings = file.settings
        self._file = file
        self._carry = settings.carry
        self._name_as = settings.name_as
        self._has_header = settings.columns_at == f"{settings.rows_at or ''}.0".lstrip(".")
        self._columns_at = None if self._has_header else settings.columns_at
        self.carried = [*self._carry.values(), *filter(None, [self._columns_at])]
        """The paths whose values each run must come with."""
        self._given: Any = None
        self._names: list[str] | None = None

    def take_header(self, run: Run) -> int:
        """Learn the names of this run's columns. Returns how many of its items were no rows."""
        if columns := self._file.settings.columns:
            if self._names is None:
                self._use(list(columns))
            return 0
        if self._columns_at:
            given = run.carried.get(self._columns_at)
            if self._names is None or given != self._given:
                self._use(column_names(given))
                self._given = given
            return 0
        if not (run.opens_list and (self._has_header or run.items[0].startswith(b"["))):
            return 0
        try:
            names = column_names(decode_exact(run.items[0]))
        except NOT_JSON:
            names = None
        if not self._has_header and not (names and self.has_key(names)):
            self._names = None
            return 0
        self._use(names)
        return 1

    def has_key(self, names: list[str]) -> bool:
        added = [*self._carry, *filter(None, [self._name_as])]
        return not self._file.columns.missing([*names, *added], nested=True)

    def applies(self, run: Run) -> bool:
        return bool(self._names or self._carry or run.name is not None)

    def parent_of(self, run: Run) -> bytes | None:
        """Give what tells a run's parent from the others: its carried fields, if it has any."""
        values = {path: run.carried.get(path) for path in self._carry.values()}
        own = (v for path, v in values.items() if path.split(".").count(EACH) == run.depth)
        return encode_exact(values) if run.depth and any(v is not None for v in own) else None

    def rows(
        self, run: Run, items: Iterator[tuple[int, bytes]]
    ) -> Iterator[tuple[int, bytes] | Unreadable]:
        added = {name: run.carried.get(path) for name, path in self._carry.items()}
        added = {name: value for name, value in added.items() if value is not None}
        if self._name_as and run.name is not None:
            added[self._name_as] = run.name
        for line, item in items:
            try:
                yield line, encode_exact(_joined(added, self._fields(item, run)))
            except (BadRow, *NOT_JSON) as error:
                reason = (
                    error if isinstance(error, BadRow) else f"the row is not valid JSON: {error}"
                )
                yield Unreadable.recoded(item, reason, line, self._file.content.encoding)

    def _use(self, names: list[str] | None) -> None:
        if names is None:
            raise PollFailed(f"there is no list of names at `{self._file.settings.columns_at}`")
        spelled = self._file.columns.names(names, self._file.spellings)
        self._names = [name or f"column {at}" for at, name in enumerate(spelled, 1)]

    def _fields(self, item: bytes, run: Run) -> dict[str, msgspec.Raw]:
        if item.startswith(b"{"):
            return fields_of(item)
        if item.startswith(b"[") and self._names:
            cells = items_of(item)
            if len(cells) != len(self._names):
                raise BadRow(f"the row has {len(cells)} values, for {len(self._names)} columns")
            return dict(zip(self._names, cells, strict=True))
        if run.name is None:
            raise BadRow("the row is not a JSON object")
        return fields_of(b'{"value":%b}' % item)


def _joined(added: dict[str, Any], fields: dict[str, msgspec.Raw]) -> dict[str, Any]:
    for name in added.keys() & fields.keys():
        if str(decode_exact(fields[name])) != str(added[name]):
            raise BadRow(
                f"the row has its own, different {name!r}: "
                "choose another name in `carry` or `name_as`"
            )
    return added | fields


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
