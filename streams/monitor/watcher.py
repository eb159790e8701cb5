"""Looks at one feed, again and again. A server that is down is a finding."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from streams.connections import Connections
from streams.core.errors import StreamsError, Unavailable
from streams.feed import Feed
from streams.ledger import epochs
from streams.ledger.database import Database
from streams.ledger.epochs import Epoch
from streams.ledger.existing import open_existing
from streams.monitor import ledger_facts, verdicts
from streams.monitor.facts import Finding, Group, Status
from streams.sources import list_scopes

if TYPE_CHECKING:
    from streams.kafka.topics import Admin
    from streams.monitor.kafka_facts import KafkaGroups

_SECOND_LOOK_SECONDS = 1.5
_LOOKS_KEPT = 600
_Place = tuple[str, str, int]
"""A group, a topic and a partition."""


class Watcher:
    """It writes nothing. Rates, and whether a group stands still, come from its earlier looks."""

    def __init__(self, feed: Feed, connections: Connections) -> None:
        self.feed = feed
        self._connections = connections
        self._kafka: tuple[Admin, KafkaGroups] | None = None
        self._progress: dict[str, deque[tuple[float, int]]] = {}
        self._still_since: dict[_Place, tuple[int, float]] = {}

    def examine(self, stop: threading.Event) -> Status:
        """One look if nothing waits. Otherwise more, to see how the groups move."""
        status = self.look()
        if not any(group.messages for group in status.groups):
            return status
        limit = min(verdicts.patience(self.feed), verdicts.window(self.feed))
        suspect = any(group.members and group.seconds > limit for group in status.groups)
        if stop.wait(verdicts.WATCH_SECONDS_MIN if suspect else _SECOND_LOOK_SECONDS):
            return status
        return self.look()

    def look(self) -> Status:
        feed, embedded = self.feed, self._connections.embedded
        status = Status(feed=feed.name, embedded=embedded, at=time.time())
        epoch = None
        with ExitStack() as stack:
            with self._finding(status):
                if database := open_existing(self._connections):
                    epoch = epochs.latest(stack.enter_context(database), feed.name)
                if database and epoch:
                    self._read_ledger(status, database, epoch)
                else:
                    cause = "it has not run, or STREAMS_HOME or STREAMS_KAFKA differs from its run"
                    step = verdicts.command("run", feed)
                    message = "the ledger does not know this feed"
                    status.findings.append(Finding("never_run", message, cause, step))
            if not embedded:
                self._read_servers(status, epoch)
            if epoch and database:
                with suppress(StreamsError):
                    self._excuse_replays(status, database, epoch)
        watched = self._compare(status.groups)
        usual = status.polls.usual_seconds if status.polls else 0
        status.findings += verdicts.of_polls(feed, status, self._listed(status))
        for group in status.groups:
            status.findings += verdicts.of_group(feed, group, watched[group.name], usual)
        return status

    @contextmanager
    def _finding(self, status: Status) -> Iterator[None]:
        check = verdicts.command("check", self.feed)
        try:
            yield
        except Unavailable as error:
            message = "a server does not answer"
            status.findings.append(Finding("server_down", message, str(error), check))
        except StreamsError as error:
            message = "the stages cannot run like this"
            status.findings.append(Finding("wrong_settings", message, str(error), check))

    def _read_ledger(self, status: Status, database: Database, epoch: Epoch) -> None:
        status.polls = ledger_facts.read_polls(database, self.feed, epoch, status.at)
        if status.embedded:
            window = verdicts.window(self.feed)
            status.groups = ledger_facts.read_subscribers(database, epoch, status.at, window)
        epoch.check(self.feed)

    def _read_servers(self, status: Status, epoch: Epoch | None) -> None:
        from streams.kafka.cluster import Cluster
        from streams.kafka.topics import KINDS, Admin
        from streams.monitor.kafka_facts import KafkaGroups
        from streams.state.redis import RedisServer

        with self._finding(status), closing(RedisServer(self._connections.redis_url)) as redis:
            redis.check()
        with self._finding(status):
            if self._kafka is None:
                admin = Admin(Cluster(self._connections))
                self._kafka = admin, KafkaGroups(admin, self.feed.name)
            admin, groups = self._kafka
            topics = admin.describe(self.feed.name)
            found = {kind: (topic.id, topic.partitions) for kind, topic in topics.items()}
            if epoch and found != {k: (v, epoch.partitions) for k, v in epoch.topic_ids.items()}:
                raise StreamsError(
                    f"the topics are not those of epoch {epoch.number}: check STREAMS_KAFKA, or "
                    f"run `{verdicts.command('epoch new', self.feed)}`"
                )
            if len(topics) == len(KINDS):
                number = epoch.number if epoch else None
                status.groups = groups.read(topics, number, verdicts.window(self.feed))

    def _excuse_replays(self, status: Status, database: Database, epoch: Epoch) -> None:
        """A replay that nobody runs must not hide for ever the deltas that came after it."""
        for lag in (lag for group in status.groups for lag in group.partitions):
            if lag.replay_to is not None:
                place = epoch.place(lag.partition)
                age = ledger_facts.entry_age(database, place, lag.replay_to + 1, status.at)
                lag.excused = age <= verdicts.patience(self.feed)

    def _listed(self, status: Status) -> set[str] | None:
        """Listing may ask a database, so it is done only when some scope is stale."""
        if status.polls and verdicts.stale_scopes(self.feed, status.polls, status.at):
            with suppress(StreamsError):
                return set(list_scopes(self.feed))
        return None

    def _compare(self, groups: list[Group]) -> dict[str, float]:
        """Fill in what takes two looks. Gives for how long we have watched each group."""
        now, watched, still_since = time.monotonic(), {}, {}
        memory = max(verdicts.window(self.feed), verdicts.patience(self.feed))
        self._progress = {
            group.name: self._progress.get(group.name, deque(maxlen=_LOOKS_KEPT))
            for group in groups
        }
        for group in groups:
            looks, done = self._progress[group.name], sum(x.done for x in group.partitions)
            if looks and done < looks[-1][1]:  # it was rewound
                looks.clear()
            looks.append((now, done))
            while len(looks) > 2 and now - looks[1][0] > memory:
                looks.popleft()
            watched[group.name] = seconds = now - looks[0][0]
            group.reading = (done - looks[0][1]) / seconds if seconds else None
            for lag in (lag for lag in group.partitions if lag.messages):
                place = group.name, lag.topic, lag.partition
                was, since = self._still_since.get(place, (lag.done, now))
                still_since[place] = lag.done, since if was == lag.done else now
                lag.still_seconds = now - still_since[place][1]
        self._still_since = still_since
        return watched
