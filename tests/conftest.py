"""Projects in either mode. The servers are real, and a test that lacks them fails."""

import gc
import os
from contextlib import closing
from functools import cache

import pytest
from harness import Project
from hypothesis import settings
from sources.rig import Server

SERVER_SETTINGS = ("STREAMS_KAFKA", "STREAMS_REDIS_URL", "STREAMS_DATABASE_URL")
WAITING_FOLDERS = ("faults", "monitor", "ops", "runtime", "subscribers", "upgrade", "web")
ON_A_SERVER = ("kafka", "postgres", "postgresql", "mariadb", "${STREAMS_DATABASE_URL}")

gc.disable()  # until the tests are collected
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Mark the tests that need a server, ours or their own, so that `make quick` leaves them.

    The files that wait longest come first, or the other workers would end idle beside them.
    """
    items.sort(key=lambda item: item.path.parent.name not in WAITING_FOLDERS)
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
        if (
            "servers" in item.fixturenames
            or any(isinstance(value, str) and value in ON_A_SERVER for value in parameters)
            or item.path.parent.name in ("faults", "ops", "upgrade")
            or "from ops.servers" in _source(item.path)
        ):
            item.add_marker("slow")


@cache
def _source(path):
    return path.read_text(encoding="utf-8")


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through every module and test again
    gc.enable()


@pytest.fixture(scope="session")
def servers():
    if not all(map(os.environ.get, SERVER_SETTINGS)):
        pytest.fail('no servers: run `make test`, or `ops/stack up; eval "$(ops/stack env)"`')
    return {name: os.environ[name] for name in SERVER_SETTINGS}


@pytest.fixture
def embedded(tmp_path):
    with closing(Project(tmp_path, {})) as project:
        yield project


@pytest.fixture
def kafka(tmp_path, servers):
    with closing(Project(tmp_path, servers)) as project:
        yield project


@pytest.fixture(params=["embedded", "kafka"])
def project(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("streams.clients.http.client.FIRST_PAUSE_SECONDS", 0.001)
    with closing(Server()) as server:
        yield server


@pytest.fixture
def elsewhere():
    with closing(Server()) as server:
        yield server
