"""The stages put together, in either mode: for one poll, or as services."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace as amended
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from msgspec.structs import replace

from streams.connections import Connections
from streams.core.errors import SettingsError
from streams.core.instants import stamp
from streams.core.summary import Summary
from streams.feed import Feed
from streams.ledger import open_database, polls, quarantine, storms
from streams.sources import Source, list_scopes, open_source
from streams.stages.embedded import EmbeddedOutlet, ensure_epoch
from streams.stages.outlet import Outlet
from streams.stages.poller import Orders, Poller
from streams.stages.reporting import listening, log_storm
from streams.stages.schedule import Schedule, poll_once, require_schedule
from streams.stages.service import Crew, Outage
from streams.stages.storm_watch import StormWatch

Stage = Literal["poller", "differ", "ledger writer"]
STAGES: tuple[Stage, ...] = ("poller", "differ", "ledger writer")
_QUARANTINE_REASONS_MAX = 5


@contextmanager
def open_poller(
    feed: Feed, connections: Connections, stop: threading.Event, source: Source | None = None
) -> Iterator[Poller]:
    """A poller, with the feed's tables and topics created if they are missing."""
    with ExitStack() as stack:
        source = stack.enter_context(closing(source or open_source(feed)))
        database = stack.enter_context(open_database(connections, create=True))
        outlet: Outlet
        if connections.embedded:
            epoch, outlet = ensure_epoch(database, feed), EmbeddedOutlet(database)
        else:
            from streams.stages.kafka_outlet import open_outlet

            outlet = kafka = open_outlet(feed, database, connections)
            epoch = kafka.topology.epoch
        stack.callback(outlet.close)
        yield Poller(feed, source, epoch, database, outlet, stop)


def run_once(
    feed: Feed,
    connections: Connections,
    orders: Orders,
    stop: threading.Event,
    *,
    source: Source | None = None,
    scopes: list[str] | None = None,
) -> Summary:
    """One poll of each scope, through to the ledger. `source` and `scopes` replace the feed's."""
    began_at = stamp(datetime.now(UTC))
    scopes = list_scopes(feed) if scopes is None else scopes
    with open_poller(feed, connections, stop, source) as poller:
        if connections.embedded:
            polled = poll_once(poller, scopes, orders)
        else:
            from streams.stages.through_kafka import poll_through

            polled = poll_through(poller, connections, scopes, orders)
        reports = polls.of_polls(poller.database, [poll.poll_id for poll in polled])
        reports += polls.losses_since(poller.database, poller.epoch, began_at)
        summary = Summary.of(feed.name, reports)
        troubled = {r.poll_id for r in reports if r.counts.quarantined or r.counts.conflicts}
        examples = [
            f"quarantined{f' (line {record.line})' if record.line else ''}: {record.reason}"
            for poll_id in sorted(troubled)[:_QUARANTINE_REASONS_MAX]
            for record in quarantine.of_poll(poller.database, poll_id, _QUARANTINE_REASONS_MAX)
        ]
        storm = storms.of_reports(poller.database, feed.key, reports)
    if storm:
        log_storm(feed.name, storm)
    distinct = list(dict.fromkeys(examples))[:_QUARANTINE_REASONS_MAX]
    return replace(summary, reasons=summary.reasons + distinct, storm=storm)


def serve(
    feeds: Sequence[Feed],
    stages: Collection[Stage],
    connections: Connections,
    orders: Orders,
    stop: threading.Event,
    *,
    rebuild: bool = False,
    on_stage: Callable[[Outage], None] = lambda _: None,
    on_rows: Callable[[str, int], None] | None = None,
) -> None:
    """Run some stages of each feed until `stop` is set. An embedded poller is all three.

    `on_stage` is given each stage's `Outage`; `on_rows`, a feed's name and each batch's size.
    """
    if connections.embedded and "poller" not in stages:
        raise SettingsError(
            "this stage runs alone only with a broker: set STREAMS_KAFKA, or use `streams run`"
        )
    for feed in feeds if "poller" in stages else []:
        require_schedule(feed)
    storm_watch = StormWatch(feeds, connections, stop)
    with listening(storm_watch.note), Crew(stop) as crew:
        crew.start("the storm watch", storm_watch.run)
        for feed in feeds:
            if "poller" in stages:
                on_stage(outage := Outage(feed.name, "poller", stop))
                its = amended(orders, progress=partial(on_rows, feed.name)) if on_rows else orders
                work = partial(_poll, feed, connections, its, outage, stop)
                crew.start(f"{feed.name} poller", work)
            if "differ" in stages and not connections.embedded:
                from streams.stages.differ import DifferStage

                differ = DifferStage(feed, connections, stop)
                on_stage(differ.outage)
                if rebuild:
                    differ.erase_state()
                crew.start(f"{feed.name} differ", differ.run)
            if "ledger writer" in stages and not connections.embedded:
                from streams.stages.ledger_writer import LedgerWriter

                writer = LedgerWriter(feed, connections, stop)
                on_stage(writer.outage)
                crew.start(f"{feed.name} ledger writer", writer.run)
        while not stop.wait(0.5):
            pass  # in short waits, so that signals are heard on every platform


def _poll(
    feed: Feed, connections: Connections, orders: Orders, outage: Outage, stop: threading.Event
) -> None:
    schedule = Schedule(feed, orders, outage, stop)

    def session() -> None:
        with open_poller(feed, connections, stop) as poller:
            outage.started = True
            schedule.run(poller)

    outage.outlast(session)
