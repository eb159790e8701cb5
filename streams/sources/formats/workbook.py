"""One sheet of an xlsx workbook. Cells become the text that a CSV export would hold.

The library reports no number formats, and gives an error or a date before 1900 as nothing. So the
archive is checked first, and such cells are rewritten.
"""

import io
import itertools
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree

from streams.core.errors import BadRow, PollFailed, needing_extra
from streams.core.rows.canonical import encode_exact, number_text
from streams.core.source_memory import SourceMemory
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.columns import (
    FOOTER_ROWS,
    HEADER_SEARCH_ROWS,
    TOTALS,
    Header,
    skipper,
    totals_among,
)
from streams.sources.formats.content import Content, SourceFile
from streams.sources.formats.items import Items

# A sheet is held in memory whole, so `source_bytes` alone would be no bound.
UNPACKED_BYTES_MAX = 1 << 30
CELLS_MAX = 50_000_000
_TOO_LARGE = f"the workbook unpacks to more than {UNPACKED_BYTES_MAX >> 30} GiB: export it as CSV"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, SyntaxError)
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})([0-9]{1,9})"')
_EXTENT_WITHIN_BYTES = 4096
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br="([A-Z]{1,3})([0-9]{1,9})"[^<>]*(?<!/)><(?!/)')
_ERROR_CELL = re.compile(rb'(<(?:\w+:)?c\s[^<>]*?\bt=)"e"')
_NUMBER_CELL = (
    rb'(<(?:\w+:)?c)(\s[^<>]*?\bs="(%b)"[^<>]*|\ss="(%b)"[^<>]*)(?<!/)'
    rb"(>\s*(?:<(?:\w+:)?f\b[^<>]*>(?:[^<>]*</(?:\w+:)?f>)?\s*)?<(?:\w+:)?v>)(-?[0-9.Ee+-]{1,40})<"
)
_TYPE_OR_STYLE = re.compile(rb'\s(t="n"|s="\d+")')
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_BUILT_IN_DATES = {str(number) for number in (14, 15, 16, 17, 22)}
_Rewrite = Callable[[str], str | None]
"""Gives a cell's text for its number, or "" for the plain number, or None to leave it."""
SHEETS = "sheets"
"""Picked at this path: the names of the visible sheets."""
_Rows = Iterator[Sequence[object]]


class Workbook(NamedTuple):
    file: io.BytesIO
    too_wide: dict[str, str]
    """The sheets that span too many cells to be loaded, each with its far corner."""


def prepared(content: Content) -> Workbook:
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
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        rewrites = _rewrites(archive, book, content.allowance.reading.memory)
        rewritten, too_wide = {}, {}
        for name, path in _sheet_paths(archive, book).items():
            sheet = archive.read(path)
            if corner := _far_corner(sheet):
                too_wide[name] = corner
            elif (better := _rewritten(sheet, rewrites)) != sheet:
                rewritten[path] = better
        if rewritten:
            with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
                for path in dict.fromkeys(archive.namelist()):
                    copy.writestr(path, rewritten.get(path) or archive.read(path))
    except _DAMAGE:
        raise PollFailed(
            "it is cut short or damaged, has a password, or is no xlsx workbook: "
            "save it as xlsx or CSV"
        ) from None
    file.seek(0)
    return Workbook(file, too_wide)


def _sheet_paths(archive: zipfile.ZipFile, book: ElementTree.Element) -> dict[str, str]:
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = {link.get("Id"): re.sub("^(/?xl/)?", "xl/", link.attrib["Target"]) for link in links}
    members = set(archive.namelist())
    return {
        sheet.attrib["name"]: paths[link]
        for sheet in book.iterfind("{*}sheets/{*}sheet")
        for attribute, link in sheet.items()
        if attribute.endswith("}id") and paths.get(link) in members
    }


def _far_corner(sheet: bytes) -> str | None:
    """Name the corner of a sheet's filled cells, if it is too far. Empty cells take memory too."""

    def is_far(letters: bytes, row: bytes | int) -> bool:
        columns = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))
        return bool(columns * int(row) > CELLS_MAX)

    declared = _EXTENT.search(sheet[:_EXTENT_WITHIN_BYTES])
    if not (declared and is_far(declared[1], declared[2])):
        return None
    letters, row = b"", 0
    for cell in _FILLED_CELL.finditer(sheet):
        letters, row = max(letters, cell[1], key=lambda name: (len(name), name)), int(cell[2])
    return f"{letters.decode()}{row}" if is_far(letters, row) else None


def _rewrites(
    archive: zipfile.ZipFile, book: ElementTree.Element, memory: SourceMemory
) -> dict[bytes, _Rewrite]:
    """Say how to rewrite the numbers of each style that needs it, by the style's index."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = dict.fromkeys(_BUILT_IN_DATES, "y") | {
        entry.get("numFmtId", ""): entry.get("formatCode", "")
        for entry in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    from_1904 = any(p.get("date1904") in ("1", "true") for p in book.iterfind("{*}workbookPr"))
    day_zero = datetime.fromisoformat("1904-01-01" if from_1904 else "1899-12-30")
    rewrites: dict[bytes, _Rewrite] = {}
    for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
        code = codes.get(style.get("numFmtId", ""), "")
        marks = re.sub(r"s[.,]0+", "s", _LITERAL.sub("", code).partition(";")[0].lower())
        digits = re.sub(r'[\\"]|\[[^\]]*\]', "", code.partition(";")[0])
        if re.fullmatch(r"0([- ]?0)+", digits):
            if not memory.reads_as_before(code):
                rewrites[b"%d" % index] = partial(_padded, digits)
        elif re.search("[0#?]|general", marks):
            if re.search("[dmyhs]", marks) and not memory.reads_as_before(code):
                rewrites[b"%d" % index] = lambda _number: ""
        elif re.search("[dy]", marks):
            rewrites[b"%d" % index] = partial(_early_date, day_zero, memory)
    return rewrites


def _padded(pattern: str, number: str) -> str | None:
    """Write 2035 under `00000` as 02035, and with the pattern's dashes."""
    number = number.removesuffix(".0")
    if not number.isdigit():
        return None
    digits = list(number.zfill(pattern.count("0")))
    written = [digits.pop() if mark == "0" else mark for mark in reversed(pattern)]
    return "".join(digits + written[::-1])


def _early_date(day_zero: datetime, memory: SourceMemory, number: str) -> str | None:
    if not number.startswith("-") or memory.reads_as_before(f"day {number}"):
        return None
    try:
        time = day_zero + timedelta(milliseconds=round(float(number) * 86_400_000))
    except (ValueError, OverflowError):
        return ""
    return time.isoformat().removesuffix("T00:00:00")


def _rewritten(sheet: bytes, rewrites: dict[bytes, _Rewrite]) -> bytes:
    def cell(match: re.Match[bytes]) -> bytes:
        opening, attributes, style, first_style, before_value, number = match.groups()
        others = _TYPE_OR_STYLE.sub(b"", attributes)
        text = None if b' t="' in others else rewrites[style or first_style](number.decode())
        if text is None:
            return match[0]
        kind = b' t="str"' if text else b""
        return b"".join((opening, others, kind, before_value, text.encode() or number, b"<"))

    if b't="e"' in sheet:  # the library gives a formula's text as it is
        sheet = _ERROR_CELL.sub(rb'\1"str"', sheet)
    has_negatives = b"v>-" in sheet
    styles = b"|".join(
        style
        for style, rewrite in rewrites.items()
        if has_negatives or getattr(rewrite, "func", None) is not _early_date
    )
    return re.sub(_NUMBER_CELL % (styles, styles), cell, sheet) if styles else sheet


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
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        seconds, millis = divmod(round(abs(cell).total_seconds() * 1000), 1000)
        clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return ("-" if cell.days < 0 else "") + clock + (f".{millis:03}" if millis else "")
    return str(cell)
