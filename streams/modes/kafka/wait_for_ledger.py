"""One poll in Kafka mode, with a differ and a ledger writer that last as long as it does."""

import threading
import time
from functools import partial

from streams.core.errors import StreamsError, Unavailable
from streams.core.health import Stage
from streams.core.protocol.records import Report
from streams.core.protocol.summary import by_poll, is_whole
from streams.modes.kafka.snapshot_log import KafkaLog
from streams.modes.mode import Mode
from streams.modes.stage_process import LARGE_ROWS, SIZING_SECONDS, FeedSize, MovingStage
from streams.service.deadline import ThreadGroup
from streams.service.processes import cores
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.stages.poller.schedule import poll_once
from streams.store.ledger import entries, polls
from streams.store.state.redis_state import RedisServer
from streams.store.tables import quarantine
from streams.store.tables.scopes import ScopeRecord

STALL_SECONDS = 60
_STAGES: tuple[Stage, ...] = ("differ", "ledger writer")
_QUARANTINE_SECONDS = 5
_PAUSE_SECONDS, _PAUSE_SECONDS_MAX = 0.01, 0.25


def poll_to_ledger(
    mode: Mode, redis: RedisServer, poller: Poller, scopes: list[str], options: PollOptions
) -> list[Polled]:
    """Poll, and wait for the ledger. Both stages share their groups with any running services."""
    done, size = threading.Event(), FeedSize()
    stages = {stage: MovingStage(mode, stage, poller.feed, done, size) for stage in _STAGES}
    last = ScopeRecord(poller.database, poller.epoch, scopes[0]).read() if scopes else None
    if last and last.rows >= LARGE_ROWS:  # so the stages join their groups while the source is read
        size.add(last.rows)

    def run(stage: MovingStage) -> None:
        size.is_settled.wait(SIZING_SECONDS if cores() > 1 else 0)  # a move would cost a rebalance
        stage.run()

    with ThreadGroup(done) as threads:
        redis.check()
        if isinstance(poller.snapshot_log, KafkaLog):
            poller.snapshot_log.needs_differ = size.is_settled
        for name, stage in stages.items():
            threads.start(f"the {name}", partial(run, stage))
        try:
            polled = poll_once(poller, scopes, size.watching(options))
        finally:
            size.is_settled.set()
        arrival = _Arrival(poller, redis, [poll.poll_id for poll in polled])
        began = time.monotonic()
        while not done.is_set() and not arrival.is_complete():
            pause = min(_PAUSE_SECONDS + (time.monotonic() - began) / 100, _PAUSE_SECONDS_MAX)
            if poller.stop.wait(pause):
                raise StreamsError("stopped; the poll is on the topic, and will be handled later")
            if arrival.stalled_seconds() > STALL_SECONDS:
                causes = (stage.backoff.cause for stage in stages.values())
                cause = next(filter(None, causes), "see `streams status`")
                raise Unavailable(f"the poll has come no further for {STALL_SECONDS} s: {cause}")
    return polled


class _Arrival:
    """Whether some polls have reached the ledger: their reports, deltas and quarantined rows."""

    def __init__(self, poller: Poller, redis: RedisServer, poll_ids: list[str]) -> None:
        self._database = poller.database
        self._epoch = epoch = poller.epoch
        self._states = redis.states(epoch)
        self._unreported = set(poll_ids)
        self._seqs: dict[int, int] = {}
        self._quarantined: dict[str, int] = {}
        self._progress: object = None
        self._moved_at = self._looked_at = time.monotonic()

    def is_complete(self) -> bool:
        arrived = polls.of_polls(self._database, list(self._unreported))
        for poll_id, reports in by_poll(arrived).items():
            if is_whole(reports):
                self._expect(poll_id, reports)
        if self._unreported:
            return False
        self._seqs = {p: seq for p, seq in self._seqs.items() if self._head(p) < seq}
        self._quarantined = {
            poll_id: count
            for poll_id, count in self._quarantined.items()
            if quarantine.count_in(self._database, poll_id) < count
        }
        # The counts are in the reports; quarantine records only lend their reasons.
        return not self._seqs and (
            not self._quarantined or self.stalled_seconds() > _QUARANTINE_SECONDS
        )

    def stalled_seconds(self) -> float:
        now = time.monotonic()
        if now - self._looked_at > 1:
            self._looked_at = now
            heads = list(map(self._head, range(self._epoch.partitions)))
            progress = heads, [state.load() for state in self._states], len(self._unreported)
            if progress != self._progress:
                self._progress, self._moved_at = progress, now
        return now - self._moved_at

    def _expect(self, poll_id: str, reports: list[Report]) -> None:
        self._unreported.remove(poll_id)
        for report in reports:
            self._seqs[report.partition] = max(self._seqs.get(report.partition, 0), report.seq)
        if count := sum(report.counts.quarantined + report.counts.conflicts for report in reports):
            self._quarantined[poll_id] = min(count, quarantine.NEW_IN_A_POLL_MAX)

    def _head(self, partition: int) -> int:
        return entries.head(self._database, self._epoch.partition_id(partition)).seq
