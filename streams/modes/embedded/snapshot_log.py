"""Embedded mode: each batch goes through the differ and into the ledger in one transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from streams.core.errors import Fenced
from streams.core.protocol.checkpoint import Checkpoint, Step
from streams.core.protocol.digests import DICT_KEYS_MAX
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import PartitionId, Report
from streams.feed.file import Feed
from streams.service.deadline import Background, Deadline
from streams.service.log import log
from streams.service.poll_log import log_poll, log_quarantined
from streams.stages.differ.dry_run import DryRun
from streams.stages.differ.in_process import InProcessPoll
from streams.store import moves
from streams.store.db.database import Database
from streams.store.db.sqlite import Sqlite
from streams.store.ledger import entries, epochs, polls
from streams.store.ledger.chained_tables import chain_policy
from streams.store.ledger.epochs import Epoch
from streams.store.state.sqlite_state import SqliteState
from streams.store.tables import quarantine

_SCOPES_AT_ONCE = 8
_TURN_SECONDS = 0.5
_PAUSE_SECONDS = 0.11
"""SQLite has a waiting writer try again every 0.1 s."""


def ensure_epoch(database: Database, feed: Feed) -> Epoch:
    epoch = epochs.latest(database, feed.name)
    if epoch is None:
        epoch = epochs.begin(database, Epoch(feed=feed.name, number=1, key_fields=feed.key))
        if isinstance(database, Sqlite):
            _say_afresh(feed, database.path.parent)
    moves.refuse_sealed(database, feed.name, epoch.number)
    epoch.check(feed)
    return epoch


def _say_afresh(feed: Feed, home: Path) -> None:
    """Say where the state is, if that was left to the working directory."""
    if not home.is_absolute():
        reason = (
            f"it starts afresh, and every row is new: {home.absolute()} has no state for it. If it "
            "has run from another folder, set STREAMS_HOME to that folder's .streams"
        )
        is_usual = home.resolve().parent == feed.folder.resolve()
        (log.info if is_usual else log.warning)("feed.afresh", feed=feed.name, reason=reason)


class EmbeddedLog:
    takes_fingerprints = True

    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def open(self, begin: Begin) -> Iterator[InProcessPoll]:
        """Give the poll a differ of its own. Its lease keeps other polls off its scope."""
        dict_keys_max = DICT_KEYS_MAX // (_SCOPES_AT_ONCE if begin.scope else 1)
        store, background = _LedgerStore(self._database, begin), Background()
        try:
            yield InProcessPoll(begin, store, dict_keys_max, background)
        finally:
            background.drain()

    def close(self) -> None:
        """Do nothing: the caller owns the database."""


class _LedgerStore:
    """A `PollStore` that writes a step's records and its state in one transaction."""

    def __init__(self, database: Database, begin: Begin) -> None:
        self._database = database
        self._partition = PartitionId(begin.feed, begin.epoch, 0)
        self._begin = begin
        self._written: Step | None = None
        self._turn = Deadline.after(_TURN_SECONDS)
        self.state = SqliteState(database, self._partition)

    @contextmanager
    def transaction(self) -> Iterator[Checkpoint]:
        with self._database.transaction("embedded"):
            checkpoint = self.state.load()
            superseded = None if self._written else self._take_scope(checkpoint)
            if self._written and not polls.is_open(self._database, self._begin):
                raise Fenced("another poll has taken the scope over")
            yield checkpoint
        step = self._written or Step()
        log_quarantined(step.quarantine)
        for report in filter(None, (superseded, step.report)):
            log_poll([report])
        self._let_others_write(step)

    def dry_run(self, watch: Callable[[Step], None]) -> DryRun:
        return DryRun([self.state], watch)

    def _take_scope(self, checkpoint: Checkpoint) -> Report | None:
        """Store the policy, and report the scope's earlier poll if its process died in it."""
        moves.refuse_sealed(self._database, self._begin.feed, self._begin.epoch)
        chain_policy(self._database, self._begin.feed, self._begin.policy)
        if report := polls.report_if_open(self._database, self._begin):
            at = checkpoint.offset
            report = replace(report, seq=checkpoint.seq, next_offset=at, resume_offset=at)
            polls.record(self._database, [report])
        return report

    def _let_others_write(self, step: Step) -> None:
        """Pause among the chunks of deletes, which leave the file no moment unlocked."""
        if not (step.batches and step.batches[-1].afters[-1] is None):
            self._turn = Deadline.after(_TURN_SECONDS)
        elif self._turn.expired and not step.report:
            Deadline().sleep(_PAUSE_SECONDS)
            self._turn = Deadline.after(_TURN_SECONDS)

    def write(self, step: Step, unfinished: Report | None) -> None:
        if step.quarantine:
            quarantine.record(self._database, step.quarantine)
        if step.batches:
            entries.append(self._database, self._partition, step.batches)
        if step.report:
            polls.record(self._database, [step.report])
        polls.keep_open(self._database, self._begin, unfinished)
        self.state.write(step)
        self._written = step
