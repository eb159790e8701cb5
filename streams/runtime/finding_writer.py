"""Stores the supervisors' findings from one thread, so that none waits for the database."""

import threading
from contextlib import suppress

from streams.core.errors import StreamsError
from streams.core.health import Code, Finding
from streams.modes.mode import Mode
from streams.service.deadline import Deadline, Expired
from streams.store.ledger import findings

EXPIRY_SECONDS = 300
"""How long a finding outlives a process that was killed."""
_RENEW_SECONDS = 60
_PAUSE_SECONDS = 0.2
_RETRY_SECONDS = 5
_EXIT_SECONDS = 2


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
