"""Loading a source's past: one poll for each old version, from dated files or from git."""

import re
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from hashlib import file_digest
from os.path import expanduser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

import msgspec

from streams.clients.filesystems import is_remote
from streams.core.errors import BadRow, SettingsError, StreamsError
from streams.core.protocol.summary import Summary
from streams.core.rows.instants import read_instant, time_text
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, path_step
from streams.feed.source_settings import FileSource, Formatted
from streams.modes.mode import Mode
from streams.queries.page import feed_time
from streams.runtime.pipeline import run_once
from streams.service.log import log
from streams.sources.file import FileReader
from streams.sources.formats.registry import format_of
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.poller import check_past
from streams.store.db.database import Database
from streams.store.ledger import decisions
from streams.store.ledger.epochs import Epoch

_GIT_SECONDS = 600
_YEAR_FIRST = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-_./]?)(\d\d)\2(\d\d)"
    r"(?:(?:[T_ -]| at )?(?!(?:19|20)\d\d[-_.]\d\d[-_.]\d\d)"  # a second date is no time
    r"(\d\d)[-_.:h]?(\d\d)(?:[-_.:]?(\d\d))?(Z|\+\d\d:?\d\d)?)?(?!\d)",
    re.ASCII,
)
_YEAR_LAST = re.compile(r"(?<!\d)\d\d?([-_. ])(?:\d\d?|[A-Za-z]{3,9})\1(?:19|20)\d\d(?!\d)")
_MONTH = re.compile(r"(?<!\d)(?<!\d[-_.])((?:19|20)\d\d)[-_/](\d\d)(?![-_.]?\d)", re.ASCII)
_NO_BLOB = "0" * 40
LOADED = "backfill.loaded"


class OldVersion(NamedTuple):
    at: str
    scope: str
    label: str
    """The file's name, or the commit."""
    path: Path
    blob: str | None = None
    """Its id in git, if it is not the file as it now is."""

    def write_blob(self, target: IO[bytes]) -> None:
        _git(self.path, "cat-file", "blob", str(self.blob), out=target)


def dated_files(feed: Feed, scope: str, paths: Iterable[Path]) -> list[OldVersion]:
    """The files, and those in the folders, by the times in their names."""
    by_time: dict[str, OldVersion] = {}
    for path in dict.fromkeys(file for given in paths for file in _files_at(given)):
        version = OldVersion(_time_in(feed, path), scope, path.name, path)
        if (other := by_time.setdefault(version.at, version)) is not version:
            raise SettingsError(
                f"{other.path} and {path} have the same time in their names: leave one out"
            )
    return sorted(by_time.values())


def _files_at(path: Path) -> list[Path]:
    paths = [path]
    if path.is_dir():
        inside = (file.relative_to(path) for file in sorted(path.rglob("*")))
        paths = [path / file for file in inside if not re.search(r"(^|/)(\.|~\$)", file.as_posix())]
    if files := [file for file in paths if file.is_file()]:
        return files
    raise SettingsError(
        f"{path}: there is no such file" if not path.is_dir() else f"{path} is empty"
    )


def _time_in(feed: Feed, path: Path) -> str:
    """The time in the file's name, or else in its folders'. When it was saved proves nothing."""
    for text in (path.name, path.as_posix()):
        try:
            times = set(_times(text, feed.policy.date_order))
        except BadRow as error:
            raise SettingsError(f"{path}: {error}") from None
        if len(times) > 1:
            raise SettingsError(f"{path}: there are several dates in its name: keep only its own")
        if times:
            return feed_time(feed, times.pop())
    raise SettingsError(f"{path}: put the file's date in its name, as in rows-2026-03-01.csv")


def _times(text: str, date_order: str | None) -> Iterator[str]:
    spellings = [
        f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}{zone}"
        for year, _, month, day, hour, minute, second, zone in _YEAR_FIRST.findall(text)
    ]
    if not spellings:
        days = (read_instant(m[0].replace("_", "-"), date_order) for m in _YEAR_LAST.finditer(text))
        spellings = [day.removesuffix("Z") for day in days if day]
    spellings = spellings or [f"{year}-{month}-01" for year, month in _MONTH.findall(text)]
    return filter(read_instant, spellings)


def commits(scope: str, path: Path) -> list[OldVersion]:
    """Each version of the file on the current branch, across renames, oldest first.

    A commit's time is when it was committed, but always after that of the version before it.
    """
    if _git(path, "rev-parse", "--is-shallow-repository").strip() == "true":
        log.warning("backfill.shallow", reason="this clone lacks older commits: fetch --unshallow")
    options = ("--first-parent", "-m", "--follow", "--raw", "--no-abbrev", "--no-show-signature")
    text = _git(path, "log", *options, "--format=commit %H %ct", "--", path.name)
    pattern = r"^commit (\w+) (-?\d+)\n+:\d+ \d+ \w+ (\w+) "
    versions, before = [], datetime.min.replace(tzinfo=UTC)
    for commit, seconds, blob in reversed(re.findall(pattern, text, re.MULTILINE)):
        if not blob.startswith(_NO_BLOB):  # a file that is gone is no empty snapshot
            before = max(
                before + timedelta(microseconds=1), datetime.fromtimestamp(int(seconds), UTC)
            )
            versions.append(OldVersion(time_text(before), scope, commit[:12], path, blob))
    if not versions:
        raise SettingsError(f"{path}: git has no commit of this file")
    return versions


def _git(path: Path, *arguments: str, out: IO[bytes] | int = subprocess.PIPE) -> str:
    command = ["git", "-C", str(path.parent), "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=subprocess.PIPE,
            timeout=_GIT_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise SettingsError("--git needs the program git: install it") from None
    except subprocess.TimeoutExpired:
        raise SettingsError(f"{path}: git did not finish in {_GIT_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise SettingsError(f"{path}: git cannot read its history: {cause}")
    return (done.stdout or b"").decode(errors="replace")


class Loaded(NamedTuple):
    version: OldVersion
    summary: Summary | None
    """None if an earlier run had loaded it."""


def git_versions(feed: Feed, scopes: Sequence[str]) -> list[OldVersion]:
    """The commits of each scope's file, in order of time."""
    source, secrets = feed.source, Secrets(feed.folder)
    if not isinstance(source, FileSource) or is_remote(secrets.fill(source.path)):
        raise SettingsError(f"{feed.path}: --git needs a source that is a local file")
    versions = []
    for scope in scopes:
        path = Path(expanduser(secrets.fill(source.path, {"scope": path_step(scope)})))
        versions += commits(scope, (feed.folder / path).resolve())
    return sorted(versions)


def backfill(
    feed: Feed,
    versions: Sequence[OldVersion],
    mode: Mode,
    options: PollOptions,
    stop: threading.Event,
    *,
    skip_failed: bool = False,
) -> Iterator[Loaded]:
    """Load what no earlier run did. It ends at a version that fails, which can then be fixed."""
    with mode.open_database(create=True) as database:
        epoch, snapshot_log = mode.open_snapshot_log(feed, database)
        snapshot_log.close()
        subjects = [_subject(epoch, version) for version in versions]
        done = [decisions.latest(database, feed.name, LOADED, subject) for subject in subjects]
        _check_order(database, epoch, [v for v, d in zip(versions, done, strict=True) if not d])
        for version, subject, is_done in zip(versions, subjects, done, strict=True):
            if is_done:
                yield Loaded(version, None)
                continue
            summary = _load(feed, version, mode, options, stop)
            if stop.is_set() and not summary.complete:
                raise StreamsError("stopped: run the same command again to go on")
            if summary.complete or skip_failed:
                detail = {"version": version.label, "at": version.at, "outcome": summary.outcome}
                decisions.record(
                    database, feed.name, LOADED, detail, reason=options.reason, subject=subject
                )
            yield Loaded(version, summary)
            if not (summary.complete or skip_failed):
                return


def _subject(epoch: Epoch, version: OldVersion) -> str:
    """Name a version for the ledger, by its epoch, time and scope and the hash of its bytes."""
    try:
        if version.blob:
            content = f"git:{version.blob}"
        else:
            with version.path.open("rb") as file:
                content = f"sha256:{file_digest(file, 'sha256').hexdigest()}"
    except OSError as error:
        raise SettingsError(f"{version.path}: cannot read it: {error.strerror}") from None
    return f"{epoch.number} {version.at} {content} {version.scope}".strip()


def _check_order(database: Database, epoch: Epoch, versions: list[OldVersion]) -> None:
    """Refuse before anything is loaded: each scope's first version, and the last of all."""
    firsts = {version.scope: version for version in reversed(versions)}
    for version in (*firsts.values(), *versions[-1:]):
        try:
            check_past(database, epoch, version.scope, version.at)
        except SettingsError as error:
            raise SettingsError(f"{version.label}: {error}") from None


def _load(
    feed: Feed, version: OldVersion, mode: Mode, options: PollOptions, stop: threading.Event
) -> Summary:
    with TemporaryDirectory() as folder:
        # Under a plain name, since a source's `path` can be a pattern or hold a placeholder.
        copy = Path(folder, "version" + "".join(filter(_is_plain, version.path.suffixes[-2:])))
        try:
            if version.blob:
                with copy.open("wb") as target:
                    version.write_blob(target)
            else:
                copy.symlink_to(version.path.absolute())
        except OSError as error:
            raise StreamsError(f"{version.label}: cannot copy it: {error.strerror}") from None
        source = FileReader(feed, _settings(feed, copy))
        given = replace(options, at=version.at)
        return run_once(feed, mode, given, stop, source=source, scopes=[version.scope])


def _is_plain(suffix: str) -> bool:
    return suffix[1:].isalnum()


def _settings(feed: Feed, path: Path) -> FileSource:
    """The feed's own way of reading a file, so that a saved reply of an API is read like one."""
    source = feed.source
    if not isinstance(source, Formatted):
        return FileSource(path=str(path))
    shared = {name: getattr(source, name) for name in Formatted.__struct_fields__}
    settings = FileSource(path=str(path), **shared)
    if format_of(settings, path.name) or not isinstance(source, FileSource):
        return settings
    return msgspec.structs.replace(settings, format=format_of(source, source.path))
