"""The poller: holds what a feed's polls share, and starts the right kind of poll."""

import threading
import uuid
from dataclasses import replace

from streams.core.errors import SettingsError
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import COMPLETE, ERASURE_POLL
from streams.core.protocol.summary import Summary, is_whole
from streams.core.rows.policy import CompiledPolicy
from streams.feed.file import Feed
from streams.service.deadline import now_text
from streams.sources.formats.items import Source
from streams.stages.poller.cursor_poll import CursorPoll
from streams.stages.poller.documents import open_documents
from streams.stages.poller.guard.delete_guard import origin_of
from streams.stages.poller.poll import Polled, PollOptions, RemovalPoll
from streams.stages.poller.scope_list import ScopeList
from streams.stages.poller.snapshot_log import SnapshotLog
from streams.stages.poller.snapshot_poll import SnapshotPoll
from streams.stages.poller.validator import open_validator
from streams.store.db.database import Database
from streams.store.ledger import decisions, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import retention
from streams.store.tables.scopes import ScopeRecord

_REPORTS_MAX = 1000


def history_end(database: Database, epoch: Epoch, scope: str) -> str:
    """When the scope's last poll began, or "". One that failed and changed nothing is left out."""
    claimed = ScopeRecord(database, epoch, scope).polled_at()
    reports = polls.newest(database, epoch, scope, _REPORTS_MAX)
    times = [
        report.polled_at
        for report in reports
        if report.outcome in COMPLETE or Summary.of("", [report]).deltas
    ]
    is_reported = is_whole([report for report in reports if report.polled_at == claimed])
    if not is_reported or (not times and len(reports) == _REPORTS_MAX):
        times.append(claimed)
    return max(times, default="")


def check_past(database: Database, epoch: Epoch, scope: str, at: str) -> None:
    if at > now_text():
        raise SettingsError(f"{at} is in the future: a poll can only be given a past time")
    if at < (end := history_end(database, epoch, scope)):
        raise SettingsError(
            f"{f'{epoch.feed} {scope}'.strip()} was polled as of {end}, which is after {at}. "
            "Load the past first: under a new feed name, or after `streams epoch new`"
        )


def send_erasure(feed: Feed, epoch: int, log: SnapshotLog, scope: str, keys: list[bytes]) -> str:
    """Write its two markers, and return its id. The caller holds the scope's lease."""
    begin = Begin(
        feed=feed.name,
        epoch=epoch,
        key_fields=list(feed.key),
        poll_id=ERASURE_POLL + uuid.uuid4().hex,
        scope=scope,
        polled_at=now_text(),
        time_allowed_ms=round(feed.limits.poll_time * 1000),
        policy=CompiledPolicy(feed.policy).text,
        row_bytes=feed.limits.row_bytes,
        cursor=True,  # it is no snapshot, so no other key counts as missing
        erase=keys,
    )
    with log.open(begin) as writer:
        writer.end("finished", False, None)
    return begin.poll_id


class Poller:
    """Several threads may poll at once, each a scope whose lease it holds."""

    def __init__(
        self,
        feed: Feed,
        source: Source,
        epoch: Epoch,
        database: Database,
        snapshot_log: SnapshotLog,
        stop: threading.Event,
    ) -> None:
        self.feed = feed
        self.source = source
        self.epoch = epoch
        self.database = database
        self.snapshot_log = snapshot_log
        self.stop = stop
        self.began_at: dict[str, str] = {}
        """When our last poll of each scope began."""
        self.scopes = ScopeList(feed, database)
        self.origin = origin_of(feed)
        self.validator = open_validator(feed)
        self.documents = open_documents(feed, source)

    def record_orders(self, options: PollOptions, scopes: list[str]) -> None:
        """Chain the fact that a person has overruled the delete guard."""
        if options.allow_deletes and scopes:
            detail = {"epoch": self.epoch.number, "scopes": len(scopes)}
            name, subject = self.feed.name, scopes[0] if len(scopes) == 1 else ""
            decisions.record(
                self.database,
                name,
                "deletes.allowed",
                detail,
                reason=options.reason,
                subject=subject,
            )

    def poll(self, scope: str, options: PollOptions) -> Polled:
        """A source's failure is an outcome. Ours raises, and leaves the poll without an end."""
        if options.erase:
            log, keys = self.snapshot_log, [options.erase]
            poll_id = send_erasure(self.feed, self.epoch.number, log, scope, keys)
            return Polled(poll_id=poll_id, scope=scope)
        self._apply_retention(scope)
        if options.at:
            check_past(self.database, self.epoch, scope, options.at)
        if options.remove or self.scopes.has_ended(scope):
            return RemovalPoll(self, scope, replace(options, remove=True)).run()
        return (CursorPoll if self.feed.cursor else SnapshotPoll)(self, scope, options).run()

    def _apply_retention(self, scope: str) -> None:
        width = 1 if scope else self.epoch.partitions
        retention.apply(self.database, self.feed, self.epoch, scope, width)
