"""How the lines of one CSV or TSV file split into cells, and how the cells become JSON."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import repeat, starmap
from operator import itemgetter
from typing import Literal

import msgspec

from streams.core.rows.canonical import encode_exact, lines_of
from streams.sources.formats.blocks import row_maker
from streams.sources.formats.columns import Header

_INSIDE = rb'"(?:[^"]++|"")*+'
_ESCAPED = bytes(range(32)) + b"\\"
_STRAY_QUOTE = re.compile(rb'"(?:(?<=[^\0\n"]")|[^\0\n"])').search
_encode_lines = msgspec.json.Encoder().encode_lines


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether the spaces after a delimiter belong to it."""

    def cells(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def ending(self, line: bytes, *, inside: bool = False) -> Literal["closed", "open", "broken"]:
        """Say how a line leaves its quotes. With `inside`, it starts within a quoted cell."""
        if not self.quoted or b'"' not in line:
            return "open" if inside else "closed"
        match = self._line.fullmatch(b'"' + line if inside else line)
        return "broken" if match is None else "open" if match[1] else "closed"

    def record_pattern(self, width: int) -> re.Pattern[bytes]:
        """Give a pattern for a record of exactly `width` cells."""
        mark, _, cell = self._parts
        return re.compile(b"%b(?:%b%b){%d}" % (cell, mark, cell, width - 1), re.DOTALL)

    @cached_property
    def _parts(self) -> tuple[bytes, bytes, bytes]:
        """The patterns of a delimiter, of a quoted cell that stays open, and of a whole cell."""
        mark = re.escape(self.delimiter.encode())
        bare = b"[^%b]*+" % mark if self.delimiter.isascii() else b"(?:(?!%b).)*+" % mark
        space = b" *+" if self.spaced else b""
        cell = b'%b(?:%b"|(?!")%b)' % (space, _INSIDE, bare) if self.quoted else bare
        return mark, space + _INSIDE, cell

    @cached_property
    def _line(self) -> re.Pattern[bytes]:
        mark, opened, cell = self._parts
        return re.compile(b"(?:%b%b)*+(?:%b|(%b))" % (cell, mark, cell, opened), re.DOTALL)


@dataclass(frozen=True)
class CsvTable:
    """A file's header and dialect: all that the meaning of one of its records depends on."""

    header: Header
    dialect: Dialect

    @cached_property
    def id(self) -> bytes:
        return sha256(
            repr((self.header.names, self.header.unnamed, self.dialect)).encode()
        ).digest()

    def to_json(self, records: list[bytes]) -> list[bytes]:
        if plain := self._plain_rows(records):
            return plain
        rows, header = list(self.dialect.cells(map(bytes.decode, records))), self.header
        if header.unnamed or set(map(len, rows)) != {header.width}:
            return list(map(header.to_json, rows))
        return _encode_lines(list(starmap(row_maker(tuple(header.names)), rows))).splitlines()

    def joined_cells(self, records: list[bytes], names: Sequence[str]) -> list[bytes]:
        """Give each record's cells in these columns as one text, which is empty if they all are."""
        indexes, mark = list(map(self.header.names.index, names)), self.dialect.delimiter.encode()
        if indexes == [0] and not self.dialect.spaced:
            firsts = list(map(itemgetter(0), map(bytes.partition, records, repeat(mark))))
            if b'"' not in b"".join(firsts):
                return firsts
        elif not (self.dialect.spaced or b'"' in b"".join(records)):
            cells = list(map(bytes.split, records, repeat(mark), repeat(max(indexes) + 1)))
            with suppress(IndexError):  # a short row
                columns = [list(map(itemgetter(index), cells)) for index in indexes]
                return list(
                    map(bytes.rstrip, map(b"\0".join, zip(*columns, strict=True)), repeat(b"\0"))
                )
        return [
            "\0".join("".join(row[at : at + 1]) for at in indexes).rstrip("\0").encode()
            for row in self.dialect.cells(map(bytes.decode, records))
        ]

    def _plain_rows(self, records: list[bytes]) -> list[bytes] | None:
        """Make all the rows in one step, if each is whole and only quotes need to be escaped."""
        mark = self.dialect.delimiter.encode()
        if self.dialect.spaced or self.header.unnamed or len(mark) > 1:
            return None
        text = b"\n".join(records)
        if len(text.translate(None, _ESCAPED.replace(mark, b""))) != len(text) - len(records) + 1:
            return None
        marked = self._with_borders_marked(text, mark)
        if marked is None or (mark in _ESCAPED and mark in marked):
            return None
        cells, width = marked.replace(b"\n", b"\0\n\0").split(b"\0"), self.header.width
        if len(cells) + 1 != len(records) * (width + 1) or set(cells[width :: width + 1]) - {b"\n"}:
            return None
        return lines_of(b"%b".join([self._template] * len(records)) % tuple(cells))

    def _with_borders_marked(self, text: bytes, mark: bytes) -> bytes | None:
        """Put a zero byte between cells, and take their quotes off. Give None for a stray quote."""
        if not self.dialect.quoted or b'"' not in text:
            return text.replace(mark, b"\0").replace(b'"', b'\\"')
        pieces = text.split(b'"')
        outside = b'"'.join(pieces[::2]).replace(mark, b"\0")  # a quote for each quoted stretch
        if len(pieces) % 2 == 0 or _STRAY_QUOTE(outside):
            return None
        first, *between, last = outside.split(b'"')
        pieces[::2] = first, *(piece or b'\\"' for piece in between), last
        return b"".join(pieces)

    @cached_property
    def _template(self) -> bytes:
        names = (encode_exact(name).replace(b"%", b"%%") for name in self.header.names)
        return b"{" + b",".join(name + b':"%b"' for name in names) + b"}"
