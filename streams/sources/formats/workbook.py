"""One sheet of an xlsx workbook. Cells become the text that a CSV export would hold."""

import datetime
import fnmatch
import io
import itertools
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence

from streams.core.errors import PollFailed
from streams.core.rows.canonical import number_text
from streams.feed.tables import needing_extra
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.columns import (
    FOOTER_ROWS,
    HEADER_SEARCH_ROWS,
    TOTALS,
    Header,
    skipper,
    totals_among,
)
from streams.sources.formats.content import Content
from streams.sources.formats.items import Items
from streams.sources.formats.source_file import SourceFile

# A sheet is held in memory whole, so `source_bytes` alone would be no bound.
UNPACKED_BYTES_MAX = 1 << 30
CELLS_MAX = 50_000_000
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})([0-9]{1,9})"')
_EXTENT_WITHIN_BYTES = 4096
_ERROR_CELL = re.compile(rb'(<(?:\w+:)?c\s[^<>]*?\bt=)"e"')
_TOO_LARGE = f"the workbook unpacks to more than {UNPACKED_BYTES_MAX >> 30} GiB: export it as CSV"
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
        if header.is_row(texts) and not skips(",".join(texts)):
            last.append((line, texts))
        if len(last) > FOOTER_ROWS:
            line, texts = last.popleft()
            yield line, header.to_json(texts)
    guess = file.settings.skip_lines is None
    totals = totals_among([texts for _, texts in last]) if guess else None
    for index, (line, texts) in enumerate(last):
        row = header.to_json(texts)
        yield (line, row) if totals is None or index < totals else Unreadable(row, TOTALS, line)


def _find_table(file: SourceFile) -> tuple[int, list[str], _Rows]:
    """Give the header's row number, its cells and the rows below it.

    The sheet is the named one, or the first, or else the only other that has the key's columns.
    """
    skips = skipper(file.settings.skip_lines)
    found: dict[str, tuple[int, list[str], _Rows]] = {}
    failure = None
    for name, rows in _sheets(_unpackable(file.content), file.settings.sheet):
        first = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
        try:
            index, _ = file.columns.find_header(
                [[] if skips(",".join(texts)) else texts] for texts in map(_texts, first)
            )
        except PollFailed as error:
            failure = failure or error
            continue
        found[name] = index + 1, _texts(first[index]), itertools.chain(first[index + 1 :], rows)
        if failure is None or len(found) > 1:
            break
    if len(found) == 1:
        return found.popitem()[1]
    both = f"the sheets {' and '.join(map(repr, found))} both have the key's columns"
    cause = both if found else failure or "it has no visible sheet"
    raise PollFailed(f"{cause}; `sheet` under [source] chooses the sheet")


def _unpackable(content: Content) -> io.BytesIO:
    file = io.BytesIO()
    for chunk in content.chunks():
        if file.write(chunk) and file.tell() > UNPACKED_BYTES_MAX:
            raise PollFailed(_TOO_LARGE)
    try:
        archive = zipfile.ZipFile(file)
        size = sum(member.file_size for member in archive.infolist())
        if size > UNPACKED_BYTES_MAX:
            raise PollFailed(_TOO_LARGE)
        content.allowance.check(size - file.getbuffer().nbytes)
        if archive.testzip():  # the library reads no checksum
            raise zipfile.BadZipFile
        with_errors = {}
        for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
            sheet = archive.read(name)
            _check_extent(sheet[:_EXTENT_WITHIN_BYTES])
            if b't="e"' in sheet:
                # The library gives an error as an empty cell, but a formula's text as it is.
                with_errors[name] = _ERROR_CELL.sub(rb'\1"str"', sheet)
        if with_errors:
            with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
                for name in dict.fromkeys(archive.namelist()):
                    copy.writestr(name, with_errors.get(name) or archive.read(name))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError):
        raise PollFailed(
            "it is cut short or damaged, has a password, or is no xlsx workbook: "
            "save it as xlsx or CSV"
        ) from None
    file.seek(0)
    return file


def _check_extent(sheet_start: bytes) -> None:
    """Empty cells take memory too, so one stray cell in a far corner would use it all up."""
    if match := _EXTENT.search(sheet_start):
        columns = sum((letter - 64) * 26**place for place, letter in enumerate(match[1][::-1]))
        if columns * int(match[2]) > CELLS_MAX:
            raise PollFailed(
                f"a sheet reaches to {(match[1] + match[2]).decode()}, over {CELLS_MAX:,} cells: "
                "delete its unused rows and columns, or export it as CSV"
            )


def _sheets(file: io.BytesIO, wanted: str | None) -> Iterator[tuple[str, _Rows]]:
    """Give the wanted sheet, or else each visible one, with its name."""
    with needing_extra("xlsx"):
        import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        visible = calamine.SheetVisibleEnum.Visible
        if wanted and wanted not in book.sheet_names:
            raise PollFailed(f"there is no sheet {wanted!r}; found {', '.join(book.sheet_names)}")
        shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        for name in [wanted] if wanted else shown:
            sheet = book.get_sheet_by_name(name)
            yield name, sheet.iter_rows() if sheet.height else iter(())
    except calamine.CalamineError as error:
        raise PollFailed(f"the workbook cannot be read: {error}") from None


def _texts(cells: Sequence[object], commas: Sequence[int] = ()) -> list[str]:
    texts = [cell if type(cell) is str else _text(cell) for cell in cells]
    for at in commas:
        if isinstance(cells[at], float):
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
