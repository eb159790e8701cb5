"""Brings sinks up to date, side by side, for a command that then exits."""

import threading
import time
from collections.abc import Iterable
from concurrent import futures

from streams.core.errors import StreamsError
from streams.delivery.sinks.runner import SinkRunner
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode
from streams.service.deadline import Expired, in_thread

SILENT_SECONDS = 120
"""A sink that neither moves nor fails for this long is left behind."""


def catch_up(
    sinks: Iterable[tuple[Feed, SinkSettings]], mode: Mode, stop: threading.Event, now: str
) -> dict[tuple[str, str], str]:
    """Run each sink to the ledger's end. Returns, by feed and sink, "" or what stopped it."""
    started = []
    for feed, settings in sinks:
        runner = SinkRunner(feed, settings, mode, stop, now)
        started.append((feed, settings, runner, in_thread(runner.catch_up)))
    return {
        (feed.name, settings.name): _outcome(runner, future, stop)
        for feed, settings, runner, future in started
    }


def _outcome(runner: SinkRunner, future: "futures.Future[None]", stop: threading.Event) -> str:
    while not futures.wait([future], 1).done:
        if stop.is_set():
            return "it was stopped"
        if time.monotonic() - runner.active_at > SILENT_SECONDS:
            return f"it has not moved for {SILENT_SECONDS} s"
    try:
        future.result()
    except StreamsError as error:
        return str(error)
    except Expired:
        return "it was stopped"
    return ""
