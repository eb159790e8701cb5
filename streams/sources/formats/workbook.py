"""One sheet of an xlsx workbook. Cells become the text that a CSV export would hold."""

import datetime
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from streams.core.errors import BadRow, PollFailed, needing_extra
from streams.core.rows.canonical import encode_exact, number_text
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.columns import (
    FOOTER_ROWS,
    HEADER_SEARCH_ROWS,
    TOTALS,
    Header,
    skipper,
    totals_among,
)
from streams.sources.formats.content import SourceFile
from streams.sources.formats.items import Items
from streams.sources.formats.workbook_cells import CELLS_MAX, prepared

SHEETS = "sheets"
"""Picked at this path: the names of the visible sheets."""
_Rows = Iterator[Sequence[object]]


def read_workbook(file: SourceFile) -> Items:
    return in_blocks(_numbered(file))


def _numbered(file: SourceFile) -> Iterator[tuple[int, bytes] | Unreadable]:
    skips = skipper(file.settings.skip_lines)
    number, titles, rows = _find_table(file)
    header = Header(file.columns, titles, file.spellings)
    commas = [at for at, name in enumerate(header.names) if name in file.columns.with_comma]
    last: deque[tuple[int, list[str]]] = deque()
    for line, cells in enumerate(rows, number + 1):
        if line % 4096 == 0:
            file.content.allowance.check(0)
        texts = _texts(cells, commas)
        try:
            if not skips(",".join(texts)) and header.is_row(texts):
                last.append((line, texts))
        except BadRow as error:
            yield Unreadable(encode_exact(texts), str(error), line)
        if len(last) > FOOTER_ROWS:
            line, texts = last.popleft()
            yield line, header.to_json(texts)
    guess = file.settings.skip_lines is None
    totals = totals_among([texts for _, texts in last]) if guess else None
    for index, (line, texts) in enumerate(last):
        row = header.to_json(texts)
        yield (line, row) if totals is None or index < totals else Unreadable(row, TOTALS, line)


class _Table(NamedTuple):
    header_line: int
    titles: list[str]
    rows: _Rows


def _find_table(file: SourceFile) -> _Table:
    """Find the sheet and its header, and have the scope keep to that sheet.

    It is the named one, or the one that was read before, or the first, or else the only other
    that has the key's columns.
    """
    with needing_extra("xlsx"):
        import python_calamine as calamine

    workbook, memory, wanted = prepared(file.content), file.memory, file.settings.sheet
    try:
        book = calamine.CalamineWorkbook.from_filelike(workbook.file)
        visible = calamine.SheetVisibleEnum.Visible
        shown = file.picked[SHEETS] = [s.name for s in book.sheets_metadata if s.visible == visible]
        if wanted and wanted not in book.sheet_names:
            raise PollFailed(f"there is no sheet {wanted!r}; found {', '.join(book.sheet_names)}")
        wanted = wanted or (memory.sheet if memory.sheet in book.sheet_names else None)
        tables: dict[str, _Table] = {}
        failure = None
        for name in [wanted] if wanted else shown:
            try:
                tables[name] = _table_of(file, _rows_of(book, name, workbook.too_wide))
            except PollFailed as error:
                failure = failure or error
                continue
            # If the sheet that was read before has gone, the first has no claim to take its place.
            if len(tables) > 1 or not (failure or memory.sheet):
                break
    except calamine.CalamineError as error:
        raise PollFailed(f"the workbook cannot be read: {error}") from None
    if not wanted and tables and memory.other_sheets.issuperset(tables):
        tables, failure = {}, PollFailed(f"the sheet {memory.sheet!r} has gone")
    if len(tables) == 1:
        memory.sheet, table = tables.popitem()
        memory.other_sheets = set(shown) - {memory.sheet}
        return table
    both = f"the sheets {' and '.join(map(repr, tables))} both have the key's columns"
    cause = both if tables else failure or "it has no visible sheet"
    raise PollFailed(f"{cause}; `sheet` under [source] chooses the sheet")


def _rows_of(book: Any, name: str, too_wide: dict[str, str]) -> _Rows:
    if name in too_wide:
        raise PollFailed(
            f"the sheet {name!r} reaches to {too_wide[name]}, over {CELLS_MAX:,} cells: "
            "delete its stray cells, or export it as CSV"
        )
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    rows: _Rows = sheet.iter_rows() if sheet.height else iter(())
    return rows


def _table_of(file: SourceFile, rows: _Rows) -> _Table:
    first = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
    if file.settings.columns:
        return _Table(0, file.columns.given(file.settings.columns), itertools.chain(first, rows))
    skips = skipper(file.settings.skip_lines)
    index, _ = file.columns.find_header(
        [[] if skips(",".join(texts)) else texts] for texts in map(_texts, first)
    )
    return _Table(index + 1, _texts(first[index]), itertools.chain(first[index + 1 :], rows))


def _texts(cells: Sequence[object], commas: Sequence[int] = ()) -> list[str]:
    texts = [cell if type(cell) is str else _text(cell) for cell in cells]
    for at in commas:
        if at < len(cells) and isinstance(cells[at], float):
            texts[at] = texts[at].replace(".", ",")
    return texts


def _text(cell: object) -> str:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        return number_text(repr(cell)) if cell - cell == 0 else repr(cell)
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    if isinstance(cell, datetime.timedelta):
        seconds, millis = divmod(round(abs(cell).total_seconds() * 1000), 1000)
        clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return ("-" if cell.days < 0 else "") + clock + (f".{millis:03}" if millis else "")
    return str(cell)
