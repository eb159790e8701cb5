"""The line that a long command shows in a terminal."""

import io

import pytest
from harness import eventually

from streams.cli.app import app
from streams.service.log import log
from streams.service.progress import progress

ERASE = "\r\x1b[K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr("streams.service.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("streams.service.progress._DRAW_SECONDS", 0.001)


def test_a_command_shows_its_rows_and_erases_the_line(embedded, monkeypatch):
    embedded.poll([{"id": n} for n in range(1200)])
    monkeypatch.delenv("STREAMS_KAFKA", raising=False)
    monkeypatch.setenv("STREAMS_HOME", embedded.settings["STREAMS_HOME"])
    monkeypatch.setattr("sys.stderr", terminal := Terminal())

    def print_json(objects):
        eventually(lambda: "ledger verify: 1,200 rows" in terminal.getvalue())

    monkeypatch.setattr("streams.cli.commands.ledger.print_json", print_json)
    assert app(["ledger", "verify", embedded.name, "--json"], standalone_mode=False) == 0
    assert terminal.getvalue().endswith(ERASE)


def test_other_output_begins_on_a_clean_line(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(log, "_write", log._write)
    log.write_to_standard_error()
    with progress.showing("work"):
        eventually(terminal.getvalue)
        log.warning("something.happened")
    (line,) = [part for part in terminal.getvalue().split(ERASE) if "something.happened" in part]
    assert (line.endswith("\n"), "work" in line) == (True, False)
