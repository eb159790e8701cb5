import pytest
from delivery.sinks.warehouses import warehouse_of

from ops.servers.mariadb import MariaDb
from streams.delivery.sinks import runner


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(runner, "PAUSE_SECONDS", (0.01, 0.05))


@pytest.fixture
def impatient(monkeypatch):
    """A sink gives up at its first failure."""
    monkeypatch.setattr(runner, "GIVE_UP_SECONDS", 0)


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    server = MariaDb(tmp_path_factory.mktemp("mariadb"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(params=["sqlite", "postgres", "duckdb", "mariadb"])
def warehouse(request, embedded):
    return warehouse_of(request, embedded, request.param)


@pytest.fixture
def lite(request, embedded):
    return warehouse_of(request, embedded, "sqlite")
