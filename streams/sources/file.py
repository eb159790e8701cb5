"""A source that is one file for each scope: a named one, or the newest that a pattern matches."""

import glob
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO

from streams.core.errors import PollFailed, SettingsError
from streams.feed.file import Feed
from streams.feed.places import failing_poll, filesystem, is_remote, path_step
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import FileSource
from streams.sources.detached import detached
from streams.sources.file_versions import LocalFile, downloaded, newest_local, newest_remote
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import (
    CacheValidators,
    Items,
    NotModified,
    PageEnd,
    ReadRequest,
    Source,
)
from streams.sources.formats.registry import UNKNOWN, RowReader, format_of

BYTES_MIN = 1 << 20
"""A smaller file is read in less time than the process takes to start."""
SECONDS_MAX = 86_400
"""A whole snapshot is sent at least this often, so that the topic has one for `reconcile`."""
_READ_BYTES = 1 << 18


def compare_bytes(
    file: IO[bytes], kind: str | None, reading: ReadRequest, bytes_max: int
) -> NotModified | CacheValidators | None:
    """Hash the file and rewind it. Returns None for a file that is not worth it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not BYTES_MIN <= size <= bytes_max:
        return None
    digest, now = sha256(str(kind).encode()), time.time()
    while chunk := file.read(_READ_BYTES):
        digest.update(chunk)
        reading.check()
    file.seek(0)
    last = reading.validators
    if last.get("sha256") == digest.hexdigest() and 0 <= now - float(last["at"]) < SECONDS_MAX:
        return NotModified()
    return CacheValidators({"sha256": digest.hexdigest(), "at": repr(now)}, size)


class FileReader(Source):
    conditional = compares_bytes = True

    def __init__(self, feed: Feed, settings: FileSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = Secrets(feed.folder)
        self._reader = RowReader(feed, settings)
        self._is_pattern = glob.escape(settings.path) != settings.path
        name = self._secrets.fill(settings.path)
        if not (format_of(settings, name) or self._is_pattern or name.lower().endswith(".zip")):
            raise SettingsError(f"{shown(settings.path)}: {UNKNOWN}")

    @detached
    def read(self, reading: ReadRequest) -> Items:
        allowance = Allowance(reading, self._feed.limits.source_bytes)
        with (
            self._secrets.naming(shown(self._settings.path, reading.scope)),
            failing_poll(self._secrets, "cannot read"),
            self._opened(reading, allowance) as (file, name),
        ):
            kind, bytes_max = format_of(self._settings, name), self._feed.limits.source_bytes
            if reading.keeps_validators and (
                found := compare_bytes(file, kind, reading, bytes_max)
            ):
                yield found
                if isinstance(found, NotModified):
                    return
            yield from self._reader.rows(file, kind, allowance, {})
        # Only now, since a file's rows may be in any order.
        yield PageEnd()

    @contextmanager
    def _opened(
        self, reading: ReadRequest, allowance: Allowance
    ) -> Iterator[tuple[IO[bytes], str]]:
        """Open the scope's file, and give it with its name. A file named as the pattern wins."""
        settings, secrets, folder = self._settings, self._secrets, self._feed.folder
        values = reading.days | {"scope": path_step(reading.scope)}
        place = secrets.fill(settings.path, values)
        pattern = secrets.fill(settings.path, {name: glob.escape(values[name]) for name in values})
        by_name = settings.newest == "name"
        if is_remote(place):
            system, name = filesystem(place, settings.options, secrets)
            if self._is_pattern and not system.exists(name):
                place = name = newest_remote(
                    *filesystem(pattern, settings.options, secrets), by_name=by_name
                )
            with downloaded(system, name, allowance) as copy:
                yield copy, place
            return
        path = folder / Path(place).expanduser()
        if self._is_pattern and not path.exists():
            path = newest_local(folder, str(Path(pattern).expanduser()), by_name=by_name)
        if not stat.S_ISREG(path.stat().st_mode):
            raise PollFailed("it is not a regular file")
        with LocalFile(path) as file:
            yield file, path.name
