"""Documents kept under their own SHA-256, in a folder or at an fsspec address."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import IO

from streams.clients.file_store import FileStore
from streams.core.errors import BadRow, SettingsError
from streams.feed.file import Feed
from streams.feed.places import failing_poll
from streams.feed.secrets import Secrets, shown
from streams.service.log import log
from streams.sources.formats.content import CHUNK_BYTES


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

        with failing_poll(self._secrets, self._failure):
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
        with failing_poll(self._secrets, self._failure):
            stored = self._noted(_digest(name))
            if stored is None or self._files.size(stored.place) == stored.size:
                return stored
        self._note_altered(stored)
        return None

    def note(self, name: str, stored: Stored, key: bytes) -> None:
        """Note a document under `name`, and list the note under its row's key, for an erasure."""
        note = _digest(name)
        with failing_poll(self._secrets, self._failure):  # a note that is cut short is ignored
            self._files.write(f"{self._notes_of(key)}/{note}", [])
            text = f"{stored.payload_sha256} {stored.size}\n"
            self._files.write(_note_place(note), [text.encode()])

    def fetched_for(self, key: bytes) -> dict[str, Stored]:
        """Return a key's documents by note, including those of rows that never became a delta."""
        with failing_poll(self._secrets, self._failure):
            notes = self._files.names(self._notes_of(key))
            return {note: stored for note in notes if (stored := self._noted(note))}

    def remove(self, payload_sha256: str, notes: Iterable[str]) -> None:
        """Remove a document, and then its notes, by which it would be missed as altered."""
        with failing_poll(self._secrets, self._failure):
            for name in _stored(payload_sha256, 0).place, *map(_note_place, notes):
                self._files.remove(name)

    def hash_at(self, place: str) -> str | None:
        if {"", ".."} & set(place.split("/")):
            return None
        with (
            failing_poll(self._secrets, self._failure),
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
