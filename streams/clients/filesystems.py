"""Files on this machine and at the addresses that fsspec knows, and a store of whole ones."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from streams.core.errors import PollFailed, SettingsError, StreamsError, needing_extra
from streams.feed.secrets import Secrets, shown

_SILENCE_SECONDS = 30
# An object appears whole by itself, and write-once storage would refuse a rename.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci")


def is_remote(path: str) -> bool:
    return "://" in path


def filesystem(address: str, options: dict[str, Any], secrets: Secrets) -> tuple[Any, str]:
    """The fsspec file system of an address, and the path within it. Ask anew for each use.

    fsspec keeps each thread's connection, and would go on handing out one that has dropped.
    """
    if re.match(r"https?://", address, re.IGNORECASE):
        raise SettingsError(f'{secrets.scrub(shown(address))}: this address needs type = "http"')
    with needing_extra("remote"):
        from fsspec.core import url_to_fs

    options = secrets.fill_all(options)
    if sftp := re.search(r"(?:^|::)(sftp|ssh)://", address):
        from streams.clients.host_keys import with_host_key_check

        if sftp.start():  # in a chain of file systems, each has a table of its own
            options[sftp[1]] = with_host_key_check(options.get(sftp[1], {}), secrets.folder)
        else:
            options = with_host_key_check(options, secrets.folder)
    try:
        system, path = url_to_fs(address, **options)
        if _has_dropped(system):
            system.clear_instance_cache()
            system, path = url_to_fs(address, **options)
    except (ImportError, ValueError, TypeError) as error:
        where = secrets.scrub(shown(address))
        raise SettingsError(f"{where}: {secrets.describe(error)}") from None
    system.invalidate_cache()
    return system, path


def _has_dropped(system: Any) -> bool:
    """Whether an SFTP or FTP connection no longer answers. If so, it is closed."""
    if (session := getattr(system, "ftp", None)) is None:
        return False
    is_sftp = "sftp" in system.protocol
    try:
        if is_sftp:
            session.get_channel().settimeout(_SILENCE_SECONDS)
            session.normalize(".")
        else:
            session.voidcmd("NOOP")
    except Exception:
        (system.client if is_sftp else session).close()
        return True
    return False


@contextmanager
def explaining(
    secrets: Secrets, doing: str, kind: type[StreamsError] = PollFailed
) -> Iterator[None]:
    """Raise a file system's or a driver's error as `kind`. Theirs have no common base."""
    try:
        yield
    except StreamsError:
        raise
    except FileNotFoundError:
        raise kind(f"{doing}: no such file or folder") from None
    except Exception as error:
        raise kind(f"{doing}: {secrets.describe(error)}") from None


@contextmanager
def reading_from(secrets: Secrets, where: str) -> Iterator[None]:
    """Fail the poll on any error, with `where` before its cause and no secret in it."""
    with secrets.naming(where), explaining(secrets, "cannot read"):
        yield


class FileStore:
    """Names are relative to the store. It raises the file system's own errors.

    It needs no closing: each thread has one connection to a server, which fsspec keeps.
    """

    def __init__(self, template: str, options: dict[str, Any], secrets: Secrets) -> None:
        self._address = secrets.fill(template)
        self._options = options
        self._secrets = secrets
        self._has_folders = self._address.partition("://")[0].lower() not in _OBJECT_STORES

    def put(self, name: str, content: bytes, draft: str | None = None) -> None:
        """Write a whole file. A writer that names its `draft` replaces what a crash has left."""
        if self._has_folders:
            draft = str(Path(name).with_name(f".{draft or uuid.uuid4().hex}.draft"))
            self.write(draft, [content])
            self.move(draft, name)
        else:
            system, path = self._locate(name)
            system.pipe_file(path, content)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write a draft, which a crash may leave short. `move` then makes it a whole file."""
        system, path = self._locate(name, to_write=True)
        with system.open(path, "wb") as file:
            for chunk in chunks:
                file.write(chunk)

    def move(self, draft: str, name: str) -> None:
        system, path = self._locate(name, to_write=True)
        system.mv(path.removesuffix(name) + draft, path)

    def open(self, name: str) -> IO[bytes]:
        system, path = self._locate(name)
        file: IO[bytes] = system.open(path, "rb")
        return file

    def size(self, name: str) -> int | None:
        """Return a file's size, or None if it is not there."""
        system, path = self._locate(name)
        with suppress(FileNotFoundError):
            return int(system.size(path))
        return None

    def names(self, folder: str) -> list[str]:
        """List a folder, which need not exist."""
        system, path = self._locate(folder)
        paths = system.ls(path, detail=False) if system.exists(path) else []
        return [path.rpartition("/")[2] for path in paths]

    def remove(self, name: str) -> None:
        system, path = self._locate(name)
        with suppress(FileNotFoundError):
            system.rm_file(path)

    def _locate(self, name: str, *, to_write: bool = False) -> tuple[Any, str]:
        """Return the file system, and the name's path in it."""
        if is_remote(self._address):
            system, root = filesystem(self._address, self._options, self._secrets)
        else:
            system, root = _Disk, str(self._secrets.folder / os.path.expanduser(self._address))
        path = f"{root.rstrip('/')}/{name}"
        if to_write and self._has_folders:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return system, path


class _Disk:
    """The few calls of an fsspec file system that a store needs, made durable on a local disk."""

    open, makedirs, rm_file = open, os.makedirs, os.remove
    size, exists = os.path.getsize, os.path.exists

    @staticmethod
    def ls(path: str, detail: bool) -> list[str]:
        return os.listdir(path)

    @staticmethod
    def mv(old: str, new: str) -> None:
        _sync(Path(old))
        os.replace(old, new)
        for folder in Path(new).parents[:2]:  # the file's own folder may be new too
            with suppress(PermissionError):  # a folder may let us through, and not list
                _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
