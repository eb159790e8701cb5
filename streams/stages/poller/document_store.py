"""Documents kept under their own SHA-256, in a folder or at an fsspec address."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

from streams.core.errors import BadRow, SettingsError
from streams.feed.file import Feed
from streams.feed.places import failing_poll, filesystem, is_remote
from streams.feed.secrets import Secrets, shown
from streams.service.log import log
from streams.sources.formats.content import CHUNK_BYTES


@dataclass(frozen=True)
class Stored:
    payload_sha256: str
    size: int
    place: str
    """Relative to the store, so that the store can move and its address stays out of deltas."""


class _Folder:
    """The few calls of an fsspec file system that a store needs, made durable on a local disk."""

    def open(self, path: str, mode: str) -> IO[Any]:
        return open(path, mode)

    def makedirs(self, path: str, exist_ok: bool) -> None:
        os.makedirs(path, exist_ok=exist_ok)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def ls(self, path: str, detail: bool) -> list[str]:
        return os.listdir(path)

    def rm_file(self, path: str) -> None:
        os.remove(path)

    def mv(self, old: str, new: str) -> None:
        _sync(old)
        os.replace(old, new)
        _sync(os.path.dirname(new))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
        address = self._secrets.fill(feed.documents.store)
        self._remote = (address, feed.documents.options) if is_remote(address) else None
        self._root = str(feed.folder / Path(address).expanduser())
        if self._remote:
            with failing_poll(self._secrets, self._failure):
                self._root = filesystem(*self._remote, self._secrets)[1]

    @property
    def _system(self) -> Any:
        return filesystem(*self._remote, self._secrets)[0] if self._remote else _Folder()

    def put(self, chunks: Iterable[bytes], expected: str | None) -> Stored:
        """Nothing appears under a hash until all of it is there."""
        digest, size = sha256(), 0
        with failing_poll(self._secrets, self._failure):
            partial = self._made(f"partial/{uuid.uuid4().hex}")
            try:
                with self._system.open(partial, "wb") as file:
                    for chunk in chunks:
                        digest.update(chunk)
                        file.write(chunk)
                        size += len(chunk)
                stored = _stored(digest.hexdigest(), size)
                if expected not in (None, stored.payload_sha256):
                    raise BadRow(f"its SHA-256 is {stored.payload_sha256}, not the row's")
                found = self.hash_at(stored.place)
                if found != stored.payload_sha256:
                    if found:
                        self._note_altered(stored)
                    self._system.mv(partial, self._made(stored.place))
            finally:
                with suppress(FileNotFoundError):
                    self._system.rm_file(partial)
        return stored

    def recall(self, name: str) -> Stored | None:
        """What was noted under `name`, if the note and the document are both still there."""
        with failing_poll(self._secrets, self._failure):
            stored = self._noted(_digest(name))
            if stored is None or self._holds(stored):
                return stored
        self._note_altered(stored)
        return None

    def note(self, name: str, stored: Stored, key: bytes) -> None:
        """Note a document under `name`, and list the note under its row's key, for an erasure."""
        note = _digest(name)
        files = {
            f"{self._notes_of(key)}/{note}": "",
            _note_place(note): f"{stored.payload_sha256} {stored.size}\n",
        }
        for place, text in files.items():
            with (
                failing_poll(self._secrets, self._failure),
                self._system.open(self._made(place), "wb") as file,
            ):
                file.write(text.encode())

    def fetched_for(self, key: bytes) -> dict[str, Stored]:
        """A key's documents by note, including those of rows that never became a delta."""
        with failing_poll(self._secrets, self._failure), suppress(FileNotFoundError):
            paths = self._system.ls(f"{self._root}/{self._notes_of(key)}", detail=False)
            notes = (path.rpartition("/")[2] for path in paths)
            return {note: stored for note in notes if (stored := self._noted(note))}
        return {}

    def remove(self, payload_sha256: str, notes: Iterable[str]) -> None:
        """Remove a document, and then its notes, by which it would be missed as altered."""
        for place in _stored(payload_sha256, 0).place, *map(_note_place, notes):
            with failing_poll(self._secrets, self._failure), suppress(FileNotFoundError):
                self._system.rm_file(f"{self._root}/{place}")

    def hash_at(self, place: str) -> str | None:
        if {"", ".."} & set(place.split("/")):
            return None
        with (
            failing_poll(self._secrets, self._failure),
            suppress(FileNotFoundError),
            self._system.open(f"{self._root}/{place}", "rb") as file,
        ):
            return hash_of(chunks_of(file))
        return None

    def _notes_of(self, key: bytes) -> str:
        digest = _digest(f"{self._feed}\n{key.decode()}")
        return f"keys/1/{digest[:2]}/{digest}"

    def _noted(self, note: str) -> Stored | None:
        with suppress(FileNotFoundError, ValueError):
            with self._system.open(f"{self._root}/{_note_place(note)}", "rb") as file:
                digest, size = file.read(200).decode().split()
            return _stored(digest, int(size))
        return None

    def _note_altered(self, stored: Stored) -> None:
        if stored.place != self.last_altered:
            log.error("document.altered", feed=self._feed, place=stored.place)
        self.last_altered = stored.place

    def _holds(self, stored: Stored) -> bool:
        try:
            return bool(self._system.size(f"{self._root}/{stored.place}") == stored.size)
        except FileNotFoundError:
            return False

    def _made(self, place: str) -> str:
        """The path of `place`, with its folder made."""
        path = f"{self._root}/{place}"
        self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path


def _stored(digest: str, size: int) -> Stored:
    return Stored(digest, size, f"sha256/{digest[:2]}/{digest}")


def _digest(name: str) -> str:
    return sha256(name.encode()).hexdigest()


def _note_place(note: str) -> str:
    return f"cache/{note[:2]}/{note}"


def stored_hash(feed: Feed, place: str) -> str | None:
    """The SHA-256 of what the store holds at `place` now; None if nothing is there."""
    return DocumentStore(feed).hash_at(place)
