"""The services that a feed can have. A new one is a function and a line in `SERVICES`."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from streams.core.errors import StreamsError
from streams.core.health import Stage
from streams.core.protocol.records import Report
from streams.core.protocol.storm import is_storm
from streams.core.protocol.summary import Summary
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode, Service
from streams.modes.stage_process import FeedSize, MovingStage
from streams.runtime.pipeline import open_poller, runner_for
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline, now_text
from streams.service.poll_log import log_storm
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import Schedule
from streams.store.ledger import epochs, timeline

_WAITING_MAX = 16
_LEDGER_SECONDS = 120


class StormWatch:
    """Explains storms in the log, if the ledger gets them in time. It holds up no stage."""

    def __init__(self, mode: Mode, stop: threading.Event) -> None:
        self._mode = mode
        self._stop = stop
        self._waiting: deque[Sequence[Report]] = deque(maxlen=_WAITING_MAX)

    def note(self, reports: Sequence[Report]) -> None:
        if is_storm(Summary.of("", reports).counts):
            self._waiting.append(reports)

    def run(self) -> None:
        while not self._stop.wait(0.2):
            if self._waiting:
                with suppress(StreamsError):
                    self._explain(self._waiting.popleft())

    def _explain(self, reports: Sequence[Report]) -> None:
        first, deadline = reports[0], Deadline.after(_LEDGER_SECONDS, self._stop)
        with self._mode.open_database() as database:
            if not deadline.until(lambda: timeline.have_arrived(database, reports), 0.5):
                return
            key = epochs.required(database, first.feed, first.epoch).key_fields
            if storm := timeline.storm_of(database, key, reports):
                log_storm(first.feed, storm, scope=first.scope, poll_id=first.poll_id)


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
    size: FeedSize = field(default_factory=FeedSize)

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
        options = launch.size.watching(launch.options)
        self._schedule = Schedule(launch.feed, options, self.backoff, launch.stop, launch.delay)

    def run(self) -> None:
        self.backoff.retry(self._session)

    def _session(self) -> None:
        with open_poller(self._launch.feed, self._launch.mode, self._launch.stop) as poller:
            self.backoff.started = True
            self._schedule.run(poller)


def _poller(feed: Feed, mode: Mode) -> Makers:
    return {"poller": _PollerService} if feed.source else {}


def _stage(stage: Stage, feed: Feed, mode: Mode) -> Makers:
    def make(launch: Launch) -> Service:
        return MovingStage(mode, stage, feed, launch.stop, launch.size, rebuild=launch.rebuild)

    return {stage: make} if stage in mode.stages else {}


def _sinks(feed: Feed, mode: Mode) -> Makers:
    now = now_text()  # before the poller starts

    def make(settings: SinkSettings, launch: Launch) -> Service:
        return runner_for(feed, settings, mode, launch.stop, now)

    return {f"sink {settings.name}": partial(make, settings) for settings in feed.sink}


SERVICES: dict[str, Callable[[Feed, Mode], Makers]] = {
    "poller": _poller,
    "differ": partial(_stage, "differ"),
    "ledger writer": partial(_stage, "ledger writer"),
    "sinks": _sinks,
}
"""Each kind of service, and what gives a feed's services of that kind. `run` runs every kind."""
