"""The services that a feed can have. A new one is a function and a line in `SERVICES`."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from streams.core.health import Stage
from streams.core.rows.instants import time_text
from streams.delivery.sinks.runner import SinkRunner
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode, Service
from streams.runtime.pipeline import open_poller
from streams.service.backoff import Backoff
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What a feed's services are made from."""

    feed: Feed
    mode: Mode
    stop: threading.Event
    """Set when this feed's services must end: at shutdown, or when its file has changed."""
    options: PollOptions
    rebuild: bool = False
    delay: float = 0.0
    """Spreads a process's feeds: by how much to put off each `cron` time, and the first start."""
    is_first: bool = True

    def again(self) -> "Launch":
        """The same for a restart, without the flags that were meant for the first start."""
        options = replace(self.options, allow_deletes=False, rewind=False)
        return replace(self, options=options, rebuild=False, is_first=False)


Makers = Mapping[str, Callable[[Launch], Service]]
"""Services by name. Each runs in a thread of its own, and is made anew after it has failed."""
Kinds = Mapping[str, Callable[[Feed, Mode], Makers]]


class _PollerService:
    def __init__(self, launch: Launch) -> None:
        self.backoff = Backoff(launch.feed.name, "poller", launch.stop)
        self._launch = launch
        self._schedule = Schedule(
            launch.feed, launch.options, self.backoff, launch.stop, launch.delay
        )

    def run(self) -> None:
        self.backoff.retry(self._session)

    def _session(self) -> None:
        with open_poller(self._launch.feed, self._launch.mode, self._launch.stop) as poller:
            self.backoff.started = True
            self._schedule.run(poller)


def _poller(feed: Feed, mode: Mode) -> Makers:
    return {"poller": _PollerService}


def _stage(stage: Stage, feed: Feed, mode: Mode) -> Makers:
    def make(launch: Launch) -> Service:
        return mode.service(stage, feed, launch.stop, rebuild=launch.rebuild)

    return {stage: make} if stage in mode.stages else {}


def _sinks(feed: Feed, mode: Mode) -> Makers:
    now = time_text(datetime.now(UTC))  # before the poller starts

    def make(settings: SinkSettings, launch: Launch) -> Service:
        return SinkRunner(feed, settings, mode, launch.stop, now)

    return {f"sink {settings.name}": partial(make, settings) for settings in feed.sink}


SERVICES: dict[str, Callable[[Feed, Mode], Makers]] = {
    "poller": _poller,
    "differ": partial(_stage, "differ"),
    "ledger writer": partial(_stage, "ledger writer"),
    "sinks": _sinks,
}
"""Each kind of service, and what gives a feed's services of that kind. `run` runs every kind."""
