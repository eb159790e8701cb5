"""Which file a pattern means, and how to read one version of it while others may write."""

import datetime
import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from streams.core.errors import PollFailed
from streams.sources.formats.content import CHUNK_BYTES, Allowance

_IN_MEMORY_BYTES = 8 << 20
_REWRITTEN = (
    "the file was written to while it was read: write each version under another name, and "
    "rename it into place"
)
# Hidden files, an office program's lock files, and downloads that are under way.
_UNFINISHED = re.compile(r"(^|/)(\.|~\$)[^/]*$|\.(tmp|part|partial|filepart|crdownload)$")
# What the file systems of fsspec call the time of the last write.
_MODIFIED = ("mtime", "LastModified", "last_modified", "updated", "modify", "modificationTime")
_TIMES = (*_MODIFIED, "date_time", "created")


class LocalFile(io.FileIO):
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


@contextmanager
def downloaded(system: Any, path: str, allowance: Allowance) -> Iterator[IO[bytes]]:
    """Give a copy of a remote file, if it stayed the same while it was copied."""

    def version() -> list[object]:
        system.invalidate_cache()
        facts = system.info(path)
        return [facts.get(name) for name in ("size", "ETag", "etag", "generation", *_MODIFIED)]

    with SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
        before = version()
        with system.open(path, "rb") as file:
            while chunk := file.read(16 * CHUNK_BYTES):
                allowance.check(copy.tell() + len(chunk))
                copy.write(chunk)
        if version() != before:
            raise PollFailed(_REWRITTEN)
        yield copy


def newest_local(folder: Path, pattern: str, *, by_name: bool) -> Path:
    paths = (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))
    times = {str(path): path.stat().st_mtime_ns for path in paths if path.is_file()}
    return Path(_newest(times, by_name))


def newest_remote(system: Any, pattern: str, *, by_name: bool) -> str:
    found = system.glob(pattern, detail=True)
    times = {name: _modified(facts) for name, facts in found.items() if facts["type"] == "file"}
    return _newest(times, by_name)


def _modified(facts: dict[str, Any]) -> Any:
    time = next(filter(None, map(facts.get, _TIMES)), None)
    return time.timestamp() if isinstance(time, datetime.datetime) else time


def _newest(times: dict[str, Any], by_name: bool) -> str:
    names = [name for name in times if not _UNFINISHED.search(name)]
    if not names:
        raise PollFailed("no file matches the pattern")
    if not by_name and any(times[name] is None for name in names):
        raise PollFailed('this file system gives no times: set newest = "name" under [source]')
    return max(names, key=lambda name: (0 if by_name else times[name], _natural(name)))


def _natural(name: str) -> list[str]:
    """Sort `9.csv` before `10.csv`."""
    return [part.zfill(32) if part.isdigit() else part for part in re.split("([0-9]+)", name)]
