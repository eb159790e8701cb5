"""The protocol of a sink. A new type is a settings table, a file, and a line in `registry`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.stages.poller.scope_list import ScopeList
from streams.store.db.database import Database
from streams.store.ledger import epochs, lineage, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import sink_states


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
    line, times = lineage.of(ledger, epoch), []
    for scope in ScopeList(context.feed, ledger).listed(context.deadline):
        lasts = (polls.last_finished(ledger, epoch.feed, one.number, scope) for one in line[::-1])
        if last := next(filter(None, lasts), None):
            reports = polls.of_polls(ledger, [last.poll_id]) if last.epoch == epoch.number else None
            if any(report.seq > position.seqs[report.partition] for report in reports or ()):
                return False
            times.append(last.polled_at if not reports or len(reports) >= last.partitions else "")
        elif line[0].number == 1 or polls.last_finished(
            ledger, epoch.feed, line[0].number - 1, scope
        ):  # else it had no rows to lose
            times.append("")
    if times and all(times) and max(times) >= since:
        return True
    if sink_states.has_work(ledger, epoch, position):
        return False
    raise NotYet("its target keeps the earlier rows until every scope has had a complete poll")
