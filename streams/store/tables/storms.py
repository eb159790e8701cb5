"""A storm's explanation, from a bounded sample of its ledger entries."""

from collections.abc import Iterator, Sequence

from streams.core.protocol.records import DeltaRecord, PartitionId, Report
from streams.core.protocol.storm import SAMPLE_DELTAS, Storm, explain, is_storm
from streams.core.protocol.summary import Summary
from streams.core.rows.policy import compiled_policy
from streams.store.db.database import Database
from streams.store.ledger import entries


def of_reports(database: Database, key: Sequence[str], reports: Sequence[Report]) -> Storm | None:
    """Without a storm, the database is not asked."""
    counts = Summary.of("", reports).counts
    if not is_storm(counts):
        return None
    policy = compiled_policy(max(reports, key=lambda report: report.polled_at).policy).policy
    return explain(counts, key, policy, _sample(database, reports))


def have_arrived(database: Database, reports: Sequence[Report]) -> bool:
    return all(entries.head(database, _place(report)).seq >= report.seq for report in reports)


def _place(report: Report) -> PartitionId:
    return PartitionId(report.feed, report.epoch, report.partition)


def _sample(database: Database, reports: Sequence[Report]) -> Iterator[DeltaRecord]:
    """Evenly spaced over each report's deltas. Its deletes come last, and are left out."""
    changed = [report for report in reports if report.counts.changed][:SAMPLE_DELTAS]
    total = sum(report.counts.changed for report in changed)
    for report in changed:
        counts = report.counts
        last, span = report.seq - counts.deleted, counts.new + counts.changed
        wanted = min(span, max(1, SAMPLE_DELTAS * span // total), SAMPLE_DELTAS)
        seqs = [last - turn * span // wanted for turn in range(wanted)]
        yield from entries.deltas_at(database, _place(report), sorted(seqs))
