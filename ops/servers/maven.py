"""Jars from Maven Central."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from ops.servers.commands import run
from ops.servers.errors import StackError
from ops.servers.files import cache_folder, locked
from ops.servers.programs import JAVA, Program, find_or_install

_MAVEN = Program("mvn", debian="maven", conda="maven")
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def classpath(coordinates: Sequence[str]) -> str:
    """A value for `java -cp`: these `group:artifact:version` and their runtime dependencies.

    Maven runs only the first time that a list is asked for.
    """
    pom = _pom(coordinates)
    jars = cache_folder() / "jars" / hashlib.sha256(pom.encode()).hexdigest()[:16]
    if not jars.exists():
        with locked(jars.parent / "lock"):
            if not jars.exists():
                print(f"Fetching {', '.join(coordinates)} with Maven", file=sys.stderr)
                _fetch(pom, jars)
    return str(jars / "*")


def _pom(coordinates: Sequence[str]) -> str:
    dependencies = []
    for coordinate in coordinates:
        parts = escape(coordinate).split(":")
        if len(parts) != 3 or not all(parts):
            raise StackError(f"{coordinate!r} is not of the form group:artifact:version")
        group, artifact, version = parts
        dependencies.append(
            f"<dependency><groupId>{group}</groupId><artifactId>{artifact}</artifactId>"
            f"<version>{version}</version></dependency>"
        )
    return (
        "<project><modelVersion>4.0.0</modelVersion>"
        "<groupId>local</groupId><artifactId>classpath</artifactId><version>0</version>"
        f"<dependencies>{''.join(dependencies)}</dependencies></project>"
    )


def _fetch(pom: str, jars: Path) -> None:
    environment = os.environ | {"JAVA_HOME": _java_home()}
    command: list[str | Path] = [
        *(find_or_install(_MAVEN), "--batch-mode", "--quiet", "--strict-checksums", _COPY_JARS),
        *("-DincludeScope=runtime", "-Dmdep.prependGroupId=true", "-DoutputDirectory=jars"),
    ]
    with tempfile.TemporaryDirectory(dir=jars.parent) as project:
        Path(project, "pom.xml").write_text(pom)
        Path(project, "jars").mkdir()
        run(command, timeout=900, cwd=project, env=environment)
        Path(project, "jars").rename(jars)  # Only a complete set gets the cached name.


def _java_home() -> str:
    properties = run([find_or_install(JAVA), "-XshowSettings:properties", "-version"])
    return str(re.findall(r"java\.home = (.+)", properties)[0])
