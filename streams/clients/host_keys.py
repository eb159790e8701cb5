"""The check of an SFTP server's host key, which comes before any password is sent."""

from contextlib import suppress
from dataclasses import dataclass
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

from streams.core.errors import PollFailed, needing_extra

with needing_extra("sftp"):
    import paramiko
    from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

_USUAL_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")


def with_host_key_check(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Turn `host_key` and `known_hosts` among an SFTP server's options into fsspec's own."""
    options = dict(options)
    pinned, file = options.pop("host_key", None), options.pop("known_hosts", None)
    files = (str(folder / expanduser(file)),) if file else _USUAL_FILES
    if pinned or file or "host_key_policy" not in options:
        options["host_key_policy"] = _KnownOnly(pinned, files)
    return options


@dataclass(frozen=True)
class _KnownOnly(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """Accepts only known keys; fsspec itself loads none. Equal policies share a connection."""

    pinned: str | None
    files: tuple[str, ...]

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        known = [self.pinned] if self.pinned else self._fingerprints(hostname)
        if key.fingerprint in known or key.get_base64() in (self.pinned or "").split():
            return
        client.close()
        source = "`host_key`" if self.pinned else self.files[0]
        problem = f"is not the one in {source}" if known else f"is not in {source}"
        raise PollFailed(
            f"the host key of {hostname} {problem}, so no login was sent. Ask the server's owner "
            f'whether this is theirs, and if so add host_key = "{key.fingerprint}" to `options`'
        )

    def _fingerprints(self, hostname: str) -> list[str]:
        """List a host's keys. The library's own reader gives up at a line such as `@revoked`."""
        known, revoked = list[str](), set[str]()
        for path in map(Path, filter(isfile, map(expanduser, self.files))):
            for line in map(str.strip, path.read_text(errors="replace").splitlines()):
                if (entry := _entry(line.removeprefix("@revoked"))) is None:
                    continue
                if line.startswith("@revoked"):
                    revoked.add(entry.key.fingerprint)
                elif any(_is_name_of(hostname, name) for name in entry.hostnames):
                    known.append(entry.key.fingerprint)
        return [fingerprint for fingerprint in known if fingerprint not in revoked]


def _entry(line: str) -> Any:
    with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
        return (
            None if line.startswith(("#", "@")) else HostKeyEntry.from_line(" ".join(line.split()))
        )
    return None


def _is_name_of(hostname: str, name: str) -> bool:
    is_hashed = name.startswith("|1|")
    return bool(name == (paramiko.HostKeys.hash_host(hostname, name) if is_hashed else hostname))
