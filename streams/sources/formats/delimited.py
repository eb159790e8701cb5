"""CSV and TSV, as people and spreadsheets save them. Every cell is text.

The reader finds where each record ends, and checks it. Its cells are parsed later, if at all.
"""

import csv
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat, takewhile

from streams.core.errors import BadRow, PollFailed
from streams.core.rows.canonical import encode_exact
from streams.sources.formats.blocks import ENCODING_HINT, RowBlock, Unreadable
from streams.sources.formats.columns import (
    FOOTER_ROWS,
    HEADER_SEARCH_ROWS,
    PROSE,
    TOTALS,
    Header,
    is_prose,
    shape_of,
    skipper,
    totals_among,
)
from streams.sources.formats.content import HELD_BYTES_MAX, Lines, SourceFile
from streams.sources.formats.csv_dialect import CsvTable, Dialect
from streams.sources.formats.items import Items, NoLineEnd

_HEADER_SEARCH_BYTES = 1 << 20
_CELLS_MAX = 1 << 20
_PIECES_MAX = 20
_LOST_SECTOR = bytes(512)
_NOT_ALPHANUMERIC = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_BAD_QUOTE = (
    'a quote is not closed, or is not doubled ("") inside a quoted cell; if quotes are ordinary '
    "characters in this file, set quote = false under [source]"
)
_SWALLOWED = (
    "a quoted cell seems to hold other rows or cells: under [source], set quote = false if "
    "quotes are ordinary characters in this file, or quote = true if the cell is meant so"
)
_IN_PIECES = (
    "these short lines together have the header's width, so they may be one row: put quotes around "
    "a cell that holds a line break, or give each row all its delimiters"
)
_STRAY_WORDS = (
    "a line of words seems to belong to a cell of the row beside it: put quotes around a cell that "
    'holds a line break, or set `skip_lines` under [source] to a pattern for it, or to ""'
)
_LETTER = re.compile(r"[^\W\d_]")


def read_csv(file: SourceFile) -> Items:
    return read_delimited(file, ",;\t")


def read_tsv(file: SourceFile) -> Items:
    return read_delimited(file, "\t,;")


def read_delimited(file: SourceFile, delimiters: str) -> Items:
    """Read a table. Unless the settings name its delimiter, the header shows which it is."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * HELD_BYTES_MAX))
    lines = Lines(file.content)
    table = _find_table(file, lines, file.settings.delimiter or delimiters)
    yield from _Body(file, lines, table).items()


def _find_table(file: SourceFile, lines: Lines, delimiters: str) -> CsvTable:
    """Find the header, and leave `lines` at the line below it."""
    skips, size = skipper(file.settings.skip_lines), 0
    texts: list[str] = []
    while size < _HEADER_SEARCH_BYTES and len(texts) < 2 * HEADER_SEARCH_ROWS:
        if (line := lines.ahead(len(texts))) is None:
            break
        texts.append(_text(line[:_HEADER_SEARCH_BYTES]) + "\n")
        size += len(line)
    dialects = [Dialect(mark, file.settings.quote is not False) for mark in delimiters]
    if columns := file.settings.columns:
        rows = [text for text in texts if text.strip() and not skips(text[:-1])]
        header = Header(file.columns, file.columns.given(columns), file.spellings)
        return CsvTable(header, _fitting(dialects, rows, len(columns)))
    try:
        index, way = file.columns.find_header(
            [[] if skips(text[:-1]) else _first(dialect, texts[at:]) for dialect in dialects]
            for at, text in enumerate(texts[:HEADER_SEARCH_ROWS])
        )
    except PollFailed as error:
        if _is_text("".join(texts[:HEADER_SEARCH_ROWS])):
            raise
        raise PollFailed(f"{error}; if it is a text file, {ENCODING_HINT}") from None
    dialect, below = dialects[way], iter(texts[index:])
    cells = next(dialect.cells(below, strict=False))
    end = len(texts) - len(list(below))
    if not _is_text("".join(cells)):
        raise PollFailed(f"the header cannot be decoded: {ENCODING_HINT}")
    if end - index > 1 and "".join(texts[index:end]).count('"') % 2:
        raise PollFailed(f"in the header, {_BAD_QUOTE}")
    # Typed as "a, b, c", so those spaces belong to the delimiter. No row has a say in this,
    # or an edit to that row would change how all the others are read.
    if _is_spaced(cells):
        dialect = replace(dialect, spaced=True)
        cells = _first(dialect, texts[index:end])
    lines.take(end)
    return CsvTable(Header(file.columns, cells, file.spellings), dialect)


def _fitting(dialects: list[Dialect], lines: list[str], width: int) -> Dialect:
    """Choose the dialect of a table without a header: that by which most lines have its width."""

    def full_lines(dialect: Dialect) -> int:
        return sum(len(cells) == width for cells in dialect.cells(lines, strict=False))

    best = max(dialects, key=full_lines)
    if lines and not full_lines(best):
        raise PollFailed(
            f"no line has the {width} cells that `columns` under [source] names: correct it, or "
            "set `delimiter`"
        )
    return best


@dataclass(frozen=True)
class _AreOrdinary:
    """Says whether each of some lines is certainly one whole row. It looks at all at once."""

    dialect: Dialect
    header: tuple[str, ...]
    width: int
    skip_lines: str | None

    def __call__(self, lines: list[bytes]) -> bool:
        text = b"\n".join(lines)
        if self.width == 1 or self._sign_of_header in text or _LOST_SECTOR in text:
            return False
        if not (_is_utf8(text) and all(map(bytes.strip, lines, repeat(_NOT_ALPHANUMERIC)))):
            return False
        pattern = self.skip_lines
        if pattern and any(map(re.compile(pattern).search, map(bytes.decode, lines))):
            return False
        if self.dialect.quoted and b'"' in text:
            return all(map(self.dialect.record_pattern(self.width).fullmatch, lines))
        delimiters = set(map(bytes.count, lines, repeat(self.dialect.delimiter.encode())))
        return delimiters <= {self.width - 1}

    @cached_property
    def _sign_of_header(self) -> bytes:
        return max(re.split('["\n]', '"'.join(self.header)), key=len).encode()


class _Body:
    """The lines below the header."""

    def __init__(self, file: SourceFile, lines: Lines, table: CsvTable) -> None:
        self._file = file
        self._lines = lines
        self._table = table
        self._dialect, self._header = table.dialect, table.header
        self._delimiter = table.dialect.delimiter.encode()
        self._is_full = table.dialect.record_pattern(table.header.width).fullmatch
        self._skips = skipper(file.settings.skip_lines)
        self._are_ordinary = _AreOrdinary(
            table.dialect, tuple(table.header.cells), table.header.width, file.settings.skip_lines
        )
        self._records: list[bytes] = []
        self._numbers: list[int] = []
        self._notes: deque[Unreadable] = deque()
        """Lines of prose. Those below the last row wait, so as to come out after it."""
        self._after_broken_quote = False
        self._unclosed_before = 0
        """A quote that opens above this line is known not to close. So no line is scanned twice."""
        self._lacks_line_end = False
        self._short_row: tuple[int, str] = (0, "")
        """The line of the last row that was short, and what its key looks like."""
        self._had_whole_rows = file.memory.was_read and not file.memory.has_short_rows

    def items(self) -> Items:
        lines, check_lines = self._lines, self._file.content.allowance.reading.check_lines
        while lines.ahead(0) is not None:
            if check_lines(self._are_ordinary, held := lines.held()):
                self._numbers += range(lines.number, lines.number + len(held))
                self._records += lines.take(len(held))
                self._after_broken_quote, self._lacks_line_end = False, lines.ended_open
            else:
                end = lines.number + len(held)
                while lines.number < end:
                    if unreadable := self._take_record():
                        yield unreadable
            notes, last_row = self._notes, max(self._numbers[-1:], default=0)
            while notes and (len(notes) > FOOTER_ROWS or (notes[0].line or 0) < last_row):
                yield notes.popleft()
            yield from self._block(len(self._records) - FOOTER_ROWS)
        yield from self._last_rows()
        yield from self._notes

    def _take_record(self) -> Unreadable | None:
        lines, number = self._lines, self._lines.number
        if self._skips(_text(lines.ahead(0) or b"")):
            lines.take(1)
            return None
        length = self._record_length()
        record = b"\n".join(lines.take(length or 1))
        try:
            if length is None:
                self._after_broken_quote = True
                raise BadRow(_BAD_QUOTE)
            cells = self._cells(record)
            if not self._header.is_row(cells):
                return None
            if length == 1 and (pieces := self._further_pieces(cells, number)):
                record = b"\n".join([record, *lines.take(pieces + self._words_ahead(pieces))])
                raise BadRow(_IN_PIECES)
            if length == 1 and (joined := self._with_neighbours(record, cells, number)):
                record, number = joined
                raise BadRow(_STRAY_WORDS)
            if len(cells) < self._header.width:
                self._check_short(cells)
            if self._file.settings.skip_lines != "" and is_prose(cells, self._header.width):
                # The guard knows a last object without a key by its words: its digits may change.
                self._notes.append(Unreadable(encode_exact({"(line)": cells[0]}), PROSE, number))
            else:
                self._records.append(record)
                self._numbers.append(number)
                self._lacks_line_end = lines.ended_open
        except BadRow as error:
            return Unreadable.recoded(record, error, number, self._file.content.encoding)
        return None

    def _further_pieces(self, cells: list[str], number: int) -> int:
        """Count the next lines that make a short line a whole row, if a cell broke between them.

        Among other short rows, those whose keys look alike are rows too.
        """
        width, reached, keys = self._header.width, len(cells), [self._key_look(cells)]
        if reached >= width:
            return 0
        above, self._short_row = self._short_row, (number, keys[0])
        while reached < width and len(keys) < _PIECES_MAX:
            if (piece := self._short_line(len(keys) - 1)) is None:
                return 0
            reached += max(len(piece), 1) - 1
            keys.append(self._key_look(piece))
        below = self._short_line(len(keys) - 1)
        has_neighbour = above == (number - 1, keys[0]) or self._key_look(below or []) == keys[0]
        are_rows = has_neighbour and "9" in keys[0] and len(set(keys)) == 1
        return len(keys) - 1 if reached == width and not are_rows else 0

    def _check_short(self, cells: list[str]) -> None:
        is_cut = self._lines.ended_open
        if self._are_words(cells) or not (is_cut or is_prose(cells, self._header.width)):
            self._file.memory.has_short_rows = True
        if is_cut:
            raise BadRow("the last row is short and has no line end: the file was cut")

    def _with_neighbours(
        self, record: bytes, cells: list[str], number: int
    ) -> tuple[bytes, int] | None:
        """Join a line of words to each row beside it whose outer cell it may have broken from.

        Gives them, and their first line. Words that may be a key, or a note above the first row or
        below the last, are joined only in a table whose rows have always been whole.
        """
        if not self._are_words(cells):
            return None
        more, follows_row = self._words_ahead(0), self._numbers[-1:] == [number - 1]
        beside = self._records[-1] if follows_row else b"", self._lines.ahead(more) or b""
        above, below = (
            row if len(row := _first(self._dialect, [_text(line)])) == self._header.width else []
            for line in beside
        )
        usual = self._key_look(above or below)
        may_be_key = 0 in (self._header.key_places or [0])
        is_like_key = may_be_key and ("9" not in usual or usual == self._key_look(cells))
        if is_like_key and "9" in usual:
            return None
        if not self._had_whole_rows and (is_like_key or not (above and below)):
            return None
        is_end = bool(above and _LETTER.search(above[-1]))
        is_start = bool(below and (is_like_key or not may_be_key) and _LETTER.search(below[0]))
        if not (is_end or is_start):
            return None
        record = b"\n".join([record, *self._lines.take(more + is_start)])
        if is_end:
            return self._records.pop() + b"\n" + record, self._numbers.pop()
        return record, number

    def _are_words(self, cells: list[str]) -> bool:
        """Whether a line is one cell, and unlike both a numbered key and a sentence of its own."""
        if len(cells) != 1 or self._header.width == 1 or self._file.settings.skip_lines == "":
            return False
        if is_prose(cells, self._header.width):
            return cells[0][0].islower() and ": " not in cells[0]
        return bool(re.match(r"\s*[^\W\d_]+(\s|[.!?]?$)", cells[0]))

    def _words_ahead(self, start: int) -> int:
        """Count the lines of words that follow one another, from so many lines ahead."""
        lines = (self._short_line(start + n) or [] for n in range(_PIECES_MAX))
        return len(list(takewhile(self._are_words, lines)))

    def _short_line(self, ahead: int) -> list[str] | None:
        line = self._lines.ahead(ahead)
        if line is None or len(line) > _HEADER_SEARCH_BYTES or self._skips(_text(line)):
            return None
        cells = next(self._dialect.cells([_text(line)], strict=False), [])
        return cells if len(cells) < self._header.width else None

    def _key_look(self, cells: list[str]) -> str:
        key = ",".join(cells[at][:80] for at in self._header.key_places or [0] if at < len(cells))
        return shape_of(key)

    def _record_length(self) -> int | None:
        """Count the lines of the next record. Give None if its quotes are broken."""
        lines = self._lines
        ending = self._dialect.ending(lines.ahead(0) or b"")
        if ending != "open" or lines.number < self._unclosed_before:
            return 1 if ending == "closed" else None
        length, size = 1, 0
        while size < HELD_BYTES_MAX and (line := lines.ahead(length)) is not None:
            ending = self._dialect.ending(line, inside=True)
            if ending == "closed":
                return length + 1
            if ending == "broken":
                break
            length, size = length + 1, size + len(line) + 32
        self._unclosed_before = lines.number + length
        return None

    def _cells(self, record: bytes) -> list[str]:
        """Split a record. Raises `BadRow` for a damaged one."""
        if _LOST_SECTOR in record or not _is_utf8(record):
            raise BadRow("the row holds bytes that are not text")
        if record.count(self._delimiter) > _CELLS_MAX and not self._is_full(record):
            raise BadRow(f"the row has more than {_CELLS_MAX:,} cells")
        cells = next(self._dialect.cells([record.decode()]), [])
        if record.startswith(BOM_UTF8):  # files were joined, and this may be the next one's header
            unmarked = _first(self._dialect, [record.decode("utf-8-sig")])
            cells = cells if set(unmarked).isdisjoint(self._header.cells) else unmarked
        if b"\n" in record and self._file.settings.quote is None and self._swallows(record, cells):
            raise BadRow(_SWALLOWED)
        if self._file.settings.quote is None and self._swallows_cells(record, cells):
            raise BadRow(_SWALLOWED)
        if len(cells) >= self._header.width:
            self._after_broken_quote = False
        elif self._after_broken_quote and "".join(cells).strip():
            raise BadRow("the row is short, and follows one with a broken quote")
        return cells

    def _swallows(self, record: bytes, cells: list[str]) -> bool:
        """Whether two stray quotes, as in `"pipe` and `4"`, are likelier than one long cell."""
        mark = self._dialect.delimiter
        long_cells = [cell for cell in cells if "\n" in cell and mark in cell]
        if mark == "\t" or not long_cells:
            return bool(long_cells)
        if not self._dialect.spaced and any(f"{mark} " in cell for cell in long_cells):
            return False
        rows = [line.split(mark) for line in record.decode().split("\n") if line]
        if {len(row) for row in rows} != {self._header.width}:
            return False
        if len(rows) > 2 or self._header.width > 3:  # too regular to be chance
            return True
        keys = ("".join(row[at] for at in self._header.key_places) for row in rows)
        return len({any(map(str.isdigit, key)) for key in keys}) == 1

    def _swallows_cells(self, record: bytes, cells: list[str]) -> bool:
        """Whether a line of TSV is short as it is quoted, and whole if its quotes are stray."""
        return self._delimiter == b"\t" and len(cells) < self._header.width == record.count(9) + 1

    def _block(self, count: int) -> Iterator[RowBlock]:
        """Give out the first `count` records that wait."""
        if count > 0:
            encoding = self._file.content.encoding
            yield RowBlock(self._records[:count], self._numbers[:count], self._table, encoding)
            del self._records[:count], self._numbers[:count]

    def _last_rows(self) -> Items:
        last = list(self._dialect.cells(map(bytes.decode, self._records)))
        totals = totals_among(last) if self._file.settings.skip_lines is None else None
        if totals is not None:
            yield from self._block(totals)
            for cells, number in zip(last[totals:], self._numbers, strict=True):
                yield Unreadable(self._header.to_json(cells), TOTALS, number)
            return
        if self._lacks_line_end:
            yield from self._block(len(self._records) - 1)
            yield NoLineEnd(is_open=not self._records[-1].endswith(b'"'))
        yield from self._block(len(self._records))


def _first(dialect: Dialect, lines: list[str]) -> list[str]:
    return next(dialect.cells(lines, strict=False))


def _text(line: bytes) -> str:
    return line.decode("utf-8", "surrogateescape")


def _is_spaced(cells: list[str]) -> bool:
    padded = any(cell != cell.rstrip() for cell in cells[:-1]) or cells[0].startswith(" ")
    return not padded and {cell[0] for cell in cells[1:] if cell} == {" "}


def _is_text(text: str) -> bool:
    return not any(char == "\0" or "\udc80" <= char <= "\udcff" for char in set(text))


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False
