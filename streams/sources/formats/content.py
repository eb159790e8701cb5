"""A file or a reply as a format is given it: decompressed, within limits, and read as lines."""

import codecs
import io
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import IO, Any, NamedTuple

from streams.core.errors import PollFailed
from streams.core.rows.canonical import lines_of
from streams.core.source_memory import SourceMemory
from streams.feed.source_settings import Formatted
from streams.sources.formats.blocks import ENCODING_HINT
from streams.sources.formats.columns import Columns
from streams.sources.formats.items import ReadRequest

SUFFIX = re.compile(r"\.(gz|bz2|xz|zip)$")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P\x90))|(?P<lzma>\xfd7zXZ\0)"
    rb"|(?P<zip>PK(\x03\x04|\x05\x06))"
)
_NOT_DATA = re.compile(r"(^|/)(__MACOSX/|\.|$|(readme|licen[cs]e)(\.\w+)?$)", re.IGNORECASE)
_NAMES_SHOWN = 10
CHUNK_BYTES = 1 << 19
LINE_ENDS = (b"\n", b"\r")
HELD_BYTES_MAX = 32 << 20
"""The longest row that is held in memory: twice the highest `row_bytes`."""
TOO_LONG = f"a row is longer than {HELD_BYTES_MAX >> 20} MiB, or the format is not the one expected"
_SAYS_ITS_CHARSET = re.compile(rb"\xef\xbb\xbf|\s*<\?xml[^>]*\sencoding")


class Unpacked(NamedTuple):
    file: IO[bytes] | io.BufferedIOBase
    packed: bool
    member: str = ""
    """Its name in a zip archive."""


def packing_of(file: IO[bytes]) -> re.Match[bytes] | None:
    """Match a file's first bytes, if it is compressed or an archive. It is left at its start."""
    file.seek(0)
    magic = _MAGIC.match(file.read(10))
    file.seek(0)
    return magic


@contextmanager
def unpacked(file: IO[bytes], member: str | None) -> Iterator[Unpacked]:
    """Open what `file` holds, from its start. Damage that shows in the block fails the poll."""
    if (magic := packing_of(file)) is None:
        yield Unpacked(file, False)
        return
    from lzma import LZMAError
    from zipfile import BadZipFile

    try:
        if magic["zip"]:
            yield _member(file, member)
        elif magic["gzip"]:
            yield Unpacked(resolve_name("gzip:open")(file, "rb"), True)
        else:
            name = "bz2:BZ2Decompressor" if magic["bz2"] else "lzma:LZMADecompressor"
            yield Unpacked(io.BufferedReader(_Streams(file, resolve_name(name))), True)
    except (EOFError, OSError, ValueError, zlib.error, LZMAError, BadZipFile) as error:
        if isinstance(error, OSError) and error.errno and not magic["zip"]:
            raise
        raise PollFailed(f"the compressed data is cut short or damaged: {error}") from None


class _Streams(io.RawIOBase):
    """The bzip2 or xz streams of one file. Python's readers end in silence at a damaged second."""

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._new_stream = decompressor
        self._stream = decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # padding
                    if not (packed := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                        return 0
                self._stream = self._new_stream()
            elif self._stream.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("it ends too soon")
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _member(file: IO[bytes], pattern: str | None) -> Unpacked:
    from zipfile import ZipFile

    archive = ZipFile(file)
    names = archive.namelist()
    if "xl/workbook.xml" in names:  # a workbook is a zip archive too
        file.seek(0)
        return Unpacked(file, False)
    names = [name for name in names if name == pattern or not _NOT_DATA.search(name)]
    chosen = [name for name in names if name == pattern or fnmatchcase(name, pattern or "*")]
    if len(chosen) != 1:
        listed = ", ".join(map(repr, names[:_NAMES_SHOWN])) or "no file"
        raise PollFailed(f"the archive holds {listed}: `member` under [source] must match one file")
    try:
        return Unpacked(archive.open(chosen[0]), True, chosen[0])
    except (RuntimeError, NotImplementedError):
        raise PollFailed(
            f"{chosen[0]!r} has a password, or is compressed in a way that Python cannot read: "
            "pack it again"
        ) from None


class Allowance:
    """The bytes and the time that one poll may spend on its source."""

    def __init__(self, reading: ReadRequest, limit: int, setting: str = "source_bytes") -> None:
        self.reading = reading
        self._limit = limit
        self._setting = setting
        self._spent = 0

    def check(self, size: int) -> None:
        self.reading.check()
        if self._spent + size > self._limit:
            raise PollFailed(
                f"it holds more than {self._limit:,} bytes: raise `{self._setting}` under [limits]"
            )

    def spend(self, size: int) -> None:
        self.check(size)
        self._spent += size


class Content:
    """A file's bytes. Each way to read them begins at its start."""

    def __init__(
        self, file: IO[bytes], encoding: str, allowance: Allowance, member: str | None = None
    ) -> None:
        self.allowance = allowance
        self._member = member
        self._file = file
        self.encoding = codecs.lookup(encoding).name

    def heed_charset(self, charset: str) -> None:
        """Take a reply's charset, unless the feed file or the text itself gives one.

        Servers put their default charset on UTF-8 too, so text that is UTF-8 stays that.
        """
        try:
            "a".encode(charset)
        except (LookupError, ValueError):
            return
        if self.encoding != "utf-8" or (named := codecs.lookup(charset).name) == "utf-8":
            return
        with unpacked(self._file, self._member) as (file, _, _):
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            start = next(chunks, b"")
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self.encoding = "utf-16"
            elif not _SAYS_ITS_CHARSET.match(start):
                try:
                    deque(codecs.iterdecode(chain([start], chunks), "utf-8"), maxlen=0)
                except UnicodeDecodeError:
                    self.encoding = named

    def verify(self) -> str:
        """Check a compressed file, and give its name if it is in a zip archive.

        A checksum comes last, and until then damaged data would pass for changed rows.
        """
        size = 0
        with unpacked(self._file, self._member) as (file, packed, name):
            while packed and (chunk := file.read(CHUNK_BYTES)):
                size += len(chunk)
                self.allowance.check(size)
        return name

    def chunks(self) -> Iterator[bytes]:
        with unpacked(self._file, self._member) as (file, _, _):
            while chunk := file.read(CHUNK_BYTES):
                self.allowance.spend(len(chunk))
                yield chunk

    def utf8(self) -> Iterator[bytes]:
        """Give the chunks as UTF-8. Bytes that do not decode stay invalid, to fail in their row."""
        chunks = self.chunks() if self.encoding in ("utf-8", "utf-8-sig") else self._recoded()
        first = next(chunks, b"")
        if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise PollFailed('it is not UTF-8: set encoding = "utf-16" under [source]')
        if first := first.removeprefix(codecs.BOM_UTF8):
            yield first
        yield from filter(None, chunks)

    def _recoded(self) -> Iterator[bytes]:
        decode = codecs.getincrementaldecoder(self.encoding)("surrogateescape").decode
        try:
            for number, chunk in enumerate(self.chunks()):
                if number == 0 and chunk.startswith(codecs.BOM_UTF8):
                    raise PollFailed("it is marked as UTF-8: remove `encoding` under [source]")
                yield decode(chunk).encode("utf-8", "surrogatepass")
            yield decode(b"", True).encode("utf-8", "surrogatepass")
        except UnicodeError as error:
            raise PollFailed(f"it is not {self.encoding} ({error}): {ENCODING_HINT}") from None

    def blocks(self) -> Iterator[bytes]:
        """Give runs of whole lines in UTF-8, with their own line ends. The last may lack one."""
        rest = bytearray()
        for chunk in self.utf8():
            # A CR at the very end may be half of a CRLF.
            end = chunk.rfind(b"\n") + 1
            end = max(end, chunk.rfind(b"\r", end, -1) + 1)
            if end or rest.endswith(b"\r"):
                yield b"".join((rest, memoryview(chunk)[:end]))
                rest.clear()
            rest += chunk[end:]
            if len(rest) > HELD_BYTES_MAX:
                raise PollFailed(TOO_LONG)
        if rest:
            yield bytes(rest)


class Lines:
    """A file's lines, in UTF-8 and without their line ends."""

    def __init__(self, content: Content) -> None:
        self.number = 1
        """The number of the next line."""
        self._blocks = content.blocks()
        self._lines: list[bytes] = []
        self._at = 0
        self._last_is_open = False

    @property
    def ended_open(self) -> bool:
        """Whether the line last taken ends the file, and has no line end."""
        return self._last_is_open and self._at == len(self._lines)

    def ahead(self, count: int) -> bytes | None:
        """Give the line that is `count` lines past the next, or None past the end."""
        while self._at + count >= len(self._lines):
            if (block := next(self._blocks, None)) is None:
                return None
            del self._lines[: self._at]
            self._at = 0
            self._lines += lines_of(block)
            self._last_is_open = not block.endswith(LINE_ENDS)
        return self._lines[self._at + count]

    def held(self) -> list[bytes]:
        """Give the lines that were read and not yet taken."""
        return self._lines[self._at :]

    def take(self, count: int) -> list[bytes]:
        """Pass over lines that were looked at."""
        self._at += count
        self.number += count
        return self._lines[self._at - count : self._at]


@dataclass(frozen=True)
class SourceFile:
    """One file or reply, with the settings that say how to read it."""

    content: Content
    settings: Formatted
    columns: Columns
    wanted: Sequence[str] = ()
    """Paths outside the rows, such as the next page's cursor."""
    picked: dict[str, Any] = field(default_factory=dict)
    """The reader puts the value at each of the `wanted` paths here."""

    @property
    def spellings(self) -> list[str]:
        return self.content.allowance.reading.spellings

    @property
    def memory(self) -> SourceMemory:
        return self.content.allowance.reading.memory
