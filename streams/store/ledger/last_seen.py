"""When the source last listed a key. An unchanged row leaves no entry, so the reports tell."""

from collections.abc import Iterator

from streams.core.guard.window import KeyWindow
from streams.core.protocol.records import DeltaRecord, PartitionId, Report
from streams.core.rows.policy import compiled_policy
from streams.store.db.database import Database
from streams.store.ledger import holds, lineage, polls
from streams.store.ledger.epochs import Epoch

_PAGE_REPORTS = 100
_NO_END = 2**62


def last_seen(database: Database, epoch: Epoch, deltas: list[DeltaRecord]) -> str:
    """When the last poll began that provably listed a key, given its last two deltas or its one.

    A finished snapshot that missed no known key had it, unless it lay outside the window.
    """
    live, deletion = (deltas[0], deltas[-1]) if deltas[-1].op == "deleted" else (deltas[-1], None)
    if live.order is not None:  # a cursor poll lists only what is new
        return live.polled_at
    events = holds.events(database, live.feed, live.scope)
    ever_held = any(event.key_bytes == live.key_bytes for event in events)
    for its in reversed(lineage.of(database, epoch)):
        if not live.epoch <= its.number <= (deletion.epoch if deletion else epoch.number):
            continue
        is_first = its.number == live.epoch
        place = its.place(live.partition if is_first else lineage.partition_in(its, live))
        end = deletion.seq if deletion and deletion.epoch == its.number else _NO_END
        span = database, place, live.scope, live.seq if is_first else 0, end
        for newer, report in enumerate(_reports(*span, "finished")):
            doubtful = report.counts.missing or (ever_held and report.counts.deletes_held)
            if not doubtful and _covers(report, live):
                same = report if newer else next(_reports(*span, "not_modified"), report)
                return max(live.polled_at, report.polled_at, same.polled_at)
    return live.polled_at


def _reports(
    database: Database, place: PartitionId, scope: str, start: int, end: int, outcome: str
) -> Iterator[Report]:
    """Yield the reports whose `seq` is from `start` and below `end`, the latest first."""
    # The sums keep the planner on the index by scope and time.
    condition = f"""feed = ? AND epoch = ? AND partition + 0 = ? AND scope = ? AND outcome = ?
        AND seq + 0 >= ? AND seq + 0 < ? AND finished_at < ?
        ORDER BY finished_at DESC LIMIT {_PAGE_REPORTS}"""
    at, before = (*place.columns, scope, outcome, start, end), "9999"
    while page := polls.where(database, condition, *at, before):
        yield from page
        before = page[-1].finished_at


def _covers(report: Report, live: DeltaRecord) -> bool:
    if report.window is None:
        return True
    date_order = compiled_policy(report.policy).policy.date_order
    return KeyWindow(report.window, list(live.key), date_order).covers(live.key_bytes)
