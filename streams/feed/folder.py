"""The feeds in some files and folders, as they are added, edited, broken and removed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from streams.core.errors import SettingsError
from streams.core.health import Finding
from streams.feed.file import DEFAULTS_FILE, FEED_CHARS_MAX, NAME, Feed, load_feed

_NAME_LINE = re.compile(rf"""^\ufeff?[ \t]*name\s*=\s*["']({NAME.pattern})["']""", re.MULTILINE)
_Version = tuple[tuple[int, int, int] | None, ...]
"""The inode, size and change time of a feed file and of its folder's defaults."""


@dataclass(frozen=True)
class BrokenFile:
    path: Path
    name: str
    """Its feed's name, as far as that can be told."""
    error: SettingsError

    def finding(self, consequence: str) -> Finding:
        message = f"the feed file cannot be used{consequence}"
        step = "streams check FEED"
        return Finding("feed_file_broken", message, str(self.error), step, subject=str(self.path))


class FeedFolder:
    """A file that breaks keeps its last good settings in `feeds`, and is in `broken` too."""

    def __init__(self, paths: Iterable[Path], named: Iterable[Feed] = ()) -> None:
        """`named` are feeds that were given by name. They stay as they are."""
        self._named = {feed.name: feed for feed in named}
        self.feeds: dict[str, Feed] = {}
        self.broken: list[BrokenFile] = []
        self._paths = list(paths)
        self._seen: dict[Path, _Version] = {}
        self._loaded: dict[Path, _Version] = {}
        self._good: dict[Path, Feed] = {}
        self._bad: dict[Path, BrokenFile] = {}
        for path in self._paths:
            if path.is_dir() and not _files_at(path):
                raise SettingsError(f"{path}: this folder holds no .toml file of a feed")
        self.scan(at_once=True)
        if not self.feeds and not self.broken:
            raise SettingsError(f"{DEFAULTS_FILE} is no feed: name its folder instead")

    def scan(self, *, at_once: bool = False) -> None:
        """Take up each change that the last scan saw too, since a file may be half written.

        With `at_once`, read every file now.
        """
        files = {file.absolute(): file for path in self._paths for file in _files_at(path)}
        before, self._seen = self._seen, {path: _version(path) for path in files}
        for path in list(self._seen | self._loaded):
            now = self._seen.get(path)
            if at_once or before.get(path) == now != self._loaded.get(path):
                self._take_up(path, files.get(path, path), now)
        self._name_feeds()

    def _take_up(self, path: Path, as_given: Path, version: _Version | None) -> None:
        self._bad.pop(path, None)
        if version is None:
            del self._loaded[path]
            self._good.pop(path, None)
            return
        self._loaded[path] = version
        if version[0] is None and path in self._good:
            del self._good[path]
            return  # a file that was named by itself has been removed
        try:
            self._good[path] = load_feed(as_given)
        except SettingsError as error:
            name = self._good[path].name if path in self._good else _guess_name(path)
            self._bad[path] = BrokenFile(path, name, error)

    def _name_feeds(self) -> None:
        """Index the feeds by name. Of files with one name, only that already in use may stay so."""
        by_name: defaultdict[str, list[Feed]] = defaultdict(list)
        for feed in self._good.values():
            by_name[feed.name].append(feed)
        feeds, broken = {}, list(self._bad.values())
        for name, rivals in by_name.items():
            in_use = self.feeds[name].path if name in self.feeds else None
            for feed in rivals:
                if len(rivals) == 1 or feed.path == in_use:
                    feeds[name] = feed
                else:
                    clash = f"{rivals[0].path} and {rivals[1].path} are both named {name!r}"
                    broken.append(BrokenFile(feed.path, name, SettingsError(clash)))
        self.feeds, self.broken = self._named | feeds, broken


def load_feeds(paths: Iterable[Path]) -> list[Feed]:
    """Load the feeds in some files and folders. The first broken file raises its error."""
    folder = FeedFolder(paths)
    if folder.broken:
        raise folder.broken[0].error
    return list(folder.feeds.values())


def is_feed_folder(path: Path) -> bool:
    return os.path.isdir(path) and bool(_files_at(path))


def _files_at(path: Path) -> list[Path]:
    """List the feed files at a path. Hidden files in a folder are editors' locks and the like."""
    files = [path]
    with suppress(OSError):
        if path.is_dir():
            files = sorted(file for file in path.glob("*.toml") if not file.name.startswith("."))
    return [file for file in files if file.name != DEFAULTS_FILE]


def _version(path: Path) -> _Version:
    return tuple(map(_stat, (path, path.parent / DEFAULTS_FILE)))


def _stat(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
    return None


def _guess_name(path: Path) -> str:
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        if match := _NAME_LINE.search(file.read(FEED_CHARS_MAX).partition("\n[")[0]):
            return match[1]
    return re.sub(r"[^A-Za-z0-9._-]", "_", path.stem)
