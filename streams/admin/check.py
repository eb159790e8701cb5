"""What `streams check` does: try each connection, then run a poll whose effects go nowhere."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from streams.core.errors import BadRow, SettingsError, StreamsError
from streams.core.protocol.checkpoint import Step, StoredState
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.delta_filter import condition
from streams.core.protocol.messages import Rows
from streams.core.protocol.records import DeltaRecord, Report
from streams.core.protocol.storm import SAMPLE_DELTAS, explain
from streams.core.protocol.summary import Summary
from streams.core.rows.canonical import parse
from streams.core.rows.paths import locate
from streams.core.rows.policy import Policy
from streams.delivery.sinks.sink import SinkContext, make_sink
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.sources.registry import open_source
from streams.stages.differ.dry_run import DryRun, ReadOnlyDatabase
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.poller.scope_list import ScopeList
from streams.store import moves
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs
from streams.store.ledger.epochs import Epoch

SCOPES_MAX = 10
_SHOWN_MAX = 3
_NAMES_SOUGHT_IN_ROWS = 2000


@dataclass(frozen=True)
class Check:
    what: str
    detail: str
    error: StreamsError | None = None


@dataclass
class CheckResult:
    checks: list[Check] = field(default_factory=list)
    summary: Summary | None = None
    deltas: list[DeltaRecord] = field(default_factory=list)
    """The first few of each kind."""
    rows: list[bytes] = field(default_factory=list)
    """The first few that the source gave."""
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def trying(self, what: str) -> Iterator[Callable[[str], None]]:
        try:
            yield lambda detail: self.checks.append(Check(what, detail))
        except StreamsError as error:
            self.checks.append(Check(what, str(error), error))


def check_feed(
    feed: Feed, mode: Mode, scopes: list[str], options: PollOptions, stop: threading.Event
) -> CheckResult:
    """Try the connections, then poll the named scopes, or else the first few, writing nothing."""
    result = CheckResult()
    database, epoch = ReadOnlyDatabase(None), None
    stored: Sequence[StoredState] = []
    with ExitStack() as stack:
        with result.trying("ledger") as passed:
            database = stack.enter_context(ReadOnlyDatabase(mode.open_existing()))
            if epoch := epochs.latest(database, feed.name):
                moves.refuse_sealed(database, feed.name, epoch.number)
                epoch.check(feed)
            passed(f"epoch {epoch.number}" if epoch else "the first poll will set it up")
        usable = None if result.checks[0].error else epoch
        for server, check_server in mode.server_checks(feed, usable).items():
            with result.trying(server) as passed:
                passed(check_server())
        if not any(check.error for check in result.checks):
            with result.trying("topics"):
                result.notes += mode.server_risks(feed)
        known = epoch if not any(check.error for check in result.checks) else None
        if known:
            stored = stack.enter_context(mode.open_states(database, known))
        elif any(check.error for check in result.checks):
            database = ReadOnlyDatabase(None)
            result.notes.append("the known rows could not be read, so every row counts as new")
        with result.trying("source") as passed:
            if known and _is_behind(database, known, stored):
                result.notes.append("Redis is behind the ledger: a differ will rebuild it first")
            _poll(result, feed, known, database, stored, scopes, options, stop)
            summary = result.summary
            if summary and not summary.complete and summary.outcome != "held_back":
                result.summary = None
                raise StreamsError(summary.cause or summary.outcome)
            passed("read to its end")
    if not result.checks[0].error:  # last, since a dry run works on a standby too
        with result.trying("writing to the ledger"):
            mode.check_writable()
    for settings in feed.sink:
        with result.trying(f"sink {settings.name}") as passed:
            sink = make_sink(settings, SinkContext(feed, mode, Deadline(stop=stop)))
            if (when := settings.filter().when) and result.rows:
                condition(when).try_on(result.rows, result.deltas, feed.key)
            passed(sink.check())
    return result


def _is_behind(database: Database, epoch: Epoch, states: Sequence[StoredState]) -> bool:
    pairs = zip(epoch.partition_ids, states, strict=True)
    return any(
        entries.head(database, partition).seq > state.load().seq for partition, state in pairs
    )


def _poll(
    result: CheckResult,
    feed: Feed,
    epoch: Epoch | None,
    database: Database,
    stored: Sequence[StoredState],
    scopes: list[str],
    options: PollOptions,
    stop: threading.Event,
) -> None:
    seen, names = _Observer(result), _NameSearch(feed.policy, result.rows)
    snapshot_log = DryRun(stored, seen.watch, names.watch)
    with closing(open_source(feed)) as source:
        listed = ScopeList(feed, database).listed()
        if unknown := [scope for scope in scopes if scope not in listed]:
            raise SettingsError(f"{feed.name} lists no scope {unknown[0]!r}")
        if not scopes and len(listed) > SCOPES_MAX:
            result.notes.append(f"{SCOPES_MAX} of {len(listed):,} scopes were read: see --scope")
        if feed.changes:
            result.notes.append(
                "[changes] was not applied: a real poll may hold these changes back"
            )
        if feed.documents:
            result.notes.append("documents were not fetched, since that would store them")
        epoch = epoch or Epoch(feed=feed.name, number=1, key_fields=feed.key)
        plain = replace(feed, documents=None, changes=None)
        poller = Poller(plain, source, epoch, database, snapshot_log, stop)
        warning = dataclasses.replace(options, only_warns=True)
        polled = [poller.poll(one, warning) for one in dict.fromkeys(scopes or listed[:SCOPES_MAX])]
    summary = Summary.of(feed.name, seen.reports)
    if summary.complete and (holds := [poll.note for poll in polled if poll.note]):
        summary = replace(summary, outcome="held_back", reasons=holds + summary.reasons)
    storm = explain(summary.counts, feed.key, feed.policy, seen.changes)
    result.summary = replace(summary, reasons=summary.reasons + list(seen.reasons), storm=storm)
    if result.rows:
        result.notes += [
            f"none of {len(result.rows):,} rows has `{name}`, which [policy] names"
            for name in names.unmet
        ]


class _Observer:
    """Keeps what `check` shows of a dry run's steps."""

    def __init__(self, result: CheckResult) -> None:
        self.reports: list[Report] = []
        self.changes: list[DeltaRecord] = []
        self.reasons: dict[str, None] = {}
        self._result = result
        self._shown: defaultdict[str, int] = defaultdict(int)

    def watch(self, step: Step) -> None:
        self.reports += [step.report] if step.report else []
        for record in step.quarantine[: max(_SHOWN_MAX - len(self.reasons), 0)]:
            self.reasons[record.in_words] = None
        for batch in step.batches:
            self._note(batch)

    def _note(self, batch: DeltaBatch) -> None:
        wanted = {op for op in set(batch.ops) if self._shown[op] < _SHOWN_MAX}
        if not wanted and ("changed" not in batch.ops or len(self.changes) >= SAMPLE_DELTAS):
            return
        for delta in batch.records():
            self._shown[delta.op] += 1
            if self._shown[delta.op] <= _SHOWN_MAX:
                self._result.deltas.append(delta)
            if delta.op == "changed" and len(self.changes) < SAMPLE_DELTAS:
                self.changes.append(delta)


class _NameSearch:
    """Looks in the first rows for the fields that the policy names."""

    def __init__(self, policy: Policy, searched: list[bytes]) -> None:
        self.unmet = [*policy.ignore, *policy.only, *policy.timestamps, *policy.numbers]
        self.unmet += policy.unordered
        self.searched = searched

    def watch(self, rows: Rows) -> None:
        for index in range(min(len(rows.keys), _NAMES_SOUGHT_IN_ROWS - len(self.searched))):
            try:
                fields = parse(rows.contents[index])
            except BadRow:
                continue
            self.unmet = [name for name in self.unmet if not locate(fields, name)]
            self.searched.append(bytes(rows.contents[index]))
