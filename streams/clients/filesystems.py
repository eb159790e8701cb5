"""Files on this machine, and at the addresses that fsspec knows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streams.core.errors import PollFailed, SettingsError, StreamsError, needing_extra
from streams.feed.secrets import Secrets, shown

_SILENCE_SECONDS = 30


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
