"""Runs one sink of any type: as a service, or until it has caught up."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.delivery.sinks.delivery import Delivery, Moved
from streams.delivery.sinks.sink import AskedToWait, NotYet, Refused, Sink, SinkContext, make_sink
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode
from streams.service.backoff import Backoff, Retries
from streams.service.deadline import Deadline, Expired
from streams.service.log import log
from streams.store import moves
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters, sink_states
from streams.store.tables.sink_states import Failure, SinkState, first_position

PAUSE_SECONDS = (0.25, 60.0)
"""The first wait after a failure, and the longest."""
GIVE_UP_SECONDS = 10.0
"""For how long `catch_up` goes on trying without any progress."""
CHECK_SECONDS = 10.0
"""How often an idle sink asks whether its target still looks whole."""
_IDLE_SECONDS = 0.25
_LINGER_SECONDS = 1.0
_LEASE_SECONDS = 86_400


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
        self._retries = Retries(*PAUSE_SECONDS, self._deadline)

    def run(self) -> None:
        """Deliver until stopped. Wrong settings raise; after any other failure it tries again."""
        self.backoff.retry(self._serve)

    def catch_up(self) -> None:
        """Return when the sink has all that the ledger holds now, or raise what stands in its way.

        If a service holds the sink's lease, this waits for that service.
        """
        with self._context.mode.open_database() as database:
            has_arrived = self._arrival(database)
            seen = None
            for _ in self._deadline.tries(_IDLE_SECONDS):
                with database.lease(sink_states.lease_name(*self._names), _LEASE_SECONDS) as ours:
                    if ours:
                        self._recall_erasures(database)
                        return self._work_until(database, has_arrived)
                if has_arrived():
                    return
                state = sink_states.load(database, *self._names)
                if state and state.position != seen:
                    seen, self.active_at = state.position, time.monotonic()
                elif state and state.failure and self._idle_seconds > GIVE_UP_SECONDS:
                    raise Unavailable(state.failure.reason)
            raise Expired

    def make_sink(self) -> Sink:
        """Return the sink, which connects nowhere yet. Wrong settings raise."""
        self._sink = self._sink or make_sink(self._settings, self._context)
        return self._sink

    def _arrival(self, database: Database) -> Callable[[], bool]:
        """Return the test of whether the sink has all that the ledger holds now."""
        latest = epochs.required(database, self._names[0])
        heads = entries.head_seqs(database, latest)

        def has_arrived() -> bool:
            state = sink_states.load(database, *self._names)
            if state is None or state.failure or state.position.epoch < latest.number:
                return False
            at = state.position
            is_past = at.epoch > latest.number or all(map(int.__ge__, at.seqs, heads))
            return is_past and not dead_letters.has_resends(database, *self._names)

        return has_arrived

    @property
    def _idle_seconds(self) -> float:
        return time.monotonic() - self.active_at

    def _work_until(self, database: Database, has_arrived: Callable[[], bool]) -> None:
        def is_done() -> bool:
            return self._work(database, linger=0) and has_arrived()

        while not self._retries.run(is_done, (Unavailable, Refused), self._pause_or_give_up):
            continue

    def _pause_or_give_up(self, error: StreamsError, pause: float) -> float:
        pause = self._pause_after(error, pause)
        hopeless = isinstance(error, NotYet) or (isinstance(error, Refused) and error.final)
        if hopeless or self._idle_seconds + pause > GIVE_UP_SECONDS:
            raise error
        return pause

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
                        self._recall_erasures(database)
                        self._follow(database)

    def _recall_erasures(self, database: Database) -> None:
        """A restored ledger may hold erased rows, and its writer may start after us."""
        if epoch := epochs.latest(database, self._names[0]):
            with suppress(Unavailable):  # a sink needs no broker
                self._context.mode.recall_erasures(database, epoch)

    def _follow(self, database: Database) -> None:
        due = True  # once at the start, since the target may have been dropped or restored
        check_at = 0.0
        work, wait = partial(self._work, database, _LINGER_SECONDS), partial(self._wait, database)
        while not self._deadline.expired:
            if not due and self._sink and time.monotonic() > check_at:
                check_at = time.monotonic() + CHECK_SECONDS
                with suppress(Unavailable):  # such as a DuckDB file that a person has open
                    due = not self._sink.looks_whole()
            if not (due or self._has_work(database)):
                self._deadline.sleep(_IDLE_SECONDS)
                continue
            due = not self._retries.run(work, (Unavailable, Refused, SettingsError), wait)
            check_at = time.monotonic() + CHECK_SECONDS
            self._progress()
            self._deadline.sleep(_IDLE_SECONDS if due else 0)

    def _wait(self, database: Database, error: StreamsError, pause: float) -> float:
        """Wait after a failure, but no longer than until a person skips a delta or moves us."""
        if self._sink is None and isinstance(error, SettingsError):
            raise error
        if self.backoff.cause != str(error):
            log.warning("sink.waiting", feed=self._names[0], sink=self._names[1], reason=str(error))
        self.backoff.cause = str(error)
        before = sink_states.load(database, *self._names)
        waiting = self._deadline.within(self._pause_after(error, pause))
        waiting.until(lambda: sink_states.load(database, *self._names) != before, 1)
        return 0

    def _pause_after(self, error: StreamsError, pause: float) -> float:
        if isinstance(error, NotYet):
            self._retries.reset()
            return _LINGER_SECONDS
        return max(pause, error.seconds if isinstance(error, AskedToWait) else 0)

    def _progress(self) -> None:
        self.active_at = time.monotonic()
        self._retries.reset()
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
        state, sink = self._begin(database, known[-1])
        epoch = known[state.position.epoch - 1]
        # A sink that keeps rows passes over the epochs whose rows a later one has replaced.
        first = lineage.of(database, known[-1])[0]
        starts_afresh = self._settings.keeps_rows and epoch.number < first.number
        if epoch != known[-1] and (
            starts_afresh or not sink_states.has_work(database, epoch, state.position)
        ):
            epoch = first if starts_afresh else known[epoch.number]
            position = first_position(epoch, moves=state.position.moves)
            if not sink_states.move(database, *self._names, state.position, position):
                return False
            state = SinkState(position)
            if starts_afresh:  # they were of rows that are gone
                dead_letters.remove(database, dead_letters.listed(database, *self._names))
        with suppress(Moved):
            Delivery(
                sink, self._settings, database, epoch, state, self._deadline, self._progress
            ).run(linger)
            return epoch == known[-1]
        return False

    def _begin(self, database: Database, latest: Epoch) -> tuple[SinkState, Sink]:
        """Return the sink and its state. During a move, the ledger has only a part of the feed."""
        if moves.seal_of(database, latest):
            raise NotYet(moves.left(latest.feed, latest.number))
        state = sink_states.load(database, *self._names) or self._enrol(database, latest)
        try:
            return state, self.make_sink()
        except SettingsError as error:
            sink_states.set_failure(database, *self._names, Failure(reason=str(error)))
            raise

    def _enrol(self, database: Database, epoch: Epoch) -> SinkState:
        if self._settings.start == "now":
            position = first_position(epoch, timeline.seqs_before(database, epoch, self._now))
        else:
            position = sink_states.first_of_lineage(database, epoch)
        sink_states.create(database, *self._names, position)
        return SinkState(position)
