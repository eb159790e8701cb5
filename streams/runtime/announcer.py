"""`send = "findings"`: tells a webhook when a finding of `status` begins, and when it ends."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, cast
from urllib.parse import quote

import msgspec

from streams.core.errors import StreamsError, Unavailable
from streams.core.guard.columns import ColumnChanges
from streams.core.health import Finding, Status, moment_text
from streams.core.protocol.records import identity
from streams.delivery.sinks.runner import SinkRunner
from streams.delivery.sinks.sink import Refused
from streams.delivery.sinks.webhook import WebhookSink
from streams.feed.file import Feed
from streams.feed.sink_settings import WebhookSettings
from streams.modes.mode import Mode
from streams.monitor.verdicts import command
from streams.monitor.watcher import Watcher
from streams.service.deadline import now_text
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs
from streams.store.tables import sink_states
from streams.store.tables.scopes import COLUMNS_CHANGED
from streams.store.tables.sink_states import Failure

LOOK_SECONDS = (1.0, 10.0)
"""A service looks as often as the feed is polled, within these bounds."""
_WAITING_MAX = 200
_CAUSES_IN_OUR_WORDS = {
    *("server_down", "never_run", "poller_dead", "poll_slow", "sink_failing", "dead_letters"),
    *("consumer_stopped", "consumer_stuck", "lag_growing", "retention_near", "topics_at_risk"),
}
"""Any other finding's cause may quote a row, so it is not sent."""
_SEEN_ONLY_IN_TIME = ("consumer_stuck", "lag_growing")
_WATCH_SECONDS = 60


class _Event(msgspec.Struct):
    id: str
    type: str
    timestamp: str
    data: dict[str, Any]


class _Announced(msgspec.Struct, kw_only=True):
    """What the sink has told, and has yet to tell. It is stored before anything is sent."""

    open: dict[str, dict[str, Any]] = {}
    """The data of each finding that has begun, under a hash of what tells it from the others."""
    decision: int = 0
    """The number of the last change of columns that was looked at."""
    waiting: list[_Event] = []


class Announcer(SinkRunner):
    """Sends findings. It has a sink's lease, retries and failure, but follows `status`."""

    def __init__(
        self, feed: Feed, settings: WebhookSettings, mode: Mode, stop: threading.Event, now: str
    ) -> None:
        super().__init__(feed, settings, mode, stop, now)
        self._feed = feed
        self._watcher = Watcher(feed, mode)
        self._began = time.monotonic()
        period = feed.timetable.period if feed.timetable else LOOK_SECONDS[1]
        self._look_seconds = min(max(period, LOOK_SECONDS[0]), LOOK_SECONDS[1])
        self._next_look = 0.0
        self._last_seen: dict[str, Finding] | None = None
        self._announced: _Announced | None = None
        self._is_unsaved = False

    def _arrival(self, database: Database) -> Callable[[], bool]:
        return lambda: True  # a service that has the lease looks for itself

    def _has_work(self, database: Database) -> bool:
        return time.monotonic() >= self._next_look

    def _work(self, database: Database, linger: float) -> bool:
        """Look once, and send what is new. A service tells only what two looks in a row show."""
        self._next_look = time.monotonic() + self._look_seconds
        if not self._is_unsaved:
            self._announced = self._load(database)
        if (announced := self._announced) is None:
            return True
        before = msgspec.json.encode(announced)
        self._compare(announced, self._watcher.look(), twice=bool(linger))
        self._add_column_changes(database, announced)
        if self._is_unsaved or msgspec.json.encode(announced) != before:
            self._save(database, announced)
        try:
            self._send(announced, lambda: self._save(database, announced))
        except (Unavailable, Refused) as error:
            sink_states.set_failure(database, *self._names, Failure(reason=str(error)))
            raise
        return True

    def _serve(self) -> None:
        """Whoever had the lease last goes on without the ledger, to tell that it is down."""
        try:
            super()._serve()
        except Unavailable:
            if (announced := self._announced) and time.monotonic() >= self._next_look:
                self._next_look, self._is_unsaved = time.monotonic() + self._look_seconds, True
                self._compare(announced, self._watcher.look(), twice=True)
                with suppress(StreamsError):
                    self._send(announced, lambda: None)
            raise

    def _load(self, database: Database) -> _Announced | None:
        if (epoch := epochs.latest(database, self._feed.name)) is None:
            return None
        state, _ = self._begin(database, epoch)
        if state.announced:
            return msgspec.json.decode(state.announced, type=_Announced)
        changes = decisions.listed(database, self._feed.name, COLUMNS_CHANGED)
        earlier = (change.number for change in changes if change.statement.at < self._now)
        self._save(database, announced := _Announced(decision=max(earlier, default=0)))
        return announced

    def _save(self, database: Database, announced: _Announced) -> None:
        self._is_unsaved = True
        sink_states.set_announced(database, *self._names, msgspec.json.encode(announced).decode())
        self._is_unsaved = False

    def _send(self, announced: _Announced, on_sent: Callable[[], None]) -> None:
        with closing(cast(WebhookSink, self.make_sink())) as webhook:
            while announced.waiting:
                event = announced.waiting[0]
                body = {"type": event.type, "timestamp": event.timestamp, "data": event.data}
                webhook.wait_turn()
                webhook.post(
                    event.id, webhook.chat.text([*_lines(event)]) if webhook.chat else body
                )
                del announced.waiting[0]
                on_sent()

    def _compare(self, announced: _Announced, status: Status, *, twice: bool) -> None:
        """Queue an event for each finding that has begun or ended."""
        seen = {
            identity(finding.code, finding.group, finding.subject)[:16]: finding
            for finding in status.findings
            if finding.group != self._settings.name
        }
        last, self._last_seen = self._last_seen if twice else seen, seen
        if last is None or len(announced.waiting) >= _WAITING_MAX:
            return
        for name, finding in seen.items():
            if name in last and name not in announced.open:
                cause = finding.cause if finding.code in _CAUSES_IN_OUR_WORDS else None
                data = {"code": finding.code, "message": finding.message, "cause": cause}
                data |= {"next": finding.next, "group": finding.group}
                announced.open[name] = data | {"since": finding.since or moment_text(status.at)}
                self._queue(announced, "finding.opened", name, announced.open[name])
        for name, data in list(announced.open.items()):
            if name not in seen and name not in last and self._could_see(data, status):
                self._queue(announced, "finding.closed", name, announced.open.pop(name))

    def _could_see(self, data: dict[str, Any], status: Status) -> bool:
        """Whether this look would have shown a finding, if it still stood."""
        if data["code"] in _SEEN_ONLY_IN_TIME and time.monotonic() - self._began < _WATCH_SECONDS:
            return not any(group.messages for group in status.groups if group.name == data["group"])
        return all(finding.code != "server_down" for finding in status.findings)

    def _add_column_changes(self, database: Database, announced: _Announced) -> None:
        feed = self._feed
        for change in decisions.listed(
            database, feed.name, COLUMNS_CHANGED, after=announced.decision
        ):
            if len(announced.waiting) >= _WAITING_MAX:
                return
            columns = msgspec.convert(change.statement.detail, ColumnChanges)
            where = f" of scope {change.subject}" if change.subject else ""
            data = change.statement.detail | {"scope": change.subject}
            data["message"] = f"the columns{where} have changed: {columns}"
            data["next"] = command("feed columns", feed)
            self._queue(announced, "columns.changed", change.hash, data)
            announced.decision = change.number

    def _queue(self, announced: _Announced, kind: str, about: str, data: dict[str, Any]) -> None:
        now, feed = now_text(), self._feed.name
        console = os.environ.get("STREAMS_CONSOLE_URL", "").rstrip("/")
        link = {"url": f"{console}/feeds/{quote(feed)}"} if console else {}
        event_id = identity("announcement/1", *self._names, kind, about, now)
        announced.waiting.append(_Event(event_id, kind, now, {"feed": feed} | data | link))


def _lines(event: _Event) -> Iterator[str]:
    """Yield an event as the lines of a chat message."""
    data = event.data
    if event.type == "finding.closed":
        yield f"{data['feed']}: resolved: {data['message']}"
    else:
        yield f"{data['feed']}: {data['message']}"
        if data.get("cause"):
            yield f"Cause: {data['cause']}"
        yield f"Next: {data['next']}"
    if "url" in data:
        yield data["url"]
