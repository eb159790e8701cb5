"""The breaker: under `[changes]`, a snapshot is compared with the known rows before it is sent."""

from collections.abc import Iterable

from streams.core.errors import PollFailed, Unavailable
from streams.core.guard.mass_change import ChangeLimits, ChangeTally
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import identity
from streams.core.protocol.storm import explain_held_back
from streams.core.rows.policy import compiled_policy
from streams.service.deadline import Deadline
from streams.sources.formats.items import ReadRequest
from streams.stages.poller.guard.spool import Spool
from streams.stages.poller.snapshot_log import PollWriter
from streams.store.tables.reviews import Review

DIFFER_SECONDS = 60
_EXAMPLES = 10


class Breaker:
    def __init__(self, limits: ChangeLimits, begin: Begin, reading: ReadRequest) -> None:
        self.spool = Spool()
        self._limits = limits
        self._begin = begin
        self._reading = reading

    def judge(
        self, writer: PollWriter, known_keys: Iterable[list[bytes]], approval: Review | None
    ) -> Review | None:
        """Return what is held back, or None if the spooled snapshot may be published."""
        tally, reading = ChangeTally(), self._reading
        patience = Deadline(reading.deadline, reading.stop).within(DIFFER_SECONDS)
        try:
            with writer.dry_run(lambda step: tally.add(step.deltas), patience) as dry:
                known = sum(map(len, known_keys))
                for rows in self.spool if known else ():
                    dry.send(rows)
                    reading.check()
        except Unavailable as error:
            raise PollFailed(
                f"[changes] could not be judged, so nothing was sent: {error}"
            ) from None
        approved = (approval.count, approval.fields) if approval else (0, {})
        return self._review(tally, known) if tally.exceeds(self._limits, known, *approved) else None

    def publish(self, writer: PollWriter) -> None:
        for rows in self.spool:
            writer.send(rows)
            self._reading.check()

    def close(self) -> None:
        self.spool.close()

    def _review(self, tally: ChangeTally, known: int) -> Review:
        begin, fields = self._begin, dict(tally.fields.most_common())
        start = (
            f"{tally.rows:,} of {known:,} known rows would change, and `max_fraction` under "
            f"[changes] is {self._limits.max_fraction}"
        )
        policy = compiled_policy(begin.policy).policy
        return Review(
            kind="changes",
            scope=begin.scope,
            id=identity(tally.rows, fields),
            count=tally.rows,
            reason=explain_held_back(start, tally.rows, policy, tally.sample),
            poll_id=begin.poll_id,
            polled_at=begin.polled_at,
            fields=fields,
            examples=[delta.key for delta in tally.sample[:_EXAMPLES]],
        )
