"""A poll that reads a whole snapshot, and lets the guard decide what may come of it."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import msgspec

from streams.core.errors import PollFailed, SettingsError, Unavailable
from streams.core.guard import rules
from streams.core.guard.deletes import UNFORESEEN, Sample, forecast_of, is_start_of
from streams.core.guard.rules import Verdict
from streams.core.guard.window import window_of
from streams.core.protocol.messages import Rows
from streams.core.protocol.records import COMPLETE, identity
from streams.core.protocol.summary import Summary, is_whole
from streams.core.rows.policy import CompiledPolicy
from streams.feed.source_settings import is_partial
from streams.service.log import log
from streams.sources.formats.items import CacheValidators, Contradiction, NoLineEnd, NotModified
from streams.stages.poller.batcher import Batch
from streams.stages.poller.guard.breaker import Breaker, Event
from streams.stages.poller.guard.delete_guard import CUT_RULE, DeleteGuard, has_changed, known_keys
from streams.stages.poller.poll import Poll
from streams.stages.poller.snapshot_log import PollWriter
from streams.stages.poller.transform import transform_id
from streams.store.db.database import Database
from streams.store.ledger import polls
from streams.store.tables.reviews import CHUNK_KEYS, Approved, Review
from streams.store.tables.scopes import Memory


class SnapshotPoll(Poll):
    def _read(self, writer: PollWriter) -> str | None:
        feed, memory, options, source = self._feed, self._memory, self._options, self._poller.source
        circumstances = self._circumstances()
        validators, unchanged = self._recall(writer, circumstances)
        guard = DeleteGuard(
            memory,
            CompiledPolicy(feed.policy),
            feed.deletes,
            scope=self._begin.scope,
            held=self._held,
            window=window_of(self._begin),
            paged=source.paged,
        )
        guard.facts.has_other_source = has_changed(memory.origin, self._poller.origin)
        guard.is_partial = is_partial(feed.source)
        judges = not options.allow_deletes
        columns = self._column_watch(writer, expects=judges and not options.at)
        breaker = Breaker(
            feed,
            self._begin,
            self._reading,
            writer,
            columns,
            guard,
            is_overruled=not judges,
            is_one_piece=source.conditional and not source.paged,
        )
        with closing(guard), closing(breaker):
            try:
                validators = self._read_rows(writer, guard, breaker, validators)
                if self._polled.outcome == "not_modified":
                    memory.validators, self._polled.unchanged = validators, unchanged
                    self._reviews.settle(deletes=None, changes=None)
                    return None
                self._read_again_if_needed(writer, guard, breaker)
                approved = self._reviews.approved("changes")
                if self._is_held_back(breaker.judge(approved or Approved())):
                    guard.break_off(sent_some=breaker.has_passed_rows, sent_all=False)
                    return self._polled.reason
                self._send_all(writer, breaker.release())
            except (PollFailed, SettingsError):
                is_sound = not breaker.has_doubt
                self._send_all(writer, breaker.release() if is_sound else ())
                guard.break_off(sent_some=breaker.has_passed_rows, sent_all=is_sound)
                raise
            writer.flush()  # their deltas need not wait for the deletes to be judged
            reason = self._judge_deletes(writer, guard, approved if breaker.used_approval else None)
        memory.validators, memory.validators_under = validators, circumstances
        memory.last_finished, memory.origin = self._polled.poll_id, self._poller.origin
        memory.version = None if options.at else guard.version
        lacks_rows = guard.is_partial or (reason and guard.census.missing)
        self._accept_columns(columns, is_whole=breaker.used_approval or not lacks_rows)
        return reason

    def _recall(self, writer: PollWriter, circumstances: str) -> tuple[dict[str, str], int]:
        """Bring the memory up to date. Returns the validators to send, and the rows they mean."""
        memory, options, poller = self._memory, self._options, self._poller
        if memory.origin is None:  # at once, since even a poll that dies brings rows in
            memory.origin = poller.origin
            self._record.save(memory, settled=False)
        outdated = _is_outdated(poller.database, memory)
        if outdated:
            memory.forget_last_poll()
        if has_changed(memory.origin, poller.origin) or options.at:
            memory.validators, memory.version = {}, None
        settled = _is_settled(poller.database, memory) and memory.validators_under == circumstances
        may_ask = settled and poller.source.conditional and not options.rewind
        validators, memory.validators = memory.validators if may_ask else {}, {}
        unchanged = 0
        if validators and poller.source.compares_bytes:
            unchanged = _rows_if_all_admitted(poller.database, memory)
            validators = validators if unchanged else {}
        if memory.window != self._begin.window:  # a hash does not tell which keys have left it
            memory.baseline, memory.candidate = memory.baseline.with_sample(None), None
            memory.window = self._begin.window
        sample = memory.baseline.sample
        if (outdated or sample is None) and not (self._is_first or options.allow_deletes):
            memory.baseline = memory.baseline.with_sample(self._drawn_sample(writer) or sample)
        return validators, unchanged

    def _drawn_sample(self, writer: PollWriter) -> Sample | None:
        sample = Sample()
        try:
            sample.add_keys(known_keys(writer, window_of(self._begin)))
        except Unavailable as error:
            log.warning("sample.not_drawn", feed=self._feed.name, reason=str(error))
            return None
        return sample

    def _read_rows(
        self, writer: PollWriter, guard: DeleteGuard, breaker: Breaker, sent: dict[str, str]
    ) -> dict[str, str]:
        """Read the source once. Returns the validators for the next poll."""
        validators, retry, unended = {}, False, False
        items = self._poller.source.read(
            replace(self._reading, validators=sent, keeps_validators=True)
        )
        for event in self._batcher.from_source(items):
            if isinstance(event, Batch):
                if unended:
                    overruled, is_cut = self._options.allow_deletes, partial(self._is_cut, writer)
                    guard.watch_unended(event.rows, overruled=overruled, is_cut_short=is_cut)
                else:
                    guard.watch(event.rows)
                self._send_all(writer, breaker.pass_on(event) if event.rows.keys else ())
                retry = retry or any(event.rows.stamps[i].kind != "held" for i in event.deferred)
            elif isinstance(event, CacheValidators):
                validators = event.values
            elif isinstance(event, NotModified):
                self._polled.outcome, validators = "not_modified", sent
            else:
                guard.note(event)
                breaker.watch.note(event)
            unended = isinstance(event, NoLineEnd)
            self._reading.check()
        is_sound = not (retry or guard.facts.contradiction or guard.pages.has_repeat)
        guard.end_read()
        return validators if is_sound else {}

    def _is_cut(self, writer: PollWriter, rows: Rows) -> bool | None:
        """Say whether a row is only the start of the known one, if the differ can be asked."""
        deltas = self._deltas_of(writer, rows)
        return None if deltas is None else any(is_start_of(d.after, d.before) for d in deltas)

    def _read_again_if_needed(
        self, writer: PollWriter, guard: DeleteGuard, breaker: Breaker
    ) -> None:
        """Before a read of several moments deletes keys, send the rows that it passed over."""
        if not guard.is_inconsistent or guard.is_partial or self._is_first:
            return
        may_be_lifted = self._options.allow_deletes or self._feed.deletes.confirm_after
        if guard.verdict() and not (may_be_lifted or self._reviews.has_approval()):
            return
        if not self._may_lack_keys(writer, guard):
            return
        seen = guard.seen.hashes()
        try:
            for event in self._batcher.from_source(self._poller.source.read(self._reading)):
                if isinstance(event, Batch):
                    keys = enumerate(event.rows.keys)
                    rows = event.rows.only(
                        [at for at, key in keys if key and hash(key) not in seen]
                    )
                    seen.update(map(hash, rows.keys))
                    guard.count(rows)
                    self._send_all(writer, breaker.pass_on(Batch(rows, {})) if rows.keys else ())
                elif isinstance(event, Contradiction) and event.mark is None:
                    guard.note(event)
                self._reading.check()
        except PollFailed as error:
            self._reading.check()
            guard.note(Contradiction(f"a second read, to confirm the deletes, failed: {error}"))

    def _may_lack_keys(self, writer: PollWriter, guard: DeleteGuard) -> bool:
        known = guard.census.known
        if guard.census.missing or (known and known.is_exact):
            return bool(guard.census.missing)
        try:
            return bool(guard.difference(writer).missing)
        except Unavailable:
            return True

    def _judge_deletes(
        self, writer: PollWriter, guard: DeleteGuard, released: Approved | None
    ) -> str | None:
        """Send the approved keys, and have the rules judge the rest. List what they withhold."""
        self._is_partial = guard.is_partial
        approvals = [one for one in (self._reviews.approved("deletes"), released) if one]
        excused = sorted(set(chain.from_iterable(one.keys for one in approvals)))
        guard.facts.uses_approval = bool(approvals)
        doubt = None
        if not (self._options.allow_deletes or guard.is_partial):
            doubt = guard.verdict(excused)
            if not approvals:
                doubt, excused = self._with_cut_settled(guard, doubt)
        for start in range(0, len(excused), CHUNK_KEYS):
            writer.approve(excused[start : start + CHUNK_KEYS])
        doubt, census = guard.conclude(doubt, excused), guard.census
        if not (doubt or self._options.allow_deletes):
            self._forecast = forecast_of(census, self._feed.deletes)
        if doubt and census.missing:
            self._polled.reason = doubt.reason
        lacks_none = (
            census.known.is_exact and not census.missing if census.known else self._is_first
        )
        withheld = self._listed(writer, guard, doubt, excused) if doubt and not lacks_none else None
        self._reviews.settle(deletes=withheld, changes=None)
        return doubt and doubt.reason

    def _with_cut_settled(
        self, guard: DeleteGuard, doubt: Verdict | None
    ) -> tuple[Verdict | None, list[bytes]]:
        """Judge the keys that a cut may have taken from the last file. Returns those to delete."""
        if not (waiting := self._reviews.waiting_keys(CUT_RULE)):
            return doubt, []
        seen, last = guard.seen.hashes(), self._memory.version
        lacked = [key for key in waiting if hash(key) not in seen]
        if len(lacked) == len(waiting) and not (last and last.sha256 == guard.version.sha256):
            rest = guard.verdict(waiting)
            return (rest, waiting) if rest is None or rest.rule == CUT_RULE else (doubt or rest, [])
        guard.facts.lacks_ending = len(lacked) > self._feed.deletes.min_count
        return doubt or rules.first_verdict(rules.WITHHOLD, guard.facts), []

    def _listed(
        self, writer: PollWriter, guard: DeleteGuard, doubt: Verdict, excused: list[bytes]
    ) -> Review | None:
        """Store the keys whose deletes are withheld, for `streams deletes list`."""
        guard.seen.add(excused)
        try:
            keys = guard.difference(writer).missing
        except Unavailable as error:
            log.warning("deletes.not_listed", feed=self._feed.name, reason=str(error))
            return None
        review = Review.of(self._begin, "deletes", doubt, keys, count=len(keys))
        self._reviews.store(review, keys)
        return review if keys else None

    def _send_all(self, writer: PollWriter, events: Iterable[Event]) -> None:
        """Send batches that have waited. A last row without a line end joins the one before it."""
        rows, is_joined = Rows(self._begin.poll_id, [], []), False
        for following in (event.rows for event in events if isinstance(event, Batch)):
            if is_joined := len(following.keys) == 1 < len(rows.keys) and not is_joined:
                rows.extend(following)
            else:
                self._send(writer, rows)
                rows = following
        self._send(writer, rows)

    def _circumstances(self) -> str:
        """Hash what could make the same answer from the source give other deltas."""
        feed, validator = self._feed, self._poller.validator
        held = [*sorted(self._held), *sorted(self._kept_out.hashes)]
        settings = (feed.source, feed.documents, feed.limits.row_bytes, held)
        plain = msgspec.to_builtins(settings, enc_hook=float)
        if feed.transform or feed.window:
            plain = [plain, self._begin.window, transform_id(feed, self._begin.poll_id)]
        return identity(plain, self._begin.policy, validator and validator.digest)


def _is_outdated(database: Database, memory: Memory) -> bool:
    """Say whether the reports show that the state is not the one that the poller remembers.

    Either the last poll's deletes were not made, or the ledger was restored and has since learned
    of a later poll.
    """
    reports = polls.of_polls(database, [memory.last_finished] if memory.last_finished else [])
    if any(report.outcome not in COMPLETE or report.reason == UNFORESEEN for report in reports):
        return True
    return any(polls.has_later(database, report) for report in reports)


def _is_settled(database: Database, memory: Memory) -> bool:
    """Say whether the last finished poll left nothing pending. If so, it becomes the baseline."""
    if not memory.last_finished or not (memory.candidate or memory.validators):
        return False
    reports = polls.of_polls(database, [memory.last_finished])
    summary = Summary.of("", reports)
    if not is_whole(reports) or not summary.complete or summary.deletes_withheld:
        return False
    if memory.candidate:
        memory.baseline, memory.candidate = memory.candidate, None
    return True


def _rows_if_all_admitted(database: Database, memory: Memory) -> int:
    """Count the last finished poll's rows, or give 0 if any of them would be reported again."""
    counts = Summary.of("", polls.of_polls(database, [memory.last_finished or ""])).counts
    aside = counts.duplicates + counts.quarantined + counts.held + counts.deletes_held
    return 0 if aside else counts.rows
