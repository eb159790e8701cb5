"""Poll reports added up: over a poll's partitions, or over a feed's scopes."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from streams.core.protocol.records import COMPLETE, Counts, Outcome, Report
from streams.core.protocol.storm import Storm

_WORST_FIRST: tuple[Outcome, ...] = (
    "failed",
    "expired",
    "incomplete",
    "superseded",
    "held_back",
    "lost",
)


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    polls: int
    outcome: Outcome
    """The worst among the polls."""
    counts: Counts
    reasons: list[str]
    """Why polls did not finish, or deletes were withheld."""
    cause: str | None = None
    """The reason of the first poll with that outcome, unless it is a good one."""
    storm: Storm | None = None

    @classmethod
    def of(cls, feed: str, reports: Sequence[Report]) -> "Summary":
        columns = zip(*(msgspec.structs.astuple(report.counts) for report in reports), strict=True)
        totals = dict(zip(Counts.__struct_fields__, map(sum, columns), strict=False))
        outcomes = {report.outcome for report in reports}
        usual: Outcome = "not_modified" if outcomes == {"not_modified"} else "finished"
        outcome = next((outcome for outcome in _WORST_FIRST if outcome in outcomes), usual)
        reasons = {
            f"{report.scope}: {report.reason}" if report.scope else report.reason: report.outcome
            for report in reports
            if report.reason
        }
        causes = (reason for reason, given_by in reasons.items() if given_by == outcome != usual)
        return cls(
            feed=feed,
            polls=len({report.poll_id for report in reports if report.outcome != "lost"}),
            outcome=outcome,
            counts=Counts(**totals),
            reasons=list(reasons),
            cause=next(causes, None),
        )

    @property
    def complete(self) -> bool:
        return self.outcome in COMPLETE

    @property
    def deletes_withheld(self) -> bool:
        return self.counts.missing > 0

    @property
    def deltas(self) -> int:
        return self.counts.new + self.counts.changed + self.counts.deleted

    @property
    def needs_attention(self) -> bool:
        counts = self.counts
        return not self.complete or bool(counts.missing or counts.quarantined or counts.conflicts)

    def as_json(self) -> dict[str, Any]:
        return {
            "feed": self.feed,
            "outcome": self.outcome,
            "polls": self.polls,
            "rows": self.counts.rows,
            **msgspec.structs.asdict(self.counts),
            "deletes_withheld": self.deletes_withheld,
            "reasons": self.reasons,
            "storm": msgspec.to_builtins(self.storm),
        }


def is_whole(reports: Sequence[Report]) -> bool:
    """Whether these are all the reports of one poll."""
    return bool(reports) and len(reports) >= reports[0].partitions


def by_poll(reports: Iterable[Report]) -> dict[str, list[Report]]:
    grouped: dict[str, list[Report]] = {}
    for report in reports:
        grouped.setdefault(report.poll_id, []).append(report)
    return grouped
