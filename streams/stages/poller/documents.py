"""The documents that rows point at: fetched, and kept under their own SHA-256."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from os.path import expanduser
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from streams.clients.filesystems import FileStore, explaining
from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.health import Finding
from streams.core.rows.canonical import parse
from streams.core.rows.keys import key_of, part_text
from streams.core.rows.paths import lookup
from streams.feed.file import Feed
from streams.feed.secrets import Secrets, shown
from streams.feed.source_settings import DocumentSettings
from streams.service.log import log
from streams.sources.formats.content import CHUNK_BYTES, Allowance
from streams.sources.formats.items import ReadRequest, Source

if TYPE_CHECKING:
    from streams.stages.poller.downloads import Downloads

Result = TypeVar("Result")


@dataclass(frozen=True)
class Stored:
    payload_sha256: str
    size: int
    place: str
    """Relative to the store, so that the store can move and its address stays out of deltas."""


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def hash_of(chunks: Iterable[bytes]) -> str:
    digest = sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class DocumentStore:
    def __init__(self, feed: Feed) -> None:
        if feed.documents is None:
            raise SettingsError(f"{feed.path}: this feed has no [documents] table")
        self.last_altered: str | None = None
        """The place of a document that was found changed or gone, until that is reported."""
        self._feed = feed.name
        self._secrets = Secrets(feed.folder)
        self._failure = f"cannot use the document store {shown(feed.documents.store)}"
        self._files = FileStore(feed.documents.store, feed.documents.options, self._secrets)

    def put(self, chunks: Iterable[bytes], expected: str | None) -> Stored:
        """Store a document. Nothing appears under a hash until all of it is there."""
        digest, size, draft = sha256(), 0, f"partial/{uuid.uuid4().hex}"

        def measured() -> Iterator[bytes]:
            nonlocal size
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        with explaining(self._secrets, self._failure):
            try:
                self._files.write(draft, measured())
                stored = _stored(digest.hexdigest(), size)
                if expected not in (None, stored.payload_sha256):
                    raise BadRow(f"its SHA-256 is {stored.payload_sha256}, not the row's")
                present = self.hash_at(stored.place)
                if present != stored.payload_sha256:
                    if present:
                        self._note_altered(stored)
                    self._files.move(draft, stored.place)
            finally:
                self._files.remove(draft)
        return stored

    def recall(self, name: str) -> Stored | None:
        """What was noted under `name`, if the note and the document are both still there."""
        with explaining(self._secrets, self._failure):
            stored = self._noted(_digest(name))
            if stored is None or self._files.size(stored.place) == stored.size:
                return stored
        self._note_altered(stored)
        return None

    def note(self, name: str, stored: Stored, key: bytes) -> None:
        """Note a document under `name`, and list the note under its row's key, for an erasure."""
        note = _digest(name)
        with explaining(self._secrets, self._failure):  # a note that is cut short is ignored
            self._files.write(f"{self._notes_of(key)}/{note}", [])
            text = f"{stored.payload_sha256} {stored.size}\n"
            self._files.write(_note_place(note), [text.encode()])

    def fetched_for(self, key: bytes) -> dict[str, Stored]:
        """Return a key's documents by note, including those of rows that never became a delta."""
        with explaining(self._secrets, self._failure):
            notes = self._files.names(self._notes_of(key))
            return {note: stored for note in notes if (stored := self._noted(note))}

    def remove(self, payload_sha256: str, notes: Iterable[str]) -> None:
        """Remove a document, and then its notes, by which it would be missed as altered."""
        with explaining(self._secrets, self._failure):
            for name in _stored(payload_sha256, 0).place, *map(_note_place, notes):
                self._files.remove(name)

    def hash_at(self, place: str) -> str | None:
        if {"", ".."} & set(place.split("/")):
            return None
        with (
            explaining(self._secrets, self._failure),
            suppress(FileNotFoundError),
            self._files.open(place) as file,
        ):
            return hash_of(chunks_of(file))
        return None

    def _notes_of(self, key: bytes) -> str:
        digest = _digest(f"{self._feed}\n{key.decode()}")
        return f"keys/1/{digest[:2]}/{digest}"

    def _noted(self, note: str) -> Stored | None:
        with suppress(FileNotFoundError, ValueError):
            with self._files.open(_note_place(note)) as file:
                digest, size = file.read(200).decode().split()
            return _stored(digest, int(size))
        return None

    def _note_altered(self, stored: Stored) -> None:
        if stored.place != self.last_altered:
            log.error("document.altered", feed=self._feed, place=stored.place)
        self.last_altered = stored.place


def _stored(digest: str, size: int) -> Stored:
    return Stored(digest, size, f"sha256/{digest[:2]}/{digest}")


def _digest(name: str) -> str:
    return sha256(name.encode()).hexdigest()


def _note_place(note: str) -> str:
    return f"cache/{note[:2]}/{note}"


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
            self._origin = (feed.folder / expanduser(folder)).resolve()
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
