"""The protocol of a sink. A new type is a settings table, a file, and a line in `_SINKS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pkgutil import resolve_name

from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.stages.poller.scope_list import ScopeList
from streams.store.db.database import Database
from streams.store.ledger import epochs, lineage, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import sink_states

# By the `type` under [[sink]]. Each class takes its table in feed/sink_settings.py, and a context.
_SINKS = {
    "sql": "sql.sink:SqlSink",
    "webhook": "webhook:WebhookSink",
    "files": "files:FilesSink",
    "kafka": "kafka:KafkaSink",
}


class Refused(StreamsError):
    """The target works, but will not take one of these deltas. The message holds no row's content.

    It is `final` if the same delta cannot fare better on another try. With `may_be_outage`, the
    same answer could come from a target that is broken.
    """

    def __init__(self, message: str, *, final: bool = True, may_be_outage: bool = False) -> None:
        super().__init__(message)
        self.final = final
        self.may_be_outage = may_be_outage


class AskedToWait(Unavailable):
    """The target has said when to come back."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class NotYet(Unavailable):
    """The sink must wait for the feed, as for its first poll or the end of a move."""


@dataclass(frozen=True)
class SinkContext:
    feed: Feed
    mode: Mode
    deadline: Deadline
    """It expires when the sink must stop."""


class Sink(ABC):
    """Takes a feed's deltas to one target. Its constructor checks settings, and connects nowhere.

    The runner calls `open`, then `deliver` while there is work, then `close`, again and again.
    """

    batch_deltas = 5000
    batch_chars = 16 << 20
    concurrency = 1
    """How many calls of `deliver` may be under way at once, each in a thread."""
    needs_every_delta = True
    """If not, a target that starts from nothing is given only the current rows."""

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        """Connect, and return where to go on: `noted`, unless the target knows better."""
        return noted

    def wait_turn(self) -> None:  # noqa: B027
        """Wait until the target may be sent something."""

    @abstractmethod
    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        """Make deltas of one partition durable, or raise. There may be none: `position` moves."""

    def caught_up(self, position: SinkPosition) -> None:  # noqa: B027
        """Finish a load: all that the ledger had a moment ago was delivered."""

    def looks_whole(self) -> bool:
        """Check cheaply, while the sink is closed, that its target has lost nothing."""
        return True

    def check(self) -> str:
        """Say, for `streams check`, what is known of the target. It changes nothing."""
        return "its settings and secrets are in order; its target was not tried"

    def compare(self, ledger: Database) -> list[tuple[bytes, str]]:
        """List each key that the target has wrong, and how, for `streams reconcile`."""
        return []

    @abstractmethod
    def close(self) -> None:
        """Give up connections and locks. It never raises."""


def require_every_row(
    context: SinkContext, ledger: Database, epoch: Epoch, position: SinkPosition, since: str = ""
) -> bool:
    """Say whether a load is complete, so that it may replace what a target had before.

    It is when each scope has had a complete poll, one of them at `since` or later. It returns
    False if more is there to deliver, and raises `NotYet` if there is not.
    """
    if epochs.latest(ledger, epoch.feed) != epoch:
        return False
    line = lineage.of(ledger, epoch)

    def is_delivered(scope: str, since: str) -> bool:
        """The first poll is tried too, since on a busy feed the last is never delivered yet."""
        for one in line:
            where = "feed = ? AND epoch = ? AND scope = ? AND outcome = 'finished'"
            for order in ("ASC", "DESC"):
                sql = f"{where} AND finished_at >= ? ORDER BY finished_at {order} LIMIT 1"
                for poll in polls.where(ledger, sql, one.feed, one.number, scope, since):
                    reports = polls.of_polls(ledger, [poll.poll_id])
                    if one != epoch or poll.partitions <= sum(
                        report.seq <= position.seqs[report.partition] for report in reports
                    ):
                        return True
        return False

    scopes = ScopeList(context.feed, ledger).listed(context.deadline)
    before = line[0].number - 1  # a scope that it never finished has no rows to lose
    needed = (s for s in scopes if not before or polls.last_finished(ledger, epoch.feed, before, s))
    if all(is_delivered(s, "") for s in needed) and any(is_delivered(s, since) for s in scopes):
        return True
    if sink_states.has_work(ledger, epoch, position):
        return False
    raise NotYet("its target keeps the earlier rows until every scope has had a complete poll")


def make_sink(settings: SinkSettings, context: SinkContext) -> Sink:
    """Make a sink, and check its settings. It connects nowhere yet."""
    settings.filter()
    name = _SINKS[str(settings.__struct_config__.tag)]
    sink: Sink = resolve_name(f"streams.delivery.sinks.{name}")(settings, context)
    return sink
