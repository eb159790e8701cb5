"""Work that a child process shares."""

import operator
import os
import signal
import threading
import time
from functools import partial

import pytest

from streams.core.errors import PollFailed
from streams.service import processes
from streams.service.processes import SHARED_FROM, shared_map


@pytest.fixture(autouse=True)
def a_free_core(monkeypatch):
    core = threading.Semaphore(1)
    monkeypatch.setattr(processes, "_free_cores", lambda: core)


def until_a_child_helps(then):
    """Give jobs that each say who did them, and `then(child)` once a child has done one."""
    children, deadline = [], time.monotonic() + 60

    def jobs():
        while not children and time.monotonic() < deadline:
            time.sleep(0.002)
            yield os.getpid
        yield from then(children[0])

    for job, result in shared_map(operator.call, jobs(), lambda _: SHARED_FROM):
        if job is not os.getpid:
            yield result
        elif result != os.getpid():
            children.append(result)


def test_results_keep_their_order_whoever_works_them_out():
    results = until_a_child_helps(lambda _: (partial(str, number) for number in range(300)))
    assert list(results) == list(map(str, range(300)))


def test_what_a_dead_child_had_taken_is_done_here():
    def then(child):
        os.kill(child, signal.SIGSTOP)
        yield from (partial(str, number) for number in range(3))
        os.kill(child, signal.SIGKILL)
        yield from (partial(str, number) for number in range(3, 30))

    assert list(until_a_child_helps(then)) == list(map(str, range(30)))


def test_a_child_that_takes_nothing_more_holds_no_work_up(monkeypatch):
    monkeypatch.setattr(processes, "_SEND_SECONDS", 0.2)

    def then(child):
        os.kill(child, signal.SIGSTOP)
        yield from (partial(len, bytes(size << 20)) for size in range(1, 4))

    assert list(until_a_child_helps(then)) == [1 << 20, 2 << 20, 3 << 20]


def test_what_was_read_before_a_failure_still_comes_out():
    def then(_child):
        yield from (partial(str, number) for number in range(5))
        raise PollFailed("cut")

    results = []
    with pytest.raises(PollFailed, match="cut"):
        results.extend(until_a_child_helps(then))
    assert results == list("01234")


def test_little_work_starts_no_child():
    done = shared_map(operator.call, [os.getpid] * 100, lambda _: SHARED_FROM // 100)
    assert {result for _, result in done} == {os.getpid()}
    assert processes._free_cores().acquire(blocking=False)
