"""The breaker: keeps a poll's rows back while a rule may hold the poll, and gathers its facts.

A sound poll's rows pass as they come. From the first batch that looks wrong they wait, and at the
end they are run through a differ that writes nothing, to learn exactly what they would publish.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from streams.core.errors import PollFailed, Unavailable
from streams.core.guard import columns, rules, spellings
from streams.core.guard.columns import Profile
from streams.core.guard.mass_change import ChangeTally, row_mark
from streams.core.guard.rules import ChangeFacts, Verdict
from streams.core.protocol.checkpoint import Step
from streams.core.protocol.messages import Begin, Rows
from streams.core.protocol.records import DeltaRecord, Quarantined
from streams.core.rows.keys import encode_key
from streams.core.rows.paths import named
from streams.core.rows.reshaping import without_private
from streams.feed.file import Feed
from streams.feed.row_settings import flattened
from streams.service.deadline import Deadline
from streams.service.disk_queue import DiskQueue
from streams.sources.formats.items import Notice, ReadRequest
from streams.stages.poller.batcher import Batch
from streams.stages.poller.guard.column_watch import ColumnWatch, parsed
from streams.stages.poller.guard.delete_guard import DeleteGuard
from streams.stages.poller.guard.seen_keys import KeyDifference
from streams.stages.poller.snapshot_log import PollWriter, Rehearser
from streams.store.tables.reviews import Approved, Review
from streams.store.tables.scopes import Memory

DIFFER_SECONDS = 60
_DRAW_SECONDS = 15
_DRAWN_PAGES = 5
WHOLE_BYTES = 4 << 20
"""So much of a snapshot may wait with no sign of a fault, in case its keys prove respelled."""
Event = Batch | Notice


@dataclass
class HeldBack:
    """A poll that is held back, with all that an approval of it would release."""

    review: Review
    deletes: list[bytes] = field(default_factory=list)
    marks: list[bytes] = field(default_factory=list)


def draw_columns(feed: Feed, begin: Begin, memory: Memory, writer: PollWriter) -> None:
    """Learn the columns of a scope that an earlier release polled, from some of its rows."""
    profile = Profile(feed.policy)
    with suppress(Unavailable):
        with writer.dry_run(lambda _: None, Deadline.after(_DRAW_SECONDS)) as dry:
            for rows in islice(filter(None, dry.known_rows()), _DRAWN_PAGES):
                profile.add(parsed(rows.values()))
        columns.remember(memory.columns, profile, begin.polled_at, is_whole=True, was_exact=False)


class Breaker:
    """Stands between one poll's batches and the snapshots topic."""

    def __init__(
        self,
        feed: Feed,
        begin: Begin,
        reading: ReadRequest,
        watch: ColumnWatch,
        guard: DeleteGuard | None = None,
        *,
        is_one_piece: bool = False,
    ) -> None:
        """Without a `guard` of its keys, only the rules that nothing overrules are applied."""
        self.has_passed_rows = False
        self.used_approval = False
        self._feed = feed
        self._begin = begin
        self._reading = reading
        self._watch = watch
        self._guard = guard
        self._is_one_piece = is_one_piece
        self._room = WHOLE_BYTES if guard else 0
        self._kept = DiskQueue[Event]()
        self._is_keeping = False
        self._holds_added = guard is not None and feed.columns.added == "hold"

    @property
    def has_doubt(self) -> bool:
        """Whether a rule may yet hold the poll back."""
        watch, guard = self._watch, self._guard
        is_odd = guard is not None and bool(guard.older or guard.shapes.has_new)
        judges_all = bool(self._feed.changes or self._holds_added)
        return bool(
            self._reading.unmatched or watch.awaited or watch.absent or is_odd or judges_all
        )

    def pass_on(self, event: Event) -> Iterator[Event]:
        """Take an event, and yield those that need wait no longer."""
        size = 0
        if isinstance(event, Batch):
            unmatched = bool(self._reading.unmatched)
            self._watch.watch(event.rows, every_row=unmatched or self._holds_added)
            if unmatched:
                self._watch.profile.add(parsed(event.deferred.values()))  # they may be parked
                _conceal_excerpts(event.rows)
        if self.has_doubt or (self._room > 0 and self._may_be_respelled()):
            if isinstance(event, Batch):
                size = sum(map(len, event.rows.contents))
            self._kept.add(event, size)
            self._room, self._is_keeping = self._room - size, True
        else:
            yield from self.release()
            self.has_passed_rows = True
            yield event

    def release(self) -> Iterator[Event]:
        """Yield all that has waited."""
        if self._is_keeping:
            self.has_passed_rows, self._is_keeping = True, False
            with self._kept as kept:
                self._kept = DiskQueue[Event]()
                yield from kept

    def judge(
        self, writer: PollWriter, keys: DeleteGuard | None, approved: Approved
    ) -> HeldBack | None:
        """Apply the rules to a poll that was read to its end. A cursor poll has no `keys`."""
        feed, watch = self._feed, self._watch
        watch.admit(approved.fields, self._begin.polled_at)
        flattened_fields = set(watch.flattened(self._reading.unmatched)) - set(approved.fields)
        facts = ChangeFacts(
            policy=feed.policy,
            settings=feed.columns,
            limits=feed.changes,
            renames=dict(flattened(feed.transform.rename)) if feed.transform else {},
            unmatched=sorted(self._reading.unmatched),
            new_fields=[*watch.new_fields, *sorted(flattened_fields)],
            versions=self._guard.older if self._guard else None,
            min_count=feed.deletes.min_count,
        )
        # Before any row is compared, so that no value of a doubtful field can reach the review.
        if verdict := rules.first_verdict([rules.unhidden_field], facts):
            fields = list(facts.new_fields)
            return HeldBack(
                self._review(verdict, map(str.encode, fields), count=0, added_fields=fields)
            )
        if keys is None or not (watch.profile.rows or feed.changes):
            return None
        held = self._judge_rows(writer, keys, facts, approved)
        if not held and watch.absent and not self.used_approval:
            raise PollFailed(
                f"no row has {named(watch.absent)} any more, so its changes would not "
                "show: correct `only` under [policy] or, if no row is meant to have it, poll once "
                "with --allow-deletes"
            )
        return held

    def close(self) -> None:
        self._kept.close()

    def _may_be_respelled(self) -> bool:
        """A file loses no time by waiting. A slower source waits from its first unknown key."""
        guard = self._guard
        if guard is None or guard.census.known is None or guard.is_partial:
            return False
        return self._is_one_piece or (guard.census.has_new_key and not guard.shapes.are_uniform)

    def _judge_rows(
        self, writer: PollWriter, keys: DeleteGuard, facts: ChangeFacts, approved: Approved
    ) -> HeldBack | None:
        if self._holds_added and self._watch.has_history:
            added = (path for path in facts.new_fields if columns.is_compared(path, facts.policy))
            facts.columns.added = columns.outermost(added)
        facts.unmatched, facts.new_fields = (), [*facts.new_fields, *self._watch.returned_fields]
        is_grave = bool(facts.limits or facts.versions or facts.columns.added)
        if not (is_grave or self._watch.awaited or self._has_respelled_keys(writer)):
            return None
        rehearsal = _Rehearsal(approved)
        wait = self._reading.as_deadline.within(DIFFER_SECONDS)
        try:
            with writer.dry_run(rehearsal.watch, wait) as dry:
                difference = keys.difference(dry)
                for event in self._kept if difference.known else ():
                    if isinstance(event, Batch):
                        dry.send(event.rows)
                        self._reading.check()
            with writer.dry_run(lambda _: None, wait) as dry:  # the first one has the new rows
                self._add_column_facts(facts, dry, keys, difference.known, rehearsal.covered)
        except Unavailable as error:
            if is_grave or self._watch.awaits_a_usual_column:
                reason = f"the poll may need holding back, and could not be judged: {error}"
                raise PollFailed(reason) from None
            return None
        return self._decide(facts, rehearsal, difference, keys)

    def _has_respelled_keys(self, writer: PollWriter) -> bool:
        guard = self._guard
        if guard is None or not guard.may_have_respelled_keys(is_kept=self._is_keeping):
            return False
        try:
            _, missing, new = guard.difference(writer)
        except Unavailable:
            return False
        return len(spellings.respelled(missing, new)) > self._feed.deletes.min_count

    def _add_column_facts(
        self, facts: ChangeFacts, dry: Rehearser, keys: DeleteGuard, known: int, covered: set[bytes]
    ) -> None:
        """Count in the known rows themselves the columns that the poll has not shown."""
        suspects = [
            path for path in self._watch.awaited if not columns.is_under(path, facts.renames)
        ]
        if not suspects:
            return
        before, is_judged, begin = Profile(facts.policy), keys.judged_keys(), self._begin
        for rows in dry.known_rows():
            some = (row for key, row in rows.items() if is_judged(key) and key not in covered)
            before.add(parsed(without_private(row, begin.dropped, begin.masked) for row in some))
            self._reading.check()
        changes = columns.exact_changes(suspects, before, known, self._watch.profile)
        facts.columns.lost, facts.columns.retyped = changes.lost, changes.retyped

    def _decide(
        self, facts: ChangeFacts, rehearsal: "_Rehearsal", keys: KeyDifference, guard: DeleteGuard
    ) -> HeldBack | None:
        """Judge what the approval leaves uncovered. If that is held back, show it all again."""
        respelled = spellings.respelled(keys.missing, keys.new)
        facts = replace(
            facts,
            known=keys.known,
            missing=sum(key not in rehearsal.covered for key in keys.missing),
            respelled=sum(key not in rehearsal.covered for key in respelled),
            tally=rehearsal.uncovered,
        )
        verdict = rules.first_verdict(
            rules.HOLD_BACK if self._guard else [rules.mass_change], facts
        )
        if verdict is None:
            self.used_approval = rehearsal.uncovered is not rehearsal.whole
            return None
        tally, deletes = rehearsal.whole, respelled if guard.verdict() else keys.missing
        review = self._review(
            verdict,
            chain(sorted(rehearsal.marks), deletes),
            count=tally.changed,
            new=tally.new,
            deleted=len(deletes),
            withheld=len(keys.missing) - len(deletes),
            quarantined=tally.quarantined,
            fields=dict(tally.fields.most_common()),
            values=tally.values,
            examples=tally.changed_keys,
            new_keys=tally.new_keys,
            added_fields=[p for p in facts.new_fields if columns.is_under(p, facts.columns.added)],
        )
        return HeldBack(review, deletes, rehearsal.marks)

    def _review(self, verdict: Verdict, released: Iterator[bytes], **shown: Any) -> Review:
        return Review.of(self._begin, "changes", verdict, released, **shown)


class _Rehearsal:
    """Watches a dry run, and tells the rows that an approval covers from the others."""

    def __init__(self, approved: Approved) -> None:
        self.marks: list[bytes] = []
        self.covered = set(approved.keys)
        self.whole = ChangeTally()
        self.uncovered = ChangeTally() if approved.marks or approved.keys else self.whole
        self._approved: Collection[bytes] = approved.marks

    def watch(self, step: Step) -> None:
        records: list[DeltaRecord | Quarantined] = [*step.deltas, *step.quarantine]
        for record in records:
            self.marks.append(mark := row_mark(record))
            self.whole.add(record)
            if mark in self._approved:
                self.covered.add(encode_key(record.scope, (record.key or {}).values()))
            elif self.uncovered is not self.whole:
                self.uncovered.add(record)


def _conceal_excerpts(rows: Rows) -> None:
    """Blank the start of each row that is too large to send, since its fields cannot be told."""
    for index, stamp in rows.stamps.items():
        content = rows.contents[index]
        if stamp.kind == "invalid" and content.startswith(b"{") and not parsed([content]):
            rows.contents[index] = b""
