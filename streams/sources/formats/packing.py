"""Compressed files and zip archives, known by their first bytes."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import IO, Any, NamedTuple

from streams.core.errors import PollFailed

SUFFIX = re.compile(r"\.(gz|bz2|xz|zip)$")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P\x90))|(?P<lzma>\xfd7zXZ\0)"
    rb"|(?P<zip>PK(\x03\x04|\x05\x06))"
)
_NOT_DATA = re.compile(r"(^|/)(__MACOSX/|\.|$|(readme|licen[cs]e)(\.\w+)?$)", re.IGNORECASE)
_NAMES_SHOWN = 10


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
