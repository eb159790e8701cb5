"""Calls in a child process."""

import os
import signal
from functools import partial

import pytest

from streams.core.errors import StreamsError, Unavailable
from streams.service.processes import Sandbox


def test_a_sandbox_answers_passes_errors_on_and_outlives_its_child():
    sandbox = Sandbox()
    child = sandbox.call(os.getpid, 60)
    assert child == sandbox.call(os.getpid, 60) != os.getpid()
    with pytest.raises(StreamsError, match="unexpected ValueError") as raised:
        sandbox.call(partial(int, "a secret"), 60)
    assert "secret" not in str(raised.value)
    with pytest.raises(Unavailable, match="has ended"):
        sandbox.call(partial(signal.raise_signal, signal.SIGKILL), 60)
    replacement = sandbox.call(os.getpid, 60)
    assert replacement != child
    os.kill(replacement, signal.SIGKILL)
