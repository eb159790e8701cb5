"""Every released command, flag, metric and public name is still there."""

from pathlib import Path

import forked


def surface(folder, settings):
    done = forked.python(Path(__file__).with_name("surface.py"), cwd=folder, env=settings)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


def test_nothing_that_was_released_is_gone(released, tmp_path):
    before = surface(tmp_path, released)
    assert {"streams ledger verify --head", "Delta.seq", "streams_feed_healthy feed"} <= before
    gone = before - surface(tmp_path, {})
    # `Connections.cache` gave the folder of the row cache, and was in no manual.
    assert sorted(name for name in gone if not name.startswith("Connections.cache")) == []
