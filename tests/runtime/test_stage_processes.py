"""A large feed's differ and ledger writer get processes of their own, and a small one's do not."""

import json
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import pytest
from harness import eventually

from streams.core.errors import SettingsError
from streams.feed.connections import Connections
from streams.modes import stage_process
from streams.modes.embedded.mode import EmbeddedMode
from streams.service.processes import Child

LARGE_AT_TEN = """
from streams.cli import main
from streams.modes import stage_process
from streams.service import processes

stage_process.LARGE_ROWS = 10
processes.os.sched_getaffinity = lambda _: {0, 1}
main()
"""
pytestmark = pytest.mark.slow
ROWS = [{"id": number} for number in range(10)]


def moved(service):
    return {event["stage"]: event["pid"] for event in service.events("stage.moved")}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(("count", "stages"), [(10, {"differ", "ledger writer"}), (9, set())])
def test_only_a_large_poll_is_handled_by_children(kafka, count, stages):
    kafka.write(ROWS[:count])
    run = kafka.spawn([sys.executable, "-c", LARGE_AT_TEN, "run", kafka.file, "--once", "--json"])
    assert run.process.wait(90) == 0, run.stderr
    assert (json.loads(run.stdout)["new"], len(kafka.ledger())) == (count, count)
    assert moved(run).keys() == stages
    assert not any(map(is_running, moved(run).values()))


def test_a_running_feed_moves_when_it_grows_and_a_killed_child_is_replaced(kafka):
    kafka.configure(top='every = "1s"')
    kafka.write(ROWS[:1])
    script = LARGE_AT_TEN.replace("LARGE_ROWS = 10", "LARGE_ROWS = 1000")
    run = kafka.spawn([sys.executable, "-c", script, "run", kafka.file, "--metrics-port", "0"])
    eventually(lambda: run.events("poll.changed"))
    assert not moved(run)
    kafka.write({"id": number} for number in range(1000))
    eventually(lambda: len(moved(run)) == 2 and len(kafka.ledger()) == 1000)
    kafka.write({"id": number, "more": number == 0 or None} for number in range(1000))
    address = f"http://127.0.0.1:{run.events('metrics.listening')[0]['port']}"
    counted = f'streams_deltas_total{{feed="{kafka.name}",op="changed"}} 1000'
    eventually(lambda: counted in urlopen(f"{address}/metrics").read().decode())

    first = moved(run)["ledger writer"]
    os.kill(first, signal.SIGKILL)
    eventually(lambda: moved(run)["ledger writer"] != first)
    assert "process has ended" in run.events("stage.waiting")[0]["reason"]
    run.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, moved(run).values())))


def test_a_childs_error_reaches_its_parent_even_without_a_spare(embedded):
    work = partial(stage_process._serve, EmbeddedMode, Connections(), "differ", embedded.feed)
    with Child(work) as child:
        ((kind, error),) = child.messages(threading.Event())
    assert (kind, type(error)) == ("error", SettingsError)
    assert "runs alone only with a broker" in str(error)
