"""The differ: one partition's snapshots in; deltas, reports and checkpoints out.

Its deltas are a pure function of the partition. No clock, batch boundary or setting reaches them.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from streams.core.guard import deletes
from streams.core.guard.window import window_of
from streams.core.protocol.checkpoint import Checkpoint, State, Step, Tally
from streams.core.protocol.digests import DICT_KEYS_MAX
from streams.core.protocol.messages import Approved, End, Input, Marker, Rows
from streams.core.protocol.records import Counts, PartitionId, Report
from streams.core.rows.instants import time_text
from streams.stages.differ.open_poll import SUPERSEDED, Closing, OpenPoll, closed_by, opened_by
from streams.stages.differ.step_builder import Rereader, StepBuilder

DELETES_AT_ONCE = 1000
STEP_DELTAS = 10_000
_STEP_BYTES = 16 << 20
"""A step ends with the block that takes it past either of these."""
_TIME_ZERO = datetime(1970, 1, 1, tzinfo=UTC)


class Differ:
    """Turns a partition, from `checkpoint.resume` on, into steps.

    What lies below `checkpoint.offset` is only read again, to learn what the open polls have seen.
    Each step's effects must be made, and the state written, before the next step is taken. After
    any failure, the differ is spent.
    """

    def __init__(
        self,
        partition: PartitionId,
        state: State,
        checkpoint: Checkpoint,
        dict_keys_max: int = DICT_KEYS_MAX,
    ) -> None:
        self.checkpoint = checkpoint
        self._partition = partition
        self._state = state
        self._dict_keys_max = dict_keys_max
        self._open: dict[str, OpenPoll] = {}
        self._builder = StepBuilder(partition, self._state, checkpoint, self._open)

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """Follow another differ's step on this partition, which must concern other scopes only."""
        self.checkpoint = checkpoint
        self._builder = StepBuilder(self._partition, self._state, checkpoint, self._open)

    def steps(self, inputs: Iterable[Input]) -> Iterator[Step]:
        next_offset = self.checkpoint.offset
        for item in inputs:
            if item.offset < next_offset:
                self._read_again(item)
                continue
            if isinstance(item, Rows):
                self._builder.compare(self._open.get(item.poll_id), item)
            elif isinstance(item, Marker):
                for closing in closed_by(item, self._open):
                    yield from self._close(closing, item)
                self._open_poll(item)
            elif isinstance(item, Approved):
                self._note_approved(item)
            else:
                self._builder.undecodable(item)
            next_offset, builder = item.offset + 1, self._builder
            if builder.seq - self.checkpoint.seq >= STEP_DELTAS or builder.row_bytes > _STEP_BYTES:
                yield self._step(next_offset)
        if next_offset > self.checkpoint.offset:
            yield self._step(next_offset)

    def unfinished(self, poll_id: str, now_ms: int) -> Report | None:
        """The report that an open poll would get, if a later one began now."""
        if (poll := self._open.get(poll_id)) is None:
            return None
        return poll.report("superseded", SUPERSEDED, _time(now_ms), self.checkpoint)

    def lose(self, first_offset: int, now_ms: int) -> Step:
        """Give up, with a report, what retention removed below `first_offset`."""
        lost = self.checkpoint.resume
        offset = max(first_offset, self.checkpoint.offset)
        self.continue_from(replace(self.checkpoint, offset=offset, resume=first_offset))
        step = Step(checkpoint=self.checkpoint)
        partition = self._partition
        step.report = partition.report(
            f"lost-{partition.number}-{lost}-{first_offset}",
            partitions=1,
            scope="",
            outcome="lost",
            reason=(
                f"offsets {lost} to {first_offset - 1} of {partition.feed}.snapshots, partition "
                f"{partition.number}, were removed before their polls were finished. The next "
                "snapshot corrects the state, but changes that came and went are lost; poll a "
                "cursor feed once with --rewind. Raise `snapshots_retention`, or add differs"
            ),
            counts=Counts(),
            policy="{}",
            polled_at=_time(now_ms),
            finished_at=_time(now_ms),
            seq=self.checkpoint.seq,
            next_offset=self.checkpoint.offset,
            resume_offset=first_offset,
        )
        return step

    def _read_again(self, item: Input) -> None:
        """Follow the polls through input whose effects were made before a recovery."""
        if isinstance(item, Rows):
            rereader = Rereader(self._partition, self._state, self.checkpoint, self._open)
            rereader.compare(self._open.get(item.poll_id), item)
        elif isinstance(item, Marker):
            for closing in closed_by(item, self._open):
                del self._open[closing.poll.begin.poll_id]
            self._open_poll(item)
        elif isinstance(item, Approved):
            self._note_approved(item)

    def _note_approved(self, item: Approved) -> None:
        if poll := self._open.get(item.poll_id):
            poll.approved.update(item.keys)

    def _open_poll(self, marker: Marker) -> None:
        if begin := opened_by(marker, self._open):
            for earlier in self._open.values():  # of that scope, only cursor polls are still open
                earlier.erased.update(begin.erase)
            tally = self.checkpoint.tallies.get(begin.poll_id, Tally())
            self._open[begin.poll_id] = OpenPoll(
                begin, marker, self._partition, self._dict_keys_max, tally
            )

    def _close(self, closing: Closing[OpenPoll], marker: Marker) -> Iterator[Step]:
        """Make a poll's deletes, and then its report.

        A report ends its step, so a published delta proves that all earlier reports are out.
        """
        (poll, outcome, reason), end = closing, marker.message
        if isinstance(end, End) and outcome == "finished" and not poll.begin.cursor:
            if end.deletes_allowed or end.reason is not None:  # or else its source is partial
                yield from self._delete_unseen(poll, marker, end)
            if not poll.counts.missing:
                reason = None
            elif end.deletes_allowed:
                reason = deletes.UNFORESEEN
        elif isinstance(end, End) and outcome == "not_modified":
            poll.counts.unchanged += end.rows - poll.received  # a file with the same bytes
        if poll.begin.erase and outcome == "finished":
            yield from self._erase(poll, marker)
        poll_id = poll.begin.poll_id
        del self._open[poll_id]
        if isinstance(end, End):
            step = self._step(marker.offset + 1)
        else:
            # A recovery would meet this marker again, and must then make the same report.
            step = self._step(marker.offset, self.checkpoint.tallies | {poll_id: poll.tally})
        closed_at = _time(marker.timestamp_ms)
        step.report = poll.report(outcome, reason, closed_at, step.checkpoint)
        yield step

    def _erase(self, poll: OpenPoll, marker: Marker) -> Iterator[Step]:
        if self._builder.step.batches:
            yield self._step(marker.offset)
        self._builder.erase(poll, marker.offset)

    def _delete_unseen(self, poll: OpenPoll, marker: Marker, end: End) -> Iterator[Step]:
        if self._builder.step.batches:
            yield self._step(marker.offset)
        counts = poll.counts
        unseen = {key for page in self._builder.digests(poll).unseen() for key in page}
        poll.digests = None
        if window := window_of(poll.begin):
            unseen = set(filter(window.covers, unseen))
        held = unseen.intersection(poll.begin.held)
        counts.deletes_held = len(held)
        unseen -= held
        approved = unseen & poll.approved
        unseen -= approved
        foreseen = not end.forecast or deletes.holds(end.forecast, unseen, poll.begin.partitions)
        if not (end.deletes_allowed and foreseen):
            counts.missing, unseen = len(unseen), set()
        doomed = sorted([*unseen, *approved])
        for start in range(0, len(doomed), DELETES_AT_ONCE):
            if start:
                yield self._step(marker.offset)
            self._builder.delete(poll, doomed[start : start + DELETES_AT_ONCE], marker.offset)

    def _step(self, next_offset: int, closed: dict[str, Tally] | None = None) -> Step:
        tallies = {poll_id: poll.tally for poll_id, poll in self._open.items()}
        step = self._builder.step
        step.checkpoint = Checkpoint(
            offset=next_offset,
            seq=self._builder.seq,
            resume=min((poll.offset for poll in self._open.values()), default=next_offset),
            tallies=(closed or {}) | tallies,
        )
        self.continue_from(step.checkpoint)
        return step


def _time(timestamp_ms: int) -> str:
    return time_text(_TIME_ZERO + timedelta(milliseconds=timestamp_ms))
