"""Which files a pattern means, and how to read one version of each while others may write."""

import glob
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

from streams.core.errors import PollFailed
from streams.sources.formats.content import CHUNK_BYTES, Allowance

_IN_MEMORY_BYTES = 8 << 20
_REWRITTEN = (
    "the file was written to while it was read: write each version under another name, and "
    "rename it into place"
)
# Hidden files, an office program's lock files, Hadoop's markers, and downloads that are under way.
_NO_DATA = re.compile(
    r"(^|/)(\.|~\$|_(SUCCESS|started|committed|(common_)?metadata))[^/]*$|/_temporary/"
    r"|\.(tmp|part|partial|filepart|crdownload)$"
)
# As Spark, Hive, Beam, Redshift, Snowflake and BigQuery number them.
_PART_NUMBER = re.compile(
    r"(?<![a-z])(part|shard|chunk)[-_.]?([mr]-)?\d+|\d+-of-\d+|^data_\d+_\d+_\d+|^0\d{5}_\d+"
    r"|(?<!\d)0{6}\d{6}(?!\d)",
    re.IGNORECASE,
)
_RUN_ID = re.compile(r"tid-\d+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(-\d+-\d+(?=-c))?")
# What the file systems of fsspec call the time of the last write.
_MODIFIED = ("mtime", "LastModified", "last_modified", "updated", "modify", "modificationTime")
_TIMES = (*_MODIFIED, "date_time", "created")


class Listed(NamedTuple):
    """One version of a file."""

    path: str
    size: int | None
    modified: float | None
    """As a Unix time."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def name_order(self) -> tuple[str, ...]:
        """What sorts `9.csv` before `10.csv`."""
        pieces = re.split("([0-9]+)", self.path)
        return tuple(piece.zfill(32) if piece.isdigit() else piece for piece in pieces)


def is_part(name: str) -> bool:
    """Say whether a file's name is like that of one part of an export."""
    return bool(_PART_NUMBER.search(name))


def parts_pattern(name: str) -> str | None:
    """Give the pattern that matches a part's name and those of the other parts, if it is one."""
    if _NO_DATA.search(name) or not (number := _PART_NUMBER.search(name)):
        return None
    before = name[: number.start()] + re.split("[0-9]", number[0])[0]
    extension = "".join(re.findall(r"(?:\.[A-Za-z]+[0-9]?)+$", name))
    return f"{glob.escape(before)}*{extension}"


def without_run_id(path: str) -> str:
    """Give a part's path as it is in every export."""
    return _RUN_ID.sub("", path)


class _LocalFile(io.FileIO):
    """A file whose reads fail once it was written to, so that no row is part old and part new."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._opened = self._version()

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self._version() != self._opened:
            raise PollFailed(_REWRITTEN)
        return data

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns


class LocalFiles:
    """The files of this machine. A path may be relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def exists(self, path: str) -> bool:
        return (self._folder / path).exists()

    def named(self, path: str) -> Listed:
        status = (self._folder / path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise PollFailed("it is not a regular file")
        return Listed(path, status.st_size, status.st_mtime)

    def matching(self, pattern: str) -> list[Listed]:
        paths = glob.iglob(pattern, root_dir=self._folder, recursive=True)
        return _with_data([self.named(path) for path in paths if (self._folder / path).is_file()])

    @contextmanager
    def opened(self, path: str, allowance: Allowance) -> Iterator[IO[bytes]]:
        with _LocalFile(self._folder / path) as file:
            yield file


class RemoteFiles:
    """The files of an fsspec file system."""

    def __init__(self, system: Any) -> None:
        self._system = system

    def exists(self, path: str) -> bool:
        return bool(self._system.exists(path))

    def named(self, path: str) -> Listed:
        return _listed(path, self._system.info(path))

    def matching(self, pattern: str) -> list[Listed]:
        self._system.invalidate_cache()
        entries = self._system.glob(pattern, detail=True).items()
        return _with_data(
            [_listed(path, facts) for path, facts in entries if facts["type"] == "file"]
        )

    @contextmanager
    def opened(self, path: str, allowance: Allowance) -> Iterator[IO[bytes]]:
        """Give a copy of a file, if it stayed the same while it was copied."""
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
            before = self._version(path)
            with self._system.open(path, "rb") as file:
                while chunk := file.read(16 * CHUNK_BYTES):
                    allowance.check(copy.tell() + len(chunk))
                    copy.write(chunk)
            if self._version(path) != before:
                raise PollFailed(_REWRITTEN)
            yield copy

    def _version(self, path: str) -> list[object]:
        self._system.invalidate_cache()
        facts = self._system.info(path)
        return [facts.get(name) for name in ("size", "ETag", "etag", "generation", *_MODIFIED)]


def _with_data(files: list[Listed]) -> list[Listed]:
    """Give the files that may hold rows, in the order of their names."""
    if not (files := [file for file in files if not _NO_DATA.search(file.path)]):
        raise PollFailed("no file matches the pattern")
    return sorted(files, key=lambda file: file.name_order)


def _listed(path: str, facts: dict[str, Any]) -> Listed:
    time = next(filter(None, map(facts.get, _TIMES)), None)
    if isinstance(time, tuple):  # in a zip archive
        time = "{:04}{:02}{:02}{:02}{:02}{:02}".format(*time)
    if isinstance(time, str):
        time = _listed_time(time)
    return Listed(path, facts.get("size"), time.timestamp() if isinstance(time, datetime) else time)


def _listed_time(text: str) -> datetime | None:
    """Read a time as an object store gives it, or an FTP server with or without MLSD."""
    with suppress(ValueError):
        return datetime.fromisoformat(re.sub(r"^(\d{8})(\d{6}.*)", r"\1T\2Z", text))
    with suppress(ValueError):
        return datetime.strptime(text, "%b %d %Y").replace(tzinfo=UTC)
    # The listing leaves out the year of the last months' files, and gives the server's own time.
    latest = datetime.now(UTC) + timedelta(days=2)
    for year in (latest.year, latest.year - 1):
        with suppress(ValueError):
            time = datetime.strptime(f"{year} {text}", "%Y %b %d %H:%M").replace(tzinfo=UTC)
            if time <= latest:
                return time
    return None
