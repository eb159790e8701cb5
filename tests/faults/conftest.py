"""Servers that a test may break, because they are its own."""

from contextlib import closing

import pytest
from harness import Project

from ops.servers import Postgres, Redis, Stack


@pytest.fixture
def own_redis(kafka, tmp_path):
    """It serves the `kafka` project."""
    server = Redis(tmp_path / "redis", password="p@ss/w#rd of Redis")
    server.start()
    kafka.settings["STREAMS_REDIS_URL"] = server.url
    yield server
    server.kill()


@pytest.fixture
def own_postgres(kafka, tmp_path):
    """It serves the `kafka` project."""
    server = Postgres(tmp_path / "postgres")
    server.start()
    kafka.settings["STREAMS_DATABASE_URL"] = server.url
    yield server
    server.erase()


@pytest.fixture
def own_stack(tmp_path):
    stack = Stack(tmp_path / "stack")
    try:
        stack.up()
        with closing(Project(tmp_path, stack.environment)) as project:
            yield stack, project
    finally:
        stack.erase()
