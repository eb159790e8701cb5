"""Running a feed's sinks: each as a service, or all of them once for a command that then exits."""

import threading
import time
from collections.abc import Iterable
from concurrent import futures

from streams.core.errors import StreamsError
from streams.delivery.sinks.runner import SinkRunner
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings, WebhookSettings
from streams.modes.mode import Mode
from streams.service.deadline import Expired, in_thread

SILENT_SECONDS = 120
"""A sink that neither moves nor fails for this long is left behind."""


def runner_for(
    feed: Feed, settings: SinkSettings, mode: Mode, stop: threading.Event, now: str
) -> SinkRunner:
    if isinstance(settings, WebhookSettings) and settings.sends_findings:
        from streams.runtime.announcer import Announcer  # the HTTP client is slow to import

        return Announcer(feed, settings, mode, stop, now)
    return SinkRunner(feed, settings, mode, stop, now)


def catch_up(
    sinks: Iterable[tuple[Feed, SinkSettings]], mode: Mode, stop: threading.Event, now: str
) -> dict[tuple[str, str], str]:
    """Run each sink to the ledger's end. Returns, by feed and sink, "" or what stopped it.

    They run side by side. Those that send findings come last, to tell how the others fared.
    """
    listed = list(sinks)
    outcomes: dict[tuple[str, str], str] = {}
    for of_findings in (False, True):
        runners = {
            (feed.name, settings.name): runner_for(feed, settings, mode, stop, now)
            for feed, settings in listed
            if settings.sends_findings == of_findings
        }
        started = {names: in_thread(runner.catch_up) for names, runner in runners.items()}
        outcomes |= {names: _outcome(runners[names], started[names], stop) for names in runners}
    return outcomes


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
