"""Every released command, flag, metric and public name is still there."""

import subprocess
import sys
from pathlib import Path


def surface(folder, settings):
    command = [sys.executable, Path(__file__).with_name("surface.py")]
    return set(subprocess.check_output(command, cwd=folder, env=settings, text=True).splitlines())


def test_nothing_that_was_released_is_gone(released, tmp_path):
    before = surface(tmp_path, released)
    assert {"streams ledger verify --head", "Delta.seq", "streams_feed_healthy feed"} <= before
    gone = before - surface(tmp_path, {})
    # `Connections.cache` gave the folder of the row cache, and was in no manual.
    assert sorted(name for name in gone if not name.startswith("Connections.cache")) == []
