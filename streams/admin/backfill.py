"""Loading a source's past: one poll for each old version, as of its own time."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from streams.admin.old_versions import OldVersion, commits
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.summary import Summary
from streams.feed.file import Feed
from streams.feed.places import is_remote, path_step
from streams.feed.secrets import Secrets
from streams.feed.source_settings import FileSource, Formatted
from streams.modes.mode import Mode
from streams.runtime.pipeline import run_once
from streams.sources.file import FileReader
from streams.sources.formats.registry import format_of
from streams.stages.poller.past import check_past
from streams.stages.poller.poll import PollOptions
from streams.store.db.database import Database
from streams.store.ledger import decisions
from streams.store.ledger.epochs import Epoch

LOADED = "backfill.loaded"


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
        path = Path(secrets.fill(source.path, {"scope": path_step(scope)})).expanduser()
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
    """What names a version in the ledger: its place in history, and the hash of its bytes."""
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
