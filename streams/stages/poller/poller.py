"""The poller: holds what a feed's polls share, and starts the right kind of poll."""

import threading
from dataclasses import replace
from pathlib import Path

from streams.feed.file import Feed
from streams.sources.formats.items import Source
from streams.stages.poller.cursor_poll import CursorPoll
from streams.stages.poller.documents import open_documents
from streams.stages.poller.erasure_poll import send_erasure
from streams.stages.poller.guard.origin import origin_of
from streams.stages.poller.past import check_past
from streams.stages.poller.poll import Polled, PollOptions, RemovalPoll
from streams.stages.poller.scope_list import ScopeList
from streams.stages.poller.snapshot_log import SnapshotLog
from streams.stages.poller.snapshot_poll import SnapshotPoll
from streams.stages.poller.validator import open_validator
from streams.store.db.database import Database
from streams.store.ledger import decisions
from streams.store.ledger.epochs import Epoch
from streams.store.tables import retention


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
        cache: Path | None = None,
    ) -> None:
        """`cache` is a folder of the feed's own, for what speeds up the next poll."""
        self.cache = cache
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
