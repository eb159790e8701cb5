"""Explains storms in a service's log. The differ that reports one may be ahead of the ledger."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from streams.core.errors import StreamsError
from streams.core.protocol.records import Report
from streams.core.protocol.storm import is_storm
from streams.core.protocol.summary import Summary
from streams.modes.mode import Mode
from streams.service.poll_log import log_storm
from streams.store.ledger import epochs
from streams.store.tables import storms

_WAITING_MAX = 16
_LEDGER_SECONDS = 120


class StormWatch:
    """It holds up no stage: a storm that the ledger does not get in time goes unexplained."""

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
        first, deadline = reports[0], time.monotonic() + _LEDGER_SECONDS
        with self._mode.open_database() as database:
            while not storms.have_arrived(database, reports):
                if self._stop.wait(0.5) or time.monotonic() > deadline:
                    return
            key = epochs.required(database, first.feed, first.epoch).key_fields
            if storm := storms.of_reports(database, key, reports):
                log_storm(first.feed, storm, scope=first.scope, poll_id=first.poll_id)
