"""Finding a program on this machine, and installing it when it is missing."""

import glob
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ops.servers import installers
from ops.servers.commands import run
from ops.servers.errors import StackError
from ops.servers.files import cache_folder, locked


@dataclass(frozen=True)
class Program:
    """An executable, and the packages that hold it."""

    name: str
    debian: str | None = None
    conda: str | None = None
    oldest: int = 0
    """The lowest major version that will do."""
    folders: tuple[str, ...] = ()
    """Glob patterns of folders to search after PATH."""


JAVA = Program(
    "java",
    debian="default-jdk-headless",
    conda="openjdk",
    oldest=17,
    folders=("$JAVA_HOME/bin", "/usr/lib/jvm/*/bin"),
)
DOCKER_COMPOSE = Program(
    "docker-compose",
    conda="docker-compose",
    folders=("~/.docker/cli-plugins", "/usr/lib*/docker/cli-plugins"),
)


def find_or_install(program: Program) -> Path:
    """The program's path. Installs Debian's package when root, and otherwise conda-forge's."""
    if path := _find(program):
        return path
    with locked(cache_folder() / "install.lock"):
        if path := _find(program):  # Another process installed it while this one waited.
            return path
        return _install(program)


def _install(program: Program) -> Path:
    wanted = f"{program.name} {program.oldest} or later" if program.oldest else program.name
    obstacles = []
    for source, package, install in (
        ("Debian", program.debian, installers.install_from_debian),
        ("conda-forge", program.conda, installers.install_from_conda),
    ):
        if package is None:
            continue
        try:
            install(package)
        except StackError as error:
            obstacles.append(f"\n- {source}'s {package}: {error}")
            continue
        if path := _find(program):
            print(f"Installed {source}'s {package}", file=sys.stderr)
            return path
        obstacles.append(f"\n- {source}'s {package}: it does not hold {wanted}")
    raise StackError(f"{wanted} is not on PATH and could not be installed{''.join(obstacles)}")


def _find(program: Program) -> Path | None:
    folders = os.get_exec_path()
    for pattern in program.folders:
        folders += sorted(glob.glob(os.path.expandvars(os.path.expanduser(pattern))), reverse=True)
    if program.conda and (prefix := installers.installed_conda_prefix(program.conda)):
        folders.append(str(prefix / "bin"))
    for folder in folders:
        path = Path(folder, program.name).absolute()
        if os.path.isfile(path) and os.access(path, os.X_OK) and _recent_enough(path, program):
            return path
    return None


def _recent_enough(path: Path, program: Program) -> bool:
    if not program.oldest:
        return True
    try:
        output = run([path, "--version"])
    except StackError:
        return False
    # The JVM first echoes options that it picked up from the environment, which may hold numbers.
    output = re.sub(r"^.*Picked up .*$", "", output, flags=re.MULTILINE)
    major = re.search(r"\d+", output)
    return major is not None and int(major[0]) >= program.oldest
