"""A poll that reads a whole snapshot, and decides whether missing keys may be deleted."""

from contextlib import closing
from dataclasses import replace

import msgspec

from streams.core.errors import PollFailed, SettingsError
from streams.core.guard.deletes import forecast_of
from streams.core.guard.window import window_of
from streams.core.protocol.records import identity
from streams.core.rows.policy import CompiledPolicy
from streams.sources.formats.items import (
    CacheValidators,
    Contradiction,
    NoLineEnd,
    NotModified,
    PageEnd,
)
from streams.stages.poller.batcher import Batch
from streams.stages.poller.guard.breaker import Breaker
from streams.stages.poller.guard.compared_fields import ComparedFields
from streams.stages.poller.guard.origin import CHANGED, has_changed
from streams.stages.poller.guard.snapshot_guard import (
    Guard,
    drawn_sample,
    is_outdated,
    known_keys,
    review,
    rows_if_all_admitted,
)
from streams.stages.poller.guard.spool import Spool
from streams.stages.poller.poll import REASON_CHARS_MAX, Poll
from streams.stages.poller.snapshot_log import PollWriter
from streams.stages.poller.transform import transform_id


class SnapshotPoll(Poll):
    def _read(self, writer: PollWriter) -> str | None:
        memory, options = self._memory, self._options
        circumstances, origin = self._circumstances(), self._poller.origin
        if memory.origin is None:  # at once, since even a poll that dies brings rows in
            memory.origin = origin
            self._record.save(memory, settled=False)
        outdated = is_outdated(self._poller.database, memory)
        if outdated or has_changed(memory.origin, origin):
            memory.validators = {}
        if outdated:
            memory.last_finished = memory.candidate = None
        settled = review(self._poller.database, memory) and memory.validators_under == circumstances
        may_ask = settled and self._poller.source.conditional and not options.rewind
        validators = memory.validators if may_ask else {}
        unchanged = 0
        if validators and self._poller.source.compares_bytes:
            unchanged = rows_if_all_admitted(self._poller.database, memory)
            validators = validators if unchanged else {}
        memory.validators = {}
        window = window_of(self._begin)
        if memory.window != self._begin.window:  # a hash does not tell which keys have left it
            memory.baseline, memory.candidate = memory.baseline.with_sample(None), None
            memory.window = self._begin.window
        sample = memory.baseline.sample
        if (outdated or sample is None) and not (self._is_first or options.allow_deletes):
            sample = drawn_sample(self._feed.name, writer, window) or sample
            memory.baseline = memory.baseline.with_sample(sample)
        policy = CompiledPolicy(self._feed.policy)
        guard = Guard(memory, self._held, policy, paged=self._poller.source.paged, window=window)
        try:
            if self._feed.changes is None:
                validators = self._read_rows(writer, guard, validators)
            else:
                with closing(Breaker(self._feed.changes, self._begin, self._reading)) as breaker:
                    validators = self._read_rows(breaker.spool, guard, validators)
                    if self._is_held_back(writer, breaker):
                        return self._polled.reason
                    breaker.publish(writer)
        except (PollFailed, SettingsError):
            guard.fail()
            raise
        memory.validators, memory.validators_under = validators, circumstances
        if self._polled.outcome == "not_modified":
            self._polled.unchanged = unchanged
            return None
        if has_changed(memory.origin, origin):
            guard.note(Contradiction(CHANGED))
        memory.last_finished, memory.origin = self._polled.poll_id, origin
        self._reviews.settle("changes", None)
        return self._judge_deletes(writer, guard)

    def _is_held_back(self, writer: PollWriter, breaker: Breaker) -> bool:
        if not self._polled.rows:
            return False
        live_keys = known_keys(writer, window_of(self._begin))
        if held := breaker.judge(writer, live_keys, self._reviews.approved("changes")):
            self._reviews.settle("changes", held)
            self._polled.outcome, self._polled.reason = "held_back", held.reason[:REASON_CHARS_MAX]
            self._polled.rows = self._polled.invalid = 0
        return held is not None

    def _judge_deletes(self, writer: PollWriter, guard: Guard) -> str | None:
        """Send the approved keys, and have the guard judge the rest. List what it withholds."""
        census = guard.census
        for keys in self._reviews.approved_keys():
            writer.approve(keys)
            census.excuse(keys)
            self._withheld.account_for(keys)
        doubt = guard.judge(self._feed.deletes, allow_deletes=self._options.allow_deletes)
        reason = doubt.reason if doubt else None
        if census.lacks_known_keys:
            self._polled.reason = reason
        if not (doubt or self._options.allow_deletes):
            self._forecast = forecast_of(census, self._feed.deletes)
        known = census.known
        lacks_none = known.is_exact and not census.missing if known else self._is_first
        live_keys = known_keys(writer, window_of(self._begin))
        self._withheld.record(None if lacks_none else reason, live_keys)
        return reason

    def _read_rows(
        self, writer: PollWriter | Spool, guard: Guard, sent: dict[str, str]
    ) -> dict[str, str]:
        """Gives the validators for the next poll."""
        validators, retry, unended = {}, False, False
        overruled, feed = self._options.allow_deletes, self._feed
        expected = [] if overruled else self._memory.compared
        compared = ComparedFields(feed.policy.only, expected, feed.limits.row_bytes)
        items = self._poller.source.read(
            replace(self._reading, validators=sent, keeps_validators=True)
        )
        for event in self._batcher.from_source(items, compared.screen):
            if isinstance(event, Batch):
                if unended:
                    guard.watch_unended(event.rows, overruled=overruled)
                else:
                    guard.watch(event.rows)
                self._send(writer, event.rows)
                self._withheld.account_for(event.rows.keys)
                retry = retry or any(event.rows.stamps[i].kind != "held" for i in event.deferred)
            elif isinstance(event, PageEnd):
                guard.turn_page()
            elif isinstance(event, Contradiction):
                guard.note(event)
            elif isinstance(event, CacheValidators):
                validators = event.values
            elif isinstance(event, NotModified):
                self._polled.outcome, validators = "not_modified", sent
            unended = isinstance(event, NoLineEnd)
            self._reading.check()
        self._memory.compared = compared.known
        return {} if retry or guard.census.contradiction else validators

    def _circumstances(self) -> str:
        """What could make the same answer from the source give other deltas."""
        feed, validator = self._feed, self._poller.validator
        held = [*sorted(self._held), *sorted(self._kept_out.hashes)]
        settings = (feed.source, feed.documents, feed.limits.row_bytes, held)
        plain = msgspec.to_builtins(settings, enc_hook=float)
        if feed.transform or feed.window:
            plain = [plain, self._begin.window, transform_id(feed, self._begin.poll_id)]
        return identity(plain, self._begin.policy, validator and validator.digest)
