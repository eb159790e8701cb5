"""The breaker: keeps a poll's rows back while a rule may hold the poll, and gathers its facts.

A sound poll's rows pass as they come. From the first batch that looks wrong they wait, and at the
end they are run through a differ that writes nothing, to learn exactly what they would publish.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress, count, islice
from operator import not_

from streams.core.errors import PollFailed, Unavailable
from streams.core.guard import columns, rules, spellings
from streams.core.guard.columns import ColumnChanges, Profile
from streams.core.guard.rules import ChangeFacts, ChangeTally, row_mark
from streams.core.protocol.checkpoint import Step
from streams.core.protocol.messages import Begin, Rows
from streams.core.protocol.records import DeltaRecord, Quarantined
from streams.core.rows.keys import encode_key
from streams.core.rows.paths import named
from streams.core.rows.reshaping import without_private
from streams.feed.file import Feed
from streams.feed.row_settings import flattened
from streams.service.deadline import Deadline
from streams.service.disk import DiskQueue
from streams.sources.formats.items import Notice, ReadRequest
from streams.stages.poller.batcher import Batch
from streams.stages.poller.guard.column_watch import ColumnWatch, Stretch, parsed
from streams.stages.poller.guard.delete_guard import DeleteGuard, KeyDifference, known_keys
from streams.stages.poller.snapshot_log import PollWriter, Rehearser
from streams.store.tables.reviews import Approved, Review
from streams.store.tables.scopes import Memory

DIFFER_SECONDS = 60
_DRAW_SECONDS = 15
_DRAWN_PAGES = 5
WHOLE_BYTES = 4 << 20
"""So much of a file or a reply waits with no sign of a fault, so that it is judged whole."""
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
            for rows in islice(filter(None, dry.known_rows(known_keys(dry, None))), _DRAWN_PAGES):
                profile.add(parsed(rows.values()))
        columns.remember(memory.columns, profile, begin.polled_at, is_whole=True, was_exact=False)


class Breaker:
    """Stands between one poll's batches and the snapshots topic."""

    def __init__(
        self,
        feed: Feed,
        begin: Begin,
        reading: ReadRequest,
        writer: PollWriter,
        watch: ColumnWatch,
        guard: DeleteGuard | None = None,
        *,
        is_overruled: bool = False,
        is_one_piece: bool = False,
    ) -> None:
        """A cursor poll has no `guard`. One that `is_overruled` was given --allow-deletes."""
        self.has_passed_rows = False
        self.used_approval = False
        self.watch = watch
        self._feed = feed
        self._begin = begin
        self._reading = reading
        self._writer = writer
        self._guard = guard
        self._heeded = None if is_overruled else guard
        """The guard, if what it has noticed may hold the poll back."""
        self._room = WHOLE_BYTES if is_one_piece else 0
        self._kept = DiskQueue[Event]()
        self._new_rows = DiskQueue[Event]()
        """They wait until the end, where any of them may be a known row under a respelled key."""
        self._is_keeping = self._has_asked_for_keys = False
        self._holds_added = self._heeded is not None and feed.columns.added == "hold"

    @property
    def has_doubt(self) -> bool:
        """Whether a rule may yet hold the poll back."""
        watch, guard = self.watch, self._heeded
        is_odd = guard is not None and bool(guard.older or guard.shapes.has_new)
        judges_all = bool(self._feed.changes or self._holds_added)
        return bool(
            self._reading.unmatched or watch.lacking or watch.absent or is_odd or judges_all
        )

    def pass_on(self, event: Event) -> Iterator[Event]:
        """Take an event that the guard has seen, and yield those that need wait no longer."""
        guard = self._heeded
        known = guard.census.known if guard and not guard.is_partial else None
        may_be_respelled = bool(known and self._room > 0)
        if isinstance(event, Batch):
            unmatched = bool(self._reading.unmatched)
            self.watch.watch(event.rows, every_row=unmatched or self._holds_added)
            if unmatched:
                self.watch.profile.add(parsed(event.deferred.values()))  # they may be parked
                _conceal_excerpts(event.rows)
            if guard and known and guard.shapes.are_blind:
                may_be_respelled |= guard.census.has_new_key
                event = event if known.is_exact else self._without_new_rows(event, guard)
        if self.has_doubt or may_be_respelled:
            self._room -= _keep(self._kept, event)
            self._is_keeping = True
        else:
            yield from self._release_kept()
            self.has_passed_rows = True
            yield event

    def release(self) -> Iterator[Event]:
        """Yield all that has waited, once the source is read."""
        yield from self._release_kept()
        for event in self._new_rows:
            self.has_passed_rows = True
            yield event

    def judge(self, approved: Approved) -> HeldBack | None:
        """Apply the rules to a poll that was read to its end."""
        feed, watch = self._feed, self.watch
        watch.admit(approved.fields, self._begin.polled_at)
        flattened_fields = set(watch.flattened(self._reading.unmatched)) - set(approved.fields)
        facts = ChangeFacts(
            policy=feed.policy,
            settings=feed.columns,
            limits=feed.changes,
            renames=dict(flattened(feed.transform.rename)) if feed.transform else {},
            unmatched=sorted(self._reading.unmatched),
            new_fields=[*watch.new_fields, *sorted(flattened_fields)],
            versions=self._heeded.older if self._heeded else None,
            min_count=feed.deletes.min_count,
        )
        # Before any row is compared, so that no value of a doubtful field can reach the review.
        if verdict := rules.first_verdict([rules.unhidden_field], facts):
            fields = list(facts.new_fields)
            names = map(str.encode, fields)
            return HeldBack(
                Review.of(self._begin, "changes", verdict, names, count=0, added_fields=fields)
            )
        if not (watch.profile.rows or feed.changes):
            return None
        held = self._judge_rows(facts, approved)
        if not held and watch.absent and not self.used_approval:
            raise PollFailed(
                f"no row has {named(watch.absent)} any more, so its changes would not "
                "show: correct `only` under [policy] or, if no row is meant to have it, poll once "
                "with --allow-deletes"
            )
        return held

    def close(self) -> None:
        self._kept.close()
        self._new_rows.close()

    def _release_kept(self) -> Iterator[Event]:
        if self._is_keeping:
            self.has_passed_rows, self._is_keeping = True, False
            with self._kept as kept:
                self._kept = DiskQueue[Event]()
                yield from kept

    def _without_new_rows(self, batch: Batch, guard: DeleteGuard) -> Batch:
        """Set aside the rows whose keys the differ does not know. A sample cannot tell them."""
        if not self._has_asked_for_keys:
            self._has_asked_for_keys = True
            with suppress(Unavailable):
                guard.seen.compare_with(self._writer)
        if not (new := set(guard.seen.latest_new)):
            return batch
        are_new = list(map(new.__contains__, batch.rows.keys))
        _keep(self._new_rows, Batch(batch.rows.only(list(compress(count(), are_new))), {}))
        return Batch(batch.rows.only(list(compress(count(), map(not_, are_new)))), {})

    def _judge_rows(self, facts: ChangeFacts, approved: Approved) -> HeldBack | None:
        watch, guard, writer = self.watch, self._guard, self._writer
        if self._holds_added and watch.has_history:
            added = (path for path in facts.new_fields if columns.is_compared(path, facts.policy))
            facts.columns.added = columns.outermost(added)
        facts.unmatched, facts.new_fields = (), [*facts.new_fields, *watch.returned_fields]
        is_grave = bool(facts.limits or facts.versions or facts.columns.added)
        lacking = [
            stretch
            for stretch in watch.lacking
            if len(stretch.keys) > columns.ROWS_MIN or (guard and not stretch.part)
        ]
        respelled = self._respelled_keys()
        if not (is_grave or lacking or len(respelled) > facts.min_count):
            return None
        rehearsal = _Rehearsal(approved)
        wait = self._reading.as_deadline.within(DIFFER_SECONDS)
        try:
            with writer.dry_run(rehearsal.watch, wait) as dry:
                keys = guard.difference(dry) if guard else None
                for event in chain(self._kept, self._new_rows) if not keys or keys.known else ():
                    if isinstance(event, Batch):
                        dry.send(event.rows)
                        self._reading.check()
            with writer.dry_run(lambda _: None, wait) as dry:  # the first one has the new rows
                for stretch in lacking:
                    if changes := self._column_changes(stretch, dry, facts, rehearsal.covered):
                        changes.added = facts.columns.added
                        facts.columns, facts.part = changes, stretch.part
                        break
        except Unavailable as error:
            if is_grave or watch.awaits_a_usual_column:
                reason = f"the poll may need holding back, and could not be judged: {error}"
                raise PollFailed(reason) from None
            return None
        return self._decide(facts, rehearsal, keys or KeyDifference(0, [], []), respelled)

    def _respelled_keys(self) -> list[bytes]:
        if self._heeded and self._heeded.may_have_respelled_keys:
            with suppress(Unavailable):
                _, missing, new = self._heeded.difference(self._writer)
                return spellings.respelled(missing, new)
        return []

    def _column_changes(
        self, stretch: Stretch, dry: Rehearser, facts: ChangeFacts, covered: set[bytes]
    ) -> ColumnChanges:
        """Count in the known rows themselves the columns that some rows have not shown."""
        suspects = [path for path in stretch.awaited if not columns.is_under(path, facts.renames)]
        if self._guard is None:
            suspects = self._unless_edited(suspects, stretch, dry)
        guard, begin, before, known = self._guard, self._begin, Profile(facts.policy), 0
        keys = guard.judged_keys(dry) if guard and not stretch.part else set(stretch.keys)
        for rows in dry.known_rows(keys) if suspects else ():
            some = (row for key, row in rows.items() if key not in covered)
            before.add(parsed(without_private(row, begin.dropped, begin.masked) for row in some))
            known += len(rows)
            self._reading.check()
        return columns.exact_changes(suspects, before, known, stretch.profile)

    def _unless_edited(self, suspects: list[str], stretch: Stretch, dry: Rehearser) -> list[str]:
        """Leave out the columns that a cursor poll still has, and clears in up to half a scope."""
        cleared = list(filter(stretch.profile.is_cleared, suspects))
        if cleared and 2 * len(set(stretch.keys)) <= sum(map(len, dry.live_keys())):
            return [path for path in suspects if not columns.is_under(path, cleared)]
        return suspects

    def _decide(
        self,
        facts: ChangeFacts,
        rehearsal: "_Rehearsal",
        keys: KeyDifference,
        respelled: list[bytes],
    ) -> HeldBack | None:
        """Judge what the approval leaves uncovered. If that is held back, show it all again."""
        facts = replace(
            facts,
            known=keys.known,
            missing=sum(key not in rehearsal.covered for key in keys.missing),
            respelled=sum(key not in rehearsal.covered for key in respelled),
            tally=rehearsal.uncovered,
        )
        verdict = rules.first_verdict(rules.HOLD_BACK, facts)
        if verdict is None:
            self.used_approval = rehearsal.uncovered is not rehearsal.whole
            return None
        tally = rehearsal.whole
        deletes = respelled if self._guard and self._guard.verdict() else keys.missing
        review = Review.of(
            self._begin,
            "changes",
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


def _keep(queue: DiskQueue[Event], event: Event) -> int:
    """Add an event to a queue, and give the size of its rows."""
    size = sum(map(len, event.rows.contents)) if isinstance(event, Batch) else 0
    queue.add(event, size)
    return size


def _conceal_excerpts(rows: Rows) -> None:
    """Blank the start of each row that is too large to send, since its fields cannot be told."""
    for index, stamp in rows.stamps.items():
        content = rows.contents[index]
        if stamp.kind == "invalid" and content.startswith(b"{") and not parsed([content]):
            rows.contents[index] = b""
