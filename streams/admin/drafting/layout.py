"""How a file or a reply is laid out: its format, its charset, its header and its trailer."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO, Any

import msgspec

from streams.admin.drafting.json_rows import NOT_ROWS, find_rows, outside
from streams.core.errors import PollFailed, SettingsError
from streams.core.rows.canonical import NOT_JSON
from streams.feed.secrets import uncut
from streams.feed.source_settings import Formatted
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.columns import Columns, shape_of
from streams.sources.formats.content import Allowance, Content, SourceFile
from streams.sources.formats.csv_dialect import CsvTable
from streams.sources.formats.delimited import read_delimited
from streams.sources.formats.envelope import ENVELOPE, ERROR_REPLY_NAMES, pick, reported_failure
from streams.sources.formats.registry import FORMATS, format_of, read_as
from streams.sources.formats.workbook import SHEETS, read_workbook
from streams.sources.formats.xml_document import RowsNotFound, read_xml

_YEAR_OR_DAY = re.compile(r"(19|20)\d\d([-/.]\d\d?){0,2}|\d\d?[-/.]\d\d?[-/.]\d{2,4}")
_NUMBER = re.compile(r"[-+$€£]?\d[\d.,:/ TZ+-]*%?")
_ADDRESS = re.compile(r"\S+@\S+\.\w+|https?://\S+")
_SERIES_MIN = 3
_LINES_KEPT = 200
_TRAILER_LINES_MAX = 3
_OPENING = re.compile(r"[^\d\n]{0,60}")
_DATE_NAME = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?"
    r"|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?",
    re.IGNORECASE,
)
_WORDS = re.compile(
    r"\b(made|generated|exported|extracted|created|creation|printed|produced|as of|trailer|trl|eof"
    r"|end of|last updated)\b",
    re.IGNORECASE,
)
_DOCUMENT_BYTES_MAX = 32 << 20
# A zip in a zip, old Excel, PDF, SQLite, Zstandard, 7-Zip and Avro.
_OTHER_FORMATS = (
    b"PK\3\4",
    b"\xd0\xcf\x11\xe0",
    b"%PDF",
    b"SQLite format",
    b"(\xb5/\xfd",
    b"7z\xbc\xaf",
    b"Obj\1",
)


def reads_like_a_row(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Say whether some cell is like those below it, and none is a label above values.

    Years, days and counted numbers head the columns of many real tables.
    """
    cells = [cell.strip() for cell in first]
    rows = [row for row in below if list(row) != list(first)]
    is_series = _is_series([int(cell) for cell in cells if re.fullmatch("[0-9]{1,9}", cell)])
    is_like_a_row = False
    for at, cell in enumerate(cells):
        column = [text for row in rows if at < len(row) and (text := row[at].strip())]
        if not (cell and column):
            continue
        look, looks = _look(cell), set(map(_look, column))
        if look == "word":
            if "word" not in looks:
                return False
            is_like_a_row |= cell in column
        elif look == "day" and "number" in looks:  # such as 2001: a year's column, or an id
            is_like_a_row |= at == 0
        elif look not in looks:
            if look != "number" and looks <= {"number", "day"}:
                return False
        elif not (is_series and look == "number"):
            is_like_a_row |= look in ("number", "day", "address") or looks == {look}
    return is_like_a_row


def _look(cell: str) -> str:
    """Give a cell's kind or, for a code such as `A-17`, its shape."""
    if _YEAR_OR_DAY.fullmatch(cell):
        return "day"
    if _NUMBER.fullmatch(cell):
        return "number"
    if _ADDRESS.fullmatch(cell):
        return "address"
    if re.fullmatch(r"\S*\d\S*", cell):
        return shape_of(cell)
    return "word"


def _is_series(numbers: list[int]) -> bool:
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return len(numbers) >= _SERIES_MIN and steps == {1}


@dataclass(frozen=True)
class Ends:
    """The first and the last lines of a table's text."""

    first: list[str]
    last: list[str]

    @classmethod
    def of(cls, content: Content) -> "Ends":
        first: list[bytes] = []
        last: list[bytes] = []
        for block in content.blocks():
            lines = block.splitlines()
            first += lines[: _LINES_KEPT - len(first)]
            last = (last + lines[-_LINES_KEPT:])[-_LINES_KEPT:]
        texts = (
            [line.decode(errors="replace") for line in part if line.strip()]
            for part in (first, last)
        )
        return cls(*texts)


def trailer_pattern(reads: Sequence[Ends], width: int) -> str | None:
    """Return a `skip_lines` for the trailer that each of the reads ends with, if there is one."""
    openings = list(_openings(reads, width))
    if not openings:
        return None
    patterns = [re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", opening) for opening in openings]
    return "|".join(f"^{pattern}" for pattern in patterns)


def _openings(reads: Sequence[Ends], width: int) -> Iterator[str]:
    for back in range(1, min(_TRAILER_LINES_MAX, *(len(read.last) - 2 for read in reads)) + 1):
        lines = [read.last[-back] for read in reads]
        opening = _shared_opening(lines)
        cells = [cell for cell in re.split(r"[,;\t|]", lines[-1]) if cell.strip(' "')]
        is_sparse = len(cells) == 1 < width or len(cells) <= width / 2
        has_words = bool(_WORDS.search(re.split(r"[,;\t|]", opening)[0]))
        differs = len(set(lines)) > 1 and opening.strip() != lines[-1].strip()
        # A row's key may be a phrase too, so two of the three signs are needed.
        is_phrase = " " in opening or ":" in opening or has_words
        if not is_phrase or is_sparse + has_words + differs < 2:
            return
        if not (has_words or len(cells) == 1 or opening.endswith(":")):
            return
        for read in reads:
            if sum(line.startswith(opening) for line in {*read.first, *read.last}) > 1:
                return
        yield opening


def _shared_opening(lines: list[str]) -> str:
    """Return the words that the lines begin with, up to a digit, a date's name or a difference."""
    words = [re.findall(r"\W+|\w+", "".join(_OPENING.findall(line)[:1])) for line in lines]
    shared = ""
    for same in zip(*words, strict=False):
        if len(set(same)) > 1 or _DATE_NAME.fullmatch(same[0]):
            break
        shared += same[0]
    return shared.rstrip(' ,;\t|"')


@dataclass
class Layout:
    format: str
    settings: dict[str, Any] = field(default_factory=dict)
    """For [source], beside its address and format."""
    first_column: str | None = None
    envelope: dict[str, Any] = field(default_factory=dict)
    """A JSON document's values beside the rows, by path."""
    items: list[Any] = field(default_factory=list)
    """What a JSON document's outermost list of rows holds."""
    pagings: list[dict[str, Any]] = field(default_factory=list)
    """The ways of paging that are still to be tried."""
    ends: Ends | None = None
    width: int = 0
    sheet: str | None = None
    other_sheets: list[str] = field(default_factory=list)
    """The visible sheets of a workbook that are not read."""
    has_several_files: bool = False
    lacks_pages: bool = False
    """Whether there are pages that the settings do not reach."""
    notes: list[str] = field(default_factory=list)


class _AnyColumns(Columns):
    """Before a key is known, the header is the first row that is about as full as most."""

    def __init__(self) -> None:
        self.required, self._compared, self._declared = [], (), []
        self.with_comma = ()
        self.header: list[str] = []

    def missing(self, cells: Sequence[str], nested: bool = False) -> list[str]:
        self.header = self.header or list(cells)
        return []

    def find_header(self, readings: Iterable[Sequence[list[str]]]) -> tuple[int, int]:
        lines = list(readings)
        widths = Counter(
            (way, len(cells))
            for ways in lines
            for way, cells in enumerate(ways)
            if "".join(cells).strip()
        )
        if not widths:
            raise PollFailed("it is empty")
        way, width = max(widths, key=lambda shape: (shape[1] > 1, widths[shape], shape[1]))
        filled = [sum(bool(cell.strip()) for cell in ways[way]) for ways in lines]
        index = next(i for i, count in enumerate(filled) if count > min(width, max(filled)) / 2)
        self.header = [cell.strip() for cell in lines[index][way] if cell.strip()]
        if reads_like_a_row(lines[index][way], [ways[way] for ways in lines[index + 1 :]]):
            raise SettingsError(
                f"line {index + 1} reads like a row, not like a header: name the table's "
                f"{len(lines[index][way])} columns with --columns, as in --columns id,name,price. "
                "If that line is the header, give its own names"
            )
        return index, way


def find_layout(
    file: IO[bytes],
    allowance: Allowance,
    named: str | None,
    given: dict[str, Any],
    *,
    ends: bool = True,
) -> Layout:
    """Look at a file. `named` is the format by its name, and `given` the user's own settings."""
    member = given.get("member")
    packed = Content(file, "utf-8", allowance, member)
    named = format_of(Formatted(), packed.verify()) or named
    start = next(packed.chunks(), b"")
    layout = Layout(named or "csv", dict(given))
    if start.startswith(b"PAR1"):
        columns = _AnyColumns()
        with closing(read_as("parquet", SourceFile(packed, Formatted(), columns))) as rows:
            next(rows, None)
        layout.format, layout.first_column = "parquet", next(iter(columns.header), None)
        return layout
    if start.startswith(b"PK\3\4") and (named == "xlsx" or b"xl/" in start or b"[Cont" in start):
        layout.format = "xlsx"
    elif start.startswith(_OTHER_FORMATS):
        raise PollFailed(f"its format is none of {', '.join(FORMATS)}: export it as one")
    elif "encoding" not in given and not re.match(rb"\s*<\?xml[^>]*encoding", start):
        _guess_encoding(start, layout)
    encoding = layout.settings.get("encoding", "utf-8")

    def content() -> Content:
        return Content(file, encoding, allowance, member)

    text = b"" if layout.format == "xlsx" else next(content().utf8(), b"").lstrip()
    if re.search(rb"(?i)<(!doctype )?html\b", text[:1000]) and text.startswith(b"<"):
        raise PollFailed("it is HTML: find the address of the JSON, CSV or XML behind the page")
    if text.startswith(b"<") and named not in ("csv", "tsv"):
        _read_xml(content(), layout)
        return layout
    if text.startswith((b"[", b"{")) and named not in ("csv", "tsv"):
        _read_json(content(), layout, named)
        return layout
    columns = _AnyColumns()
    settings = Formatted(sheet=given.get("sheet"), columns=tuple(given.get("columns", ())))
    table = SourceFile(content(), settings, columns)
    if layout.format == "xlsx":
        rows = read_workbook(table)
    elif named in ("json", "jsonl"):
        raise PollFailed("it is not JSON" if text else "it is empty")
    else:
        rows = read_delimited(table, ",;\t|")
    with closing(rows):
        first = next((item for item in rows if isinstance(item, RowBlock)), None)
    layout.sheet = table.memory.sheet
    layout.other_sheets = [name for name in table.picked.get(SHEETS, ()) if name != layout.sheet]
    if layout.other_sheets:
        layout.settings["sheet"] = layout.sheet
        layout.notes.append(f"Other sheets, for --sheet: {', '.join(layout.other_sheets)}.")
    layout.first_column, layout.width = columns.header[0], len(columns.header)
    if ends and layout.format != "xlsx":
        layout.ends = Ends.of(content())
    if first and isinstance(first.table, CsvTable) and first.table.dialect.delimiter == "|":
        layout.settings["delimiter"] = "|"
    return layout


def _guess_encoding(start: bytes, layout: Layout) -> None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        layout.settings["encoding"] = "utf-16"
        return
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    broken = text.count("\ufffd")
    if broken and broken > sum(not char.isascii() for char in text) - broken:
        layout.settings["encoding"] = "windows-1252"
        layout.notes.append("It is not UTF-8. The `encoding` is a guess: look at an accented name.")


def _read_xml(content: Content, layout: Layout) -> None:
    layout.format = "xml"
    if "rows_at" not in layout.settings:
        try:
            with closing(read_xml(SourceFile(content, Formatted(), _AnyColumns()))) as rows:
                next(rows, None)
        except RowsNotFound as error:
            if not error.likely:
                raise
            layout.settings["rows_at"] = error.likely


def _read_json(content: Content, layout: Layout, named: str | None) -> None:
    text = bytearray()
    for chunk in content.utf8():
        text += chunk
        if len(text) > _DOCUMENT_BYTES_MAX:
            break
    first, _, rest = bytes(text).strip().partition(b"\n")
    if named == "jsonl" or (rest and isinstance(_decoded(first), dict)):
        layout.format = "jsonl"
        return
    layout.format = "json"
    document = _decoded(text)
    if isinstance(document, list | dict):
        _find_rows(document, layout)
    elif first.startswith(b"{") and "rows_at" not in layout.settings:
        # Too large to hold, or damaged. If the guess is wrong, the reader says what is there.
        names = re.findall(rb'"([\w-]+)"\s*:\s*\[\s*\{', text[: 1 << 20])
        likely = [name for name in map(bytes.decode, names) if not NOT_ROWS.fullmatch(name)]
        layout.settings |= {"rows_at": likely[0]} if likely else {}


def _find_rows(document: Any, layout: Layout) -> None:
    rows, others = find_rows(document, layout.settings.get("rows_at"))
    is_one = rows is None or rows.settings == {"single_row": True}
    is_bare = isinstance(document, dict) and document.keys() <= {"data", *ERROR_REPLY_NAMES}
    if is_one and is_bare and (failure := reported_failure({ENVELOPE: document}, None)):
        raise PollFailed(failure)
    if rows is None:
        has = (
            ", ".join(map(uncut, map(str, list(document)[:8])))
            if isinstance(document, dict)
            else "lists"
        )
        raise PollFailed(
            f"it holds no list of objects (it has {has}): give --rows-at, or write a Python source"
        )
    layout.settings |= rows.settings
    layout.items = rows.items
    if "single_row" in rows.settings:
        layout.first_column = next(iter(pick(document, rows.path)), None)
    else:
        layout.envelope = dict(outside(document, rows.path))
    if others:
        layout.notes.append(f"Other lists, for --rows-at: {', '.join(others[:5])}.")


def _decoded(text: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(text)
    except NOT_JSON:
        return None
