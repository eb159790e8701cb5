"""The documents that rows point at."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.health import Finding
from streams.core.rows.canonical import parse
from streams.core.rows.keys import key_of, part_text
from streams.core.rows.paths import lookup
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import DocumentSettings
from streams.sources.formats.content import Allowance
from streams.sources.formats.items import ReadRequest, Source
from streams.stages.poller.document_store import DocumentStore, Stored, chunks_of, hash_of

if TYPE_CHECKING:
    from streams.stages.poller.downloads import Downloads

Result = TypeVar("Result")


class _StoreFailed(Exception):
    """Carries a failure of the store past the handling of a failed download."""


class Documents:
    def __init__(self, feed: Feed, settings: DocumentSettings, source: Source) -> None:
        self._feed = feed
        self._settings = settings
        self._store = DocumentStore(feed)
        self._origin: Path | Downloads
        if settings.folder:
            folder = Secrets(feed.folder).fill(settings.folder)
            self._origin = (feed.folder / Path(folder).expanduser()).resolve()
            if not self._origin.is_dir():
                raise SettingsError(f"{feed.path}: under [documents], `folder` is not a folder")
        else:
            from streams.stages.poller import downloads

            self._origin = downloads.Downloads(feed, settings, source)

    def fetch(self, row: bytes, cache_key: str, reading: ReadRequest) -> Stored | None:
        """The row's document, in the store. `BadRow` if it cannot be had; None if there is none."""
        fields = parse(row)
        pointer = _text_at(fields, self._settings.field)
        if pointer is None:
            return None
        expected = _text_at(fields, self._settings.sha256_at)
        expected = expected and expected.lower().removeprefix("sha256:")
        name = f"{self._feed.name}\n{reading.scope}\n{cache_key}"
        stored = self._store.recall(name)
        if stored is None or expected not in (None, stored.payload_sha256):
            stored = self._read(pointer, reading, lambda chunks: self._store.put(chunks, expected))
            self._store.note(name, stored, key_of(fields, reading.scope, self._feed.key))
        return stored

    def take_finding(self) -> Finding | None:
        """The finding for a stored document that was changed or removed since the last call."""
        place, self._store.last_altered = self._store.last_altered, None
        if place is None:
            return None
        cause = f"{place} was not what we had stored, and was fetched again: find out who wrote it"
        step = "streams reconcile FEED  # checks every stored document"
        return Finding("document_altered", "a stored document was altered or removed", cause, step)

    def hash_at_source(self, row: bytes, reading: ReadRequest) -> str | None:
        """The SHA-256 of what the source serves for the row now. Nothing is stored."""
        pointer = _text_at(parse(row), self._settings.field)
        return None if pointer is None else self._read(pointer, reading, hash_of)

    def _read(
        self, pointer: str, reading: ReadRequest, use: Callable[[Iterator[bytes]], Result]
    ) -> Result:
        """A fault of the document is the row's. One of the store, or of time, fails the poll."""

        def use_within_limit(chunks: Iterator[bytes]) -> Result:
            try:
                return use(self._limited(chunks, reading))
            except PollFailed as error:
                raise _StoreFailed(error) from None

        try:
            if isinstance(self._origin, Path):
                return use_within_limit(_read_file(self._origin, pointer))
            return self._origin.read(pointer, reading, use_within_limit)
        except _StoreFailed as error:
            raise PollFailed(str(error)) from None
        except (PollFailed, BadRow) as error:
            reading.check()
            name = shown(pointer).partition("?")[0][:200]
            raise BadRow(f"the document {name!r} was not fetched: {error}") from None

    def _limited(self, chunks: Iterator[bytes], reading: ReadRequest) -> Iterator[bytes]:
        allowance = Allowance(reading, self._feed.limits.document_bytes, "document_bytes")
        try:
            for chunk in chunks:
                allowance.spend(len(chunk))
                yield chunk
        except PollFailed as error:
            raise BadRow(str(error)) from None


def open_documents(feed: Feed, source: Source) -> Documents | None:
    return None if feed.documents is None else Documents(feed, feed.documents, source)


def points_at_document(settings: DocumentSettings, row: bytes) -> bool:
    try:
        return _text_at(parse(row), settings.field) is not None
    except BadRow:
        return True  # at one that cannot be fetched


def _text_at(fields: dict[str, Any], path: str | None) -> str | None:
    value = lookup(fields, path) if path else None
    return None if value is None else part_text(value, path or "").strip() or None


def _read_file(folder: Path, name: str) -> Iterator[bytes]:
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder):
            raise BadRow("it lies outside `folder`")
        if not path.is_file():
            raise BadRow("there is no such file")
        with path.open("rb") as file:
            yield from chunks_of(file)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadRow(getattr(error, "strerror", None) or "that is no usable file name") from None
