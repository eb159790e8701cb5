"""Looks at feeds, again and again. A server that is down is a finding."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from streams.core.errors import StreamsError, Unavailable
from streams.core.health import Finding, Group, Halt, Scope, Status
from streams.feed.file import Feed
from streams.feed.folder import BrokenFile, FeedFolder
from streams.modes.mode import LagWatch, Mode
from streams.monitor import ledger_facts, verdicts
from streams.monitor.ledger_facts import add_sinks, of_history, stale_head
from streams.service.deadline import Deadline
from streams.stages.poller.schedule import lease_name
from streams.stages.poller.scope_list import ScopeList
from streams.store import moves
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, findings, life
from streams.store.ledger.epochs import Epoch

_SECOND_LOOK_SECONDS = 1.5
_JOIN_SECONDS = 10
"""A group without members may be starting, unless its messages have waited for longer."""
_LOOKS_KEPT = 600
_LEASES_ASKED_MAX = 16
_LISTING_SECONDS = 10
_Reader = tuple[str, str, int]
"""A group, a topic and a partition."""
_THREADS_AT_FIRST, _THREADS_MAX = 4, 16
_STALL_SECONDS = 0.1
_SCAN_SECONDS = 1


class Watcher:
    """Looks at one feed, and writes nothing. Rates and standstills come from its earlier looks."""

    def __init__(self, feed: Feed, mode: Mode) -> None:
        self.feed = feed
        self._mode = mode
        self._lag: LagWatch | None = None
        self._progress: dict[str, deque[tuple[float, int]]] = {}
        self._still_since: dict[_Reader, tuple[int, float]] = {}

    def seconds_to_second_look(self, status: Status, *, for_rates: bool) -> float | None:
        """How long after a first look to make another, or None if it would tell nothing.

        Without `for_rates`, only a look that could change the verdict is worth the wait.
        """
        behind = [group for group in status.groups if group.messages]
        limit = min(verdicts.wait_allowed(self.feed), verdicts.window(self.feed))
        if any(group.members and group.seconds > limit for group in behind):
            return verdicts.WATCH_SECONDS_MIN
        joining = any(not group.members and group.seconds < _JOIN_SECONDS for group in behind)
        return _SECOND_LOOK_SECONDS if joining or (behind and for_rates) else None

    def is_undecided(self, status: Status) -> bool:
        return any(verdicts.may_be_stuck(self.feed, group) for group in status.groups)

    def look(self) -> Status:
        feed, mode = self.feed, self._mode
        status = Status(feed=feed.name, mode=mode.name, stages=mode.stages, at=time.time())
        database, epoch = None, None
        with ExitStack() as stack:
            with self._finding(status):
                if database := mode.open_existing():
                    epoch = epochs.latest(stack.enter_context(database), feed.name)
                    pauses = life.Pauses.read(database, feed.name)
                    removal = pauses.removed_at_some_time and life.removal(database, feed.name)
                    if removal:
                        status.removed = Halt(None, removal.at, removal.by, removal.reason)
                        return status
                    if epoch and moves.seal_of(database, epoch):
                        status.findings.append(self._left(epoch))
                        return status
                    stored = findings.standing(database, feed.name)
                    status.findings += [verdicts.with_path(one, feed.path) for one in stored]
                if database and epoch:
                    self._read_ledger(status, database, epoch, pauses)
                else:
                    cause = "it has not run, or STREAMS_HOME or STREAMS_KAFKA differs from its run"
                    if mode.connections.kafka:
                        cause += ". If it ran in embedded mode, run `streams feed move` first"
                    step = verdicts.command("run", feed)
                    message = "the ledger does not know this feed"
                    status.findings.append(Finding("never_run", message, cause, step))
            self._read_servers(status, database, epoch)
            if epoch and database:
                with suppress(StreamsError):
                    add_sinks(status, feed, database, epoch)
                    self._excuse_replays(status, database, epoch)
                    status.findings += of_history(database, feed, epoch, status)
        watched = self._compare(status.groups)
        usual = status.polls.usual_seconds if status.polls else 0
        status.findings += verdicts.of_polls(feed, status, self._listed(status))
        failing = {finding.group for finding in status.findings if finding.code == "sink_failing"}
        for group in (group for group in status.groups if group.name not in failing):
            status.findings += verdicts.of_group(feed, group, watched[group.name], usual)
        return status

    def _left(self, epoch: Epoch) -> Finding:
        cause, step = moves.left(epoch.feed, epoch.number), verdicts.command("feed move", self.feed)
        return Finding("wrong_settings", "the stages cannot run like this", cause, step)

    @contextmanager
    def _finding(self, status: Status) -> Iterator[None]:
        try:
            yield
        except StreamsError as error:
            step = verdicts.command("check", self.feed)
            finding = Finding("wrong_settings", "the stages cannot run like this", str(error), step)
            if isinstance(error, Unavailable):
                finding = replace(finding, code="server_down", message="a server does not answer")
            status.findings.append(finding)

    def _read_ledger(
        self, status: Status, database: Database, epoch: Epoch, state: life.Pauses
    ) -> None:
        status.pauses = [
            Halt(scope or None, said.at, said.by, said.reason, number)
            for number, scope, said in state.standing
        ]
        polls = ledger_facts.read_polls(database, self.feed, epoch, status.at)
        if state.standing or state.resumed_at:
            polls = replace(polls, scopes=[_with_pauses(scope, state) for scope in polls.scopes])
        if verdicts.stale_scopes(self.feed, polls, status.at):
            polls = replace(polls, scopes=self._with_leases(database, polls.scopes))
        status.polls, status.next_poll_at = polls, verdicts.next_poll(self.feed, polls, status.at)
        last = findings.last_audits(database, self.feed.name)
        status.audited_at = {name: audit.at for name, audit in last.items() if audit.at}
        status.findings += stale_head(self.feed, last, polls.epoch_began_at, status.at)
        epoch.check(self.feed)

    def _with_leases(self, database: Database, scopes: list[Scope]) -> list[Scope]:
        latest = sorted((scope for scope in scopes if scope.open), key=lambda s: -s.began_at)
        names = (scope.name for scope in latest[:_LEASES_ASKED_MAX])
        held = {name for name in names if database.is_leased(lease_name(self.feed, name))}
        return [replace(s, being_read=True) if s.name in held else s for s in scopes]

    def _read_servers(self, status: Status, database: Database | None, epoch: Epoch | None) -> None:
        failed = set()
        for server, check in self._mode.server_checks(self.feed, epoch).items():
            failed.add(server)
            with self._finding(status):
                check()
                failed.remove(server)
        if "kafka" not in failed:
            with self._finding(status):
                if risks := self._mode.server_risks(self.feed):
                    message, step = "the topics could lose messages", "kafka-configs.sh --alter"
                    status.findings.append(
                        Finding("topics_at_risk", message, "; ".join(risks), step)
                    )
            with self._finding(status):
                self._lag = self._lag or self._mode.lag_watch(self.feed)
                status.groups = self._lag.read(database, epoch, verdicts.window(self.feed))

    def _excuse_replays(self, status: Status, database: Database, epoch: Epoch) -> None:
        """A replay that nobody runs must not hide for ever the deltas that came after it."""
        for lag in (lag for group in status.groups for lag in group.partitions):
            if lag.replay_to is not None:
                partition = epoch.partition_id(lag.partition)
                age = entries.age(database, partition, lag.replay_to + 1, status.at)
                lag.excused = age <= verdicts.wait_allowed(self.feed)

    def _listed(self, status: Status) -> set[str] | None:
        """List the feed's scopes, but only when one is stale, since that may ask a database."""
        if status.polls and verdicts.stale_scopes(self.feed, status.polls, status.at):
            with suppress(StreamsError), self._mode.open_database() as database:
                return set(ScopeList(self.feed, database).listed(Deadline.after(_LISTING_SECONDS)))
        return None

    def _compare(self, groups: list[Group]) -> dict[str, float]:
        """Fill in what takes two looks. Gives for how long we have watched each group."""
        now, watched, still_since = time.monotonic(), {}, {}
        memory = max(verdicts.window(self.feed), verdicts.wait_allowed(self.feed))
        self._progress = {
            group.name: self._progress.get(group.name, deque(maxlen=_LOOKS_KEPT))
            for group in groups
        }
        for group in groups:
            looks, done = self._progress[group.name], sum(lag.done for lag in group.partitions)
            if looks and done < looks[-1][1]:  # it was rewound
                looks.clear()
            looks.append((now, done))
            while len(looks) > 2 and now - looks[1][0] > memory:
                looks.popleft()
            watched[group.name] = seconds = now - looks[0][0]
            group.reading = (done - looks[0][1]) / seconds if seconds else None
            for lag in (lag for lag in group.partitions if lag.messages):
                reader = group.name, lag.topic, lag.partition
                was, since = self._still_since.get(reader, (lag.done, now))
                still_since[reader] = lag.done, since if was == lag.done else now
                lag.still_seconds = now - still_since[reader][1]
        self._still_since = still_since
        return watched


def _with_pauses(scope: Scope, state: life.Pauses) -> Scope:
    resumed_at = max(state.resumed_at.get(name, 0) for name in (life.ALL, scope.name))
    return replace(scope, paused=bool(state.pause_of(scope.name)), resumed_at=resumed_at)


class Watchers:
    """A `Watcher` for each feed that the folder has now, and a status for each broken file."""

    def __init__(self, folder: FeedFolder, mode: Mode) -> None:
        self._folder = folder
        self._mode = mode
        self._watchers: dict[str, Watcher] = {}

    def look(self, stop: threading.Event | None = None) -> list[Status]:
        """Look at every feed. With `stop`, watch those where messages wait for a while."""
        kept, mode = self._watchers, self._mode
        self._watchers = watchers = {
            name: kept[name] if name in kept and kept[name].feed == feed else Watcher(feed, mode)
            for name, feed in self._folder.feeds.items()
        }
        statuses = {one.feed: one for one in examine(list(watchers.values()), stop)}
        for file in self._folder.broken:
            self._add_broken(statuses, file)
        return list(statuses.values())

    def _add_broken(self, statuses: dict[str, Status], file: BrokenFile) -> None:
        """A service that has met the file knows its feed's name, and whether that still runs."""
        name, finding = _reported(self._mode, file) or (file.name, file.finding(""))
        mode = self._mode
        blank = Status(feed=name, mode=mode.name, stages=mode.stages, at=time.time())
        status = statuses.setdefault(name, blank)
        others = [one for one in status.findings if one.subject != finding.subject]
        status.findings = [verdicts.with_path(finding, file.path), *others]


def examine(watchers: list[Watcher], stop: threading.Event | None) -> list[Status]:
    """Look at each feed, and again wherever one look could raise a false alarm."""
    statuses: dict[Watcher, Status] = {}
    with ThreadPoolExecutor(_THREADS_MAX) as pool:

        def look(some: list[Watcher]) -> None:
            statuses.update(zip(some, _look_at_each(some, pool), strict=True))

        look(watchers)
        down = [one for one in watchers if _met_outage(statuses[one])]
        if len(down) < len(watchers):  # the servers do answer, so they may only have been late
            look(down)
        due = {
            one: status.at + seconds
            for one, status in statuses.items()
            if (seconds := one.seconds_to_second_look(status, for_rates=len(watchers) == 1))
        }
        if stop and due and not stop.wait(max(due.values()) - time.time()):
            undecided = list(due)
            for _ in Deadline.after(2 * verdicts.STILL_SECONDS_MIN, stop).tries(_SCAN_SECONDS):
                look(undecided)
                undecided = [one for one in undecided if one.is_undecided(statuses[one])]
                if not undecided:
                    break
    return list(statuses.values())


def _look_at_each(watchers: list[Watcher], pool: ThreadPoolExecutor) -> list[Status]:
    """Look at a few feeds at a time, and at more only while the servers keep those waiting.

    Each further thread costs a connection to the ledger, which takes longer than a look.
    """
    looks: list[Future[Status]] = []
    running: set[Future[Status]] = set()
    for watcher in watchers:
        while len(running) >= _THREADS_AT_FIRST:
            done, running = wait(running, _STALL_SECONDS, FIRST_COMPLETED)
            if not done:
                break
        looks.append(pool.submit(watcher.look))
        running.add(looks[-1])
    return [look.result() for look in looks]


def _met_outage(status: Status) -> bool:
    return any(finding.code == "server_down" for finding in status.findings)


def _reported(mode: Mode, file: BrokenFile) -> tuple[str, Finding] | None:
    with suppress(StreamsError), mode.open_database() as database:
        for name in [*findings.feeds_with(database, str(file.path)), file.name]:
            for finding in findings.standing(database, name, "feed_file_broken"):
                return name, replace(finding, cause=str(file.error))
    return None


def require_a_feed(folder: FeedFolder, mode: Mode) -> None:
    """Raise a broken file's error if there is nothing else to tell: no feed, and no service."""
    if not folder.feeds and not any(_reported(mode, file) for file in folder.broken):
        raise folder.broken[0].error


def rounds(
    folder: FeedFolder,
    mode: Mode,
    pause: float,
    stop: threading.Event,
    reload: threading.Event | None = None,
) -> Iterator[list[Status]]:
    """Look again and again. Setting `reload` has every file read, and the next look made, now."""
    watchers, reload = Watchers(folder, mode), reload or threading.Event()
    while not stop.is_set():
        yield watchers.look()
        deadline = Deadline.after(pause, stop)
        while not deadline.expired and not reload.is_set():
            deadline.sleep(_SCAN_SECONDS)
            folder.scan()
        if reload.is_set():
            reload.clear()
            folder.scan(at_once=True)
