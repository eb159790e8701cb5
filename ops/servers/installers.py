"""Installing a package from Debian or from conda-forge."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from ops.servers.commands import run
from ops.servers.errors import StackError
from ops.servers.files import cache_folder

_INSTALL_SECONDS = 900

# What Debian's packages call to start a service, and to have it started at boot.
_SERVICE_HOOKS = ("invoke-rc.d", "deb-systemd-invoke", "update-rc.d", "deb-systemd-helper")


def install_from_debian(package: str) -> None:
    """Install the package without starting or enabling its service."""
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise StackError("needs root and apt-get")
    print(f"Installing {package} with apt-get", file=sys.stderr)
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}
    # Unlike a policy-rc.d file, a private PATH leaves nothing behind if this process is killed.
    with tempfile.TemporaryDirectory(dir=cache_folder()) as hooks:
        for name in _SERVICE_HOOKS:
            Path(hooks, name).symlink_to("/bin/true")
        install = [
            *("apt-get", "install", "--yes", "--no-install-recommends", "--no-remove"),
            *("-o", f"DPkg::Path={hooks}:/usr/sbin:/usr/bin:/sbin:/bin"),
            *("-o", "DPkg::Lock::Timeout=300"),
            package,
        ]
        try:
            run(install, timeout=_INSTALL_SECONDS, env=environment)
        except StackError:  # Most often the package lists are missing or stale.
            run(["apt-get", "update"], timeout=_INSTALL_SECONDS, env=environment)
            run(install, timeout=_INSTALL_SECONDS, env=environment)


def install_from_conda(package: str) -> None:
    """Install the package into an environment of its own."""
    tool = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if tool is None:
        raise StackError("needs micromamba, mamba or conda on PATH")
    print(f"Installing {package} with {Path(tool).name}", file=sys.stderr)
    prefix = _conda_prefix(package)
    shutil.rmtree(prefix, ignore_errors=True)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    run([tool, "create", "--yes", "--prefix", prefix, *channel, package], timeout=_INSTALL_SECONDS)
    (prefix / ".complete").touch()


def installed_conda_prefix(package: str) -> Path | None:
    """The package's environment, unless its installation is missing or was cut short."""
    prefix = _conda_prefix(package)
    return prefix if (prefix / ".complete").exists() else None


def _conda_prefix(package: str) -> Path:
    # Root runs PostgreSQL under another account, which cannot enter root's home.
    cache = Path("/var/cache/snapshot-streams") if os.geteuid() == 0 else cache_folder()
    return cache / "conda" / package
