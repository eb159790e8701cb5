"""A large `run --once` in Kafka mode gives its differ a process of its own."""

import logging
import os
import threading

import pytest
from harness import counts

from streams.core.errors import SettingsError
from streams.feed.connections import Connections
from streams.modes.kafka import wait_for_ledger
from streams.modes.kafka.differ_process import DifferProcess
from streams.service.log import Log


def test_a_large_poll_is_handled_by_a_child_and_a_small_one_is_not(
    kafka, monkeypatch, capfd, caplog
):
    monkeypatch.setattr(Log, "owns_process", True)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(wait_for_ledger, "LARGE_ROWS", 10)
    monkeypatch.setattr(wait_for_ledger, "_SIZING_SECONDS", 60)
    rows = [{"id": number} for number in range(10)]
    with caplog.at_level(logging.INFO, logger="streams"):
        assert counts(kafka.poll(rows)) == {"new": 10}
        assert ("poll.changed" in capfd.readouterr().err, "poll.changed" in caplog.text) == (1, 0)
        assert counts(kafka.poll(rows[1:])) == {"unchanged": 9, "deleted": 1}
        assert ("poll.changed" in capfd.readouterr().err, "poll.changed" in caplog.text) == (0, 1)


def test_the_childs_error_is_raised_in_the_parent(embedded):
    differ = DifferProcess(embedded.feed, Connections(), threading.Event())
    with pytest.raises(SettingsError, match="runs alone only with a broker"):
        differ.run()
