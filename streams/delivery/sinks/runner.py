"""Runs sinks of every type: as a service, or until they have caught up."""

import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.delivery.sinks.delivery import Delivery, Moved
from streams.delivery.sinks.registry import make_sink
from streams.delivery.sinks.sink import AskedToWait, Refused, Sink, SinkContext
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline, Expired, in_thread
from streams.service.log import log
from streams.store.db.database import Database
from streams.store.ledger import epochs, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, sink_states
from streams.store.tables.sink_states import Failure, SinkState, first_position

PAUSE_SECONDS = (0.25, 60.0)
"""The first wait after a failure, and the longest."""
PATIENCE_SECONDS = 10.0
"""For how long `catch_up` goes on trying without any progress."""
_IDLE_SECONDS = 0.25
_LINGER_SECONDS = 1.0
_LEASE_SECONDS = 86_400
SILENT_SECONDS = 120
"""A sink that neither moves nor fails for this long is left behind."""


class SinkRunner:
    """One runner holds the sink's lease, and any other stands by.

    `now` is the time that `start = "now"` stands for.
    """

    def __init__(
        self, feed: Feed, settings: SinkSettings, mode: Mode, stop: threading.Event, now: str
    ) -> None:
        self.backoff = Backoff(feed.name, f"sink {settings.name}", stop)
        self.active_at = time.monotonic()
        """When it last made progress."""
        self._context = SinkContext(feed, mode, Deadline(stop=stop))
        self._deadline = self._context.deadline
        self._settings = settings
        self._names = feed.name, settings.name
        self._now = now
        self._sink: Sink | None = None
        self._pause = 0.0

    def run(self) -> None:
        """Deliver until stopped. Wrong settings raise; after any other failure it tries again."""
        self.backoff.retry(self._serve)

    def catch_up(self) -> None:
        """Return when the sink has all that the ledger holds now, or raise what stands in its way.

        If a service holds the sink's lease, this waits for that service.
        """
        with self._context.mode.open_database() as database:
            latest = epochs.required(database, self._names[0])
            heads = timeline.seqs_before(database, latest, None)

            def has_arrived() -> bool:
                state = sink_states.load(database, *self._names)
                at = state and (state.position.epoch, state.position.seqs)
                return (
                    at is not None
                    and at[0] >= latest.number
                    and (at[0] > latest.number or all(map(int.__ge__, at[1], heads)))
                    and not dead_letters.has_resends(database, *self._names)
                )

            seen = None
            for _ in self._deadline.tries(_IDLE_SECONDS):
                with database.lease(sink_states.lease_name(*self._names), _LEASE_SECONDS) as ours:
                    if ours:
                        return self._work_until(database, has_arrived)
                if has_arrived():
                    return
                state = sink_states.load(database, *self._names)
                if state and state.position != seen:
                    seen, self.active_at = state.position, time.monotonic()
                elif state and state.failure and self._idle_seconds > PATIENCE_SECONDS:
                    raise Unavailable(state.failure.reason)
            raise Expired

    @property
    def _idle_seconds(self) -> float:
        return time.monotonic() - self.active_at

    def _work_until(self, database: Database, has_arrived: Callable[[], bool]) -> None:
        while not self._deadline.expired:
            try:
                self._work(database, linger=0)
                if has_arrived():
                    return
            except (Unavailable, Refused) as error:
                pause = self._next_pause(error)
                hopeless = isinstance(error, Refused) and error.final
                if hopeless or self._idle_seconds + pause > PATIENCE_SECONDS:
                    raise
                self._deadline.sleep(pause)
        raise Expired

    def _serve(self) -> None:
        database = None
        for _ in self._deadline.tries(_IDLE_SECONDS):
            if database := self._context.mode.open_existing():
                break
            self.backoff.end()
        if database is None:
            return
        with database, suppress(Expired):
            for _ in self._deadline.tries(1):
                with database.lease(sink_states.lease_name(*self._names), _LEASE_SECONDS) as ours:
                    self.backoff.end()
                    if ours:
                        self._follow(database)

    def _follow(self, database: Database) -> None:
        due = True  # once at the start, since the target may have been dropped or restored
        while not self._deadline.expired:
            if not (due or self._has_work(database)):
                self._deadline.sleep(_IDLE_SECONDS)
                continue
            try:
                due = not self._work(database, _LINGER_SECONDS)
                self._progress()
                self._deadline.sleep(_IDLE_SECONDS if due else 0)
            except (Unavailable, Refused) as error:
                self._wait(database, error)
                due = True

    def _wait(self, database: Database, error: StreamsError) -> None:
        """Wait after a failure, but no longer than until a person skips a delta or moves us."""
        if self.backoff.cause != str(error):
            log.warning("sink.waiting", feed=self._names[0], sink=self._names[1], reason=str(error))
        self.backoff.cause = str(error)
        before = sink_states.load(database, *self._names)
        pause = self._deadline.within(self._next_pause(error))
        pause.until(lambda: sink_states.load(database, *self._names) != before, 1)

    def _next_pause(self, error: StreamsError) -> float:
        self._pause = min(max(self._pause * 2, PAUSE_SECONDS[0]), PAUSE_SECONDS[1])
        asked = error.seconds if isinstance(error, AskedToWait) else 0
        return max(self._pause * random.uniform(0.5, 1), asked)

    def _progress(self) -> None:
        self.active_at, self._pause = time.monotonic(), 0
        self.backoff.end()

    def _has_work(self, database: Database) -> bool:
        state = sink_states.load(database, *self._names)
        latest = epochs.latest(database, self._names[0])
        if not (state and latest) or state.position.began_at != latest.began_at:
            return latest is not None
        return sink_states.has_work(database, latest, state.position) or dead_letters.has_resends(
            database, *self._names
        )

    def _work(self, database: Database, linger: float) -> bool:
        """Deliver what there is in one epoch. Returns False if it must look again soon."""
        known = epochs.listed(database, self._names[0])
        if not known:
            return False
        state = sink_states.load(database, *self._names) or self._enrol(database, known[-1])
        try:
            sink = self._sink = self._sink or make_sink(self._settings, self._context)
        except SettingsError as error:
            sink_states.set_failure(database, *self._names, Failure(reason=str(error)))
            raise
        epoch = known[state.position.epoch - 1]
        # A sink that keeps rows passes over the epochs whose rows a later one has replaced.
        first = lineage.of(database, known[-1])[0]
        starts_afresh = sink.keeps_rows and epoch.number < first.number
        if epoch != known[-1] and (
            starts_afresh or not sink_states.has_work(database, epoch, state.position)
        ):
            epoch = first if starts_afresh else known[epoch.number]
            if not sink_states.move(database, *self._names, state.position, first_position(epoch)):
                return False
            state = SinkState(first_position(epoch), None)
            if starts_afresh:  # they were of rows that are gone
                dead_letters.remove(database, dead_letters.listed(database, *self._names))
        with suppress(Moved):
            Delivery(
                sink, self._settings, database, epoch, state, self._deadline, self._progress
            ).run(linger)
            return True
        return False

    def _enrol(self, database: Database, epoch: Epoch) -> SinkState:
        now = self._settings.start == "now"
        if now:
            position = first_position(epoch, timeline.seqs_before(database, epoch, self._now))
        else:
            position = sink_states.first_of_lineage(database, epoch)
        sink_states.create(database, *self._names, position)
        return SinkState(position, None)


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
