import pytest

from streams.delivery.sinks import runner


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(runner, "PAUSE_SECONDS", (0.01, 0.05))


@pytest.fixture
def impatient(monkeypatch):
    """A sink gives up at its first failure."""
    monkeypatch.setattr(runner, "GIVE_UP_SECONDS", 0)
