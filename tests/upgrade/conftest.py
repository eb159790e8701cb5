"""The released commits, installed from the project's own history."""

import os
import subprocess
import uuid
from contextlib import closing

import forked
import psycopg
import pytest
from filelock import FileLock
from harness import ROOT, Project

RELEASES = {"format-1": "e6728bd", "format-2": "4b05624"}


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """The settings under which `python` imports a released package instead of today's."""
    return install(RELEASES[request.param], tmp_path_factory)


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return install(RELEASES["format-1"], tmp_path_factory)


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    return install(RELEASES["format-2"], tmp_path_factory)


def install(commit, tmp_path_factory):
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / commit
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            tree = subprocess.check_output(
                ["git", "archive", commit, "streams", "schemas"], cwd=ROOT
            )
            folder.mkdir()
            subprocess.run(["tar", "x"], input=tree, cwd=folder, check=True)
            (folder / "schemas").rename(folder / "streams/schemas")  # as its wheel has it
    settings = {"PYTHONPATH": str(folder)}
    where = forked.python("-c", "import streams; print(streams.__file__)", cwd=shared, env=settings)
    assert where.stdout.startswith(str(folder))
    return settings


@pytest.fixture(params=["embedded", "kafka"])
def unmigrated(request, tmp_path):
    """A project whose ledger no code has touched yet."""
    settings = {}
    if request.param == "kafka":
        settings = dict(request.getfixturevalue("servers"))
        url, name = settings["STREAMS_DATABASE_URL"], f"upgrade_{uuid.uuid4().hex}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        settings["STREAMS_DATABASE_URL"] = f"{url.rpartition('/')[0]}/{name}"
    with closing(Project(tmp_path, settings)) as project:
        yield project
    if settings:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
