"""One feed's services. One that fails says so, and is started again."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from streams.core.errors import StreamsError
from streams.core.health import STAGES, Code, Finding
from streams.feed.file import Feed
from streams.modes.mode import Mode, Service
from streams.runtime.services import Kinds, Launch, Makers
from streams.service.backoff import Retries
from streams.service.deadline import Deadline, Expired
from streams.service.log import explain, log
from streams.store.ledger import findings

EXPIRY_SECONDS = 300
"""How long a finding outlives a process that was killed."""
_RENEW_SECONDS = 60
_PAUSE_SECONDS = 0.2
_RETRY_SECONDS = 5
_EXIT_SECONDS = 2
RETRY_SECONDS = (1.0, 60.0)
"""The first wait after a failure, and the longest."""
STEADY_SECONDS = 2.0
"""For how long a service must be ready before it counts as working."""


class FindingWriter:
    """Keeps the latest state of each finding until the database has taken it."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._waiting: dict[tuple[str, Code, str], Finding | None] = {}
        self._standing: dict[tuple[str, Code, str], Finding] = {}
        self._lock = threading.Lock()

    def store(self, feed: str, finding: Finding) -> None:
        with self._lock:
            name = feed, finding.code, finding.subject
            self._waiting[name] = self._standing[name] = finding

    def clear(self, feed: str, code: Code, subject: str) -> None:
        with self._lock:
            self._waiting[feed, code, subject] = None
            self._standing.pop((feed, code, subject), None)

    def run(self, stop: threading.Event) -> None:
        """Write until stopped, and then clear what this process has raised."""
        renewal = Deadline.after(_RENEW_SECONDS)
        while not stop.wait(_PAUSE_SECONDS):
            if renewal.expired:
                renewal = Deadline.after(_RENEW_SECONDS)
                with self._lock:
                    self._waiting |= self._standing
            if not self._flush():
                stop.wait(_RETRY_SECONDS)
        with self._lock:
            self._waiting = dict.fromkeys(self._waiting | self._standing)
        with suppress(Expired):
            Deadline.after(_EXIT_SECONDS).call(self._flush)

    def _flush(self) -> bool:
        with self._lock:
            batch, self._waiting = self._waiting, {}
        if not batch:
            return True
        with suppress(StreamsError), self._mode.open_database() as database:
            for (feed, code, subject), finding in batch.items():
                if finding:
                    findings.store(database, feed, finding, seconds=EXPIRY_SECONDS)
                else:
                    findings.clear(database, feed, code, subject)
            return True
        with self._lock:
            self._waiting = batch | self._waiting
        return False


class Supervised:
    """One service of one feed, in its own thread."""

    def __init__(
        self, name: str, make: Callable[[Launch], Service], launch: Launch, writer: FindingWriter
    ) -> None:
        self.feed, self.stage = launch.feed.name, name
        self.error: BaseException | None = None
        """Why it last failed, until it works again."""
        self.has_worked = False
        self._make = make
        self._launch = launch
        self._writer = writer
        self._service: Service | None = None
        self._ready_since: float | None = None
        self._retries = Retries(*RETRY_SECONDS, Deadline(stop=launch.stop))
        self.thread = threading.Thread(target=self._run, name=f"{self.feed} {name}", daemon=True)

    @property
    def cause(self) -> str | None:
        """Which server it waits for."""
        service = self._service
        return service.backoff.cause if service else None

    @property
    def ready(self) -> bool:
        service = self._service
        return service is not None and service.backoff.ready

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def ended(self) -> bool:
        return self._launch.stop.is_set()

    def check(self) -> None:
        """Clear its failure once it has been ready for a while. Call this every moment or so."""
        now = time.monotonic()
        since = self._ready_since = (self._ready_since or now) if self.ready else None
        if since and now - since >= STEADY_SECONDS and (self.error or not self.has_worked):
            if self.error:
                log.info("service.recovered", feed=self.feed, service=self.stage)
            self.error, self.has_worked = None, True
            self._retries.reset()
            self._writer.clear(self.feed, "service_failed", self.stage)

    def withdraw_finding(self) -> None:
        if self.error:
            self._writer.clear(self.feed, "service_failed", self.stage)

    def _run(self) -> None:
        self._launch.stop.wait(self._launch.delay if self._launch.is_first else 0)
        with suppress(Expired):
            self._retries.run(self._serve, BaseException, self._report)

    def _serve(self) -> None:
        self._service = self._make(self._launch)
        self._launch = self._launch.again()
        self._service.run()

    def _report(self, error: BaseException, pause: float) -> float:
        self._service, self._ready_since, self.error = None, None, error
        if not self.ended:
            about = {"service": self.stage, "reason": explain(error)}
            log.error("service.failed", feed=self.feed, **about, retry_seconds=round(pause, 1))
            message = f"the {self.stage} has failed, and is being tried again"
            step = "streams check FEED"
            finding = Finding("service_failed", message, explain(error), step, subject=self.stage)
            self._writer.store(self.feed, finding)
        return pause


class Supervisor:
    def __init__(self, launch: Launch, kinds: Kinds, writer: FindingWriter) -> None:
        self.feed = launch.feed
        self._stop = launch.stop
        self.services = [
            Supervised(name, make, launch, writer)
            for kind, makers in kinds.items()
            for name, make in _makers(kind, makers, launch).items()
        ]

    def check(self) -> None:
        for service in self.services:
            service.check()

    @property
    def has_worked(self) -> bool:
        return all(service.has_worked for service in self.services if service.stage in STAGES)

    @property
    def has_failed_service(self) -> bool:
        return any(service.failed for service in self.services)

    def start(self) -> None:
        for service in self.services:
            service.thread.start()

    def stop(self) -> None:
        """Tell the services to end, without waiting for them."""
        self._stop.set()
        for service in self.services:
            service.withdraw_finding()

    @property
    def running(self) -> list[threading.Thread]:
        return [service.thread for service in self.services if service.thread.is_alive()]

    @property
    def failure(self) -> BaseException | None:
        """Why the feed does not work: a stage has failed, or else every service has."""
        stages = [service.error for service in self.services if service.stage in STAGES]
        errors = stages or [service.error for service in self.services]
        return next(filter(None, errors), None) if stages or all(errors) else None


def _makers(kind: str, makers: Callable[[Feed, Mode], Makers], launch: Launch) -> Makers:
    """A kind's services; or, if they cannot even be named, one that fails with the reason."""
    try:
        return makers(launch.feed, launch.mode)
    except StreamsError as error:
        return {kind: partial(_fail, error)}


def _fail(error: StreamsError, launch: Launch) -> Service:
    raise error.with_traceback(None)
