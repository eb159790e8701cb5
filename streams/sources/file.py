"""A source of files: for each scope a named one, the newest of a pattern, or all as parts."""

import glob
import os
import time
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from os.path import expanduser
from typing import IO

from streams.clients.filesystems import filesystem, is_remote, reading_from
from streams.core.errors import PollFailed, SettingsError
from streams.core.protocol.records import identity
from streams.core.rows.keys import KeyReader
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, path_step, shown
from streams.feed.source_settings import FileSource
from streams.sources.detached import detached
from streams.sources.file_versions import Listed, LocalFiles, RemoteFiles, is_part, without_run_id
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import (
    CacheValidators,
    Contradiction,
    FileVersion,
    Items,
    NoLineEnd,
    NotModified,
    PageEnd,
    PartEnd,
    ReadRequest,
    Source,
)
from streams.sources.formats.registry import (
    UNKNOWN,
    RowReader,
    format_of,
    hash_of,
    is_open_ended,
)

BYTES_MIN = 1 << 20
"""A smaller file is read in less time than the process takes to start."""
SECONDS_MAX = 86_400
"""A whole snapshot is sent at least this often, so that the topic has one for `reconcile`."""
_FILES_REMEMBERED = 32
_Files = LocalFiles | RemoteFiles


class FileReader(Source):
    conditional = compares_bytes = True

    def __init__(self, feed: Feed, settings: FileSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = Secrets(feed.folder)
        self._reader = RowReader(feed, settings)
        self._is_pattern = glob.escape(settings.path) != settings.path
        name = self._secrets.fill(settings.path)
        if settings.parts and not self._is_pattern:
            raise SettingsError(
                f'{feed.path}: `parts` needs a pattern as `path`, such as "out/*.csv"'
            )
        if not (format_of(settings, name) or self._is_pattern or name.lower().endswith(".zip")):
            raise SettingsError(f"{shown(settings.path)}: {UNKNOWN}")

    @detached
    def read(self, reading: ReadRequest) -> Items:
        allowance = Allowance(reading, self._feed.limits.source_bytes)
        with reading_from(self._secrets, shown(self._settings.path, reading.scope)):
            files, path, pattern = self._locate(reading)
            if self._settings.parts:
                yield from self._parts(files, pattern, allowance)
            elif self._is_pattern and not files.exists(path):
                matches = files.matching(pattern)
                newest = self._newest(matches)
                self._refuse_rewritten_parts(files, matches, reading)
                yield from self._whole(files, newest, allowance)
            else:
                yield from self._whole(files, files.named(path), allowance)

    def _locate(self, reading: ReadRequest) -> tuple[_Files, str, str]:
        """Give the scope's file system, and its path there: as a name, and as a pattern."""
        settings, secrets = self._settings, self._secrets
        values = reading.days | {"scope": path_step(reading.scope)}
        path = secrets.fill(settings.path, values)
        pattern = secrets.fill(settings.path, {name: glob.escape(values[name]) for name in values})
        if not is_remote(path):
            return LocalFiles(self._feed.folder), expanduser(path), expanduser(pattern)
        system, inner = filesystem(path, settings.options, secrets)
        if pattern == path:
            return RemoteFiles(system), inner, inner
        return RemoteFiles(system), inner, filesystem(pattern, settings.options, secrets)[1]

    def _newest(self, matches: list[Listed]) -> Listed:
        newest = self._settings.newest
        if newest is None and (part := next(filter(is_part, (m.name for m in matches)), None)):
            raise self._as_parts(part)
        if newest == "name":
            return matches[-1]
        if any(match.modified is None for match in matches):
            raise PollFailed('this file system gives no times: set newest = "name" under [source]')
        return max(reversed(matches), key=lambda match: match.modified or 0)

    def _refuse_rewritten_parts(
        self, files: _Files, matches: list[Listed], reading: ReadRequest
    ) -> None:
        """Tell parts from versions: an older file is written again, and holds other keys."""
        if self._settings.newest or self._settings.partial or self._feed.cursor:
            return
        latest = sorted(matches, key=lambda match: match.modified or 0)[-_FILES_REMEMBERED:]
        times = {identity(match.path): match.modified or 0 for match in latest}
        unread = list(reading.memory.file_times.items())[:-1]
        if len(latest) > 1 and any(times.get(name, time) != time for name, time in unread):
            other, ours = (self._keys(files, match, reading) for match in latest[-2:])
            if ours and other and ours.isdisjoint(other):
                raise self._as_parts(latest[-1].name)
        reading.memory.file_times = times

    def _keys(self, files: _Files, listed: Listed, reading: ReadRequest) -> set[int]:
        """Hash the keys of a file's rows, as far as they can be read."""
        allowance, hashes = Allowance(reading, self._feed.limits.source_bytes), set[int]()
        kind, key_reader = format_of(self._settings, listed.path), KeyReader("", self._feed.key)
        with suppress(PollFailed), files.opened(listed.path, allowance) as file:
            for item in self._reader.rows(file, kind, allowance, {}):
                if isinstance(item, RowBlock):
                    hashes.update(map(hash, filter(None, key_reader.keys(item.rows()))))
        return hashes

    def _as_parts(self, name: str) -> SettingsError:
        return SettingsError(
            f"{self._feed.path}: {self._secrets.scrub(name)!r} looks like one part of an "
            "export: under [source], set parts = true to read all the files as one snapshot, "
            'or newest = "modified" to read the latest alone'
        )

    def _whole(self, files: _Files, listed: Listed, allowance: Allowance) -> Items:
        reading, kind = allowance.reading, format_of(self._settings, listed.path)
        with files.opened(listed.path, allowance) as file:
            if reading.keeps_validators:
                notices = self._version(file, listed, kind, reading)
                yield from notices
                if notices == [NotModified()]:
                    return
            yield from self._reader.rows(file, kind, allowance, {})
        # Only now, since a file's rows may be in any order.
        yield PageEnd()

    def _version(
        self, file: IO[bytes], listed: Listed, kind: str | None, reading: ReadRequest
    ) -> list[NotModified | CacheValidators | FileVersion]:
        """Say which version of the file this is, or that it is the one that was read last."""
        by_name = self._settings.newest == "name"
        label = self._secrets.scrub(listed.name)
        order = Listed(self._secrets.scrub(listed.path), None, None).name_order if by_name else ()
        version, size = FileVersion(label, listed.modified, order), file.seek(0, os.SEEK_END)
        if size > self._feed.limits.source_bytes or not (is_open_ended(kind) or size >= BYTES_MIN):
            return [version]
        digest, now, last = hash_of(file, kind, reading), time.time(), reading.validators
        version = replace(version, sha256=digest, may_be_cut=is_open_ended(kind))
        if size < BYTES_MIN:
            return [version]
        if last.get("sha256") == digest and 0 <= now - float(last["at"]) < SECONDS_MAX:
            return [NotModified()]
        return [CacheValidators({"sha256": digest, "at": repr(now)}, size), version]

    def _parts(self, files: _Files, pattern: str, allowance: Allowance) -> Items:
        matches = files.matching(pattern)
        if not (parts := [part for part in matches if part.size != 0]):
            raise PollFailed("every part is empty")
        names = [self._secrets.scrub(without_run_id(part.path)) for part in parts]
        if allowance.reading.keeps_validators:
            kind = format_of(self._settings, parts[-1].path)
            sizes = [part.size for part in parts]
            yield FileVersion(
                shown(self._settings.path, allowance.reading.scope),
                max(part.modified or 0 for part in matches) or None,
                sha256=sha256(repr((names, sizes)).encode()).hexdigest(),
                may_be_cut=is_open_ended(kind),
                parts=tuple(names),
            )
        for part, name in zip(parts, names, strict=True):
            with self._secrets.naming(part.name), files.opened(part.path, allowance) as file:
                kind = format_of(self._settings, part.path)
                for item in self._reader.rows(file, kind, allowance, {}):
                    if isinstance(item, NoLineEnd) and part is not parts[-1]:
                        reason = f"the part {name} has lost its last line end, so it may be cut"
                        yield Contradiction(reason, f"unended {name}".encode(errors="replace"))
                    yield item
            if part is not parts[-1]:
                yield PartEnd()
        if files.matching(pattern) != matches:
            raise PollFailed(
                "a part was written to, came or went while the parts were read: write each export "
                "to another folder, and rename that into place"
            )
        yield PageEnd()
