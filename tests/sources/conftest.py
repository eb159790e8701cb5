from collections.abc import Iterator
from contextlib import closing

import pytest
import stamina
from sources.rig import Server


@pytest.fixture
def server() -> Iterator[Server]:
    with closing(Server()) as server, stamina.set_testing(True, attempts=100, cap=True):
        yield server


@pytest.fixture
def elsewhere() -> Iterator[Server]:
    with closing(Server()) as server:
        yield server
