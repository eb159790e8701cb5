"""The differ's work on a block: each row is compared with the last one emitted under its key."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import chain, compress, count
from operator import attrgetter, not_

from streams.core.errors import BadRow
from streams.core.health import moment
from streams.core.protocol.checkpoint import Checkpoint, Entry, Refreshed, State, Step
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.digests import ABSENT, SEEN, DigestMap
from streams.core.protocol.messages import Rows, Stamp, Undecodable, runs_of_distinct_keys
from streams.core.protocol.records import PartitionId, key_row
from streams.core.rows.instants import AFTER_ALL, Rank, is_ahead, rank
from streams.core.rows.keys import KEYLESS
from streams.core.rows.reshaping import without_private
from streams.stages.differ.open_poll import Block, OpenPoll

_YEAR_SECONDS = 365 * 86_400
_PLAIN = Stamp()
_NO_ENTRY = Entry(0, None, None, None)
_NO_KEY = b"[]"
"""Stands for the key of every row that has none, in a map that takes no empty key."""
_DIFFERS = "an earlier row of this poll has the same key and other content; that row was kept"
_DRIFT = "drift: the row changed while its `order` value stayed the same"
_LATE = "the row arrived after its poll had run out of time: poll once with --rewind"
_DAMAGED = (
    "no poller can have sent this row: find out what else writes to the snapshots topic, and poll "
    "a cursor feed once with --rewind"
)


class StepBuilder:
    """Gathers one step. It sees the stored state, overlaid with the step's own deltas."""

    def __init__(
        self,
        partition: PartitionId,
        state: State,
        checkpoint: Checkpoint,
        open_polls: Mapping[str, OpenPoll],
    ) -> None:
        self.step = Step()
        self.seq = checkpoint.seq
        self.row_bytes = 0
        """The size of the rows that the step holds."""
        self._partition = partition
        self._state = state
        self._open_polls = open_polls
        self._seqs: dict[bytes, int] = {}
        self._batches_in_seqs = 0

    @property
    def _emitted(self) -> dict[bytes, int]:
        """The `seq` of each key's last delta in this step. A first load never asks."""
        for batch in self.step.batches[self._batches_in_seqs :]:
            self._seqs.update(zip(batch.keys, batch.seqs, strict=True))
        self._batches_in_seqs = len(self.step.batches)
        return self._seqs

    def undecodable(self, message: Undecodable) -> None:
        record = self._partition.undecodable("snapshots", message.offset, message.raw)
        self.step.quarantine.append(record)

    def compare(self, poll: OpenPoll | None, rows: Rows) -> None:
        if poll is None:
            self._late(rows)
            return
        poll.received += len(rows.contents)
        block = poll.identified(rows)
        if not poll.begin.cursor:
            self._snapshot_rows(block)
            return
        for indexes in runs_of_distinct_keys(block.keys):
            self._cursor_rows(block, indexes)

    def digests(self, poll: OpenPoll) -> DigestMap:
        """A snapshot's digests, which are loaded when it first needs them."""
        if poll.digests is None:
            poll.digests = DigestMap(poll.dict_keys_max)
            segments = self._state.segments(poll.begin.scope)
            poll.is_first = not poll.digests.load(segments, poll.comparer.id)
            for batch in self.step.batches:
                poll.note_foreign(batch)
        return poll.digests

    def delete(self, poll: OpenPoll, keys: list[bytes], offset: int) -> None:
        self._emit(poll, self._batch(poll, keys, self._entries(poll, keys), offset))

    def erase(self, poll: OpenPoll, offset: int) -> None:
        """Delete those of the poll's keys that are live here, with their key for a last row."""
        keys = sorted(set(filter(poll.owns, poll.begin.erase)))
        bare = {
            key: Entry(entry.version, entry.fingerprint, key_row(poll.named(key)).encode(), None)
            for key, entry in zip(keys, self._entries(poll, keys), strict=True)
            if entry.fingerprint is not None
        }
        if bare:
            self._emit(poll, self._batch(poll, list(bare), list(bare.values()), offset))

    def _snapshot_rows(self, block: Block) -> None:
        """Count the rows that their digests prove unchanged, and look at the others."""
        poll, keys, fingerprints = block.poll, block.keys, block.fingerprints
        known = self.digests(poll).see(keys if all(keys) else [key or _NO_KEY for key in keys])
        unproven = list(compress(count(), map(not_, map(bytes.startswith, fingerprints, known))))
        poll.counts.unchanged += len(keys) - len(unproven)
        firsts, others, marks = unproven, [], set(_pick(known, unproven))
        if SEEN in marks or not all(fingerprints):
            firsts = [at for at in unproven if fingerprints[at] and known[at] != SEEN]
            others = sorted(set(unproven).difference(firsts))
        if firsts:
            self._first_rows(block, firsts, all_new=poll.is_first and marks <= {ABSENT, SEEN})
        if others:
            self._odd_rows(block, others, known)

    def _first_rows(self, block: Block, indexes: list[int], *, all_new: bool) -> None:
        """Take sound rows, each the first with its key. `all_new` spares a look for entries."""
        if all_new:
            self._admit(block, indexes, [_NO_ENTRY] * len(indexes), [[]] * len(indexes))
            return
        entries = self._entries(block.poll, _pick(block.keys, indexes))
        changes = block.differences(indexes, entries)
        if None in changes:
            differs = [fields is not None for fields in changes]
            self._refresh(block, list(compress(indexes, map(not_, differs))))
            indexes, entries = list(compress(indexes, differs)), list(compress(entries, differs))
        self._admit(block, indexes, entries, [fields for fields in changes if fields is not None])

    def _odd_rows(self, block: Block, indexes: list[int], known: list[bytes]) -> None:
        """Take the rows that are set aside, and those whose key has come before.

        An admitted first row equals its key's entry, so only one that was set aside is kept.
        """
        poll, keys = block.poll, block.keys
        sound = [at for at in indexes if block.fingerprints[at]]
        changes = block.differences(sound, self._entries(poll, _pick(keys, sound)))
        alike = {at for at, fields in zip(sound, changes, strict=True) if fields is None}
        for index in indexes:
            key, content_hash = keys[index], sha256(block.rows.contents[index]).digest()
            if key == KEYLESS or known[index] != SEEN:
                self._set_aside(block, index)
                poll.set_aside[key] = content_hash
                continue
            poll.counts.duplicates += 1
            first = poll.set_aside.get(key)
            if not (index in alike if first is None else first == content_hash):
                poll.counts.conflicts += 1
                self._quarantine(block, index, _DIFFERS)

    def _set_aside(self, block: Block, index: int) -> None:
        """Count a row that has no fingerprint. If it is damaged, its poll will delete nothing."""
        poll, stamp = block.poll, block.rows.stamps.get(index, _PLAIN)
        reason = None if index in block.damaged else block.problem(index)
        if stamp.kind == "held" and reason:
            poll.counts.held += 1
            return
        poll.damaged += reason is None
        poll.counts.quarantined += 1
        self._quarantine(block, index, reason or _DAMAGED)

    def _cursor_rows(self, block: Block, indexes: range) -> None:
        """Take rows whose keys are distinct. Each counts only if it is later than its entry."""
        poll, stamps = block.poll, block.rows.stamps
        sound = [at for at in indexes if block.fingerprints[at] or block.is_delete(at)]
        entries = self._entries(poll, _pick(block.keys, sound))
        changes = block.differences(sound, entries)
        compared = dict(zip(sound, zip(entries, changes, strict=True), strict=True))
        admitted: dict[int, list[str]] = {}
        for index in indexes:
            if block.keys[index] in poll.erased:
                poll.counts.held += 1
                continue
            if index not in compared:
                self._set_aside(block, index)
                continue
            entry, fields = compared[index]
            ours, last = _rank(poll, stamps[index].order), _rank(poll, entry.order)
            if ours < last and _is_absurd(poll, last) and not _is_absurd(poll, ours):
                last = rank(None)
            if ours == last and fields is not None and not _predates_hiding(poll, entry):
                poll.counts.quarantined += 1
                self._quarantine(block, index, _DRIFT)
            elif ours <= last:
                poll.counts.duplicates += 1
            elif fields is None:
                poll.counts.unchanged += 1
            else:
                admitted[index] = fields
        entries = [compared[index][0] for index in admitted]
        self._admit(block, list(admitted), entries, list(admitted.values()))

    def _refresh(self, block: Block, indexes: list[int]) -> None:
        """Count rows that are unchanged, though their digests were of another policy."""
        poll = block.poll
        poll.counts.unchanged += len(indexes)
        # Refreshed digests are stored before the step's deltas, whose own would then be lost.
        emitted = self._emitted
        stale = [at for at in indexes if block.keys[at] not in emitted]
        keys, fingerprints = _pick(block.keys, stale), _pick(block.fingerprints, stale)
        origin = poll.origin
        self.step.refreshed.append(Refreshed(origin.scope, origin.policy_id, keys, fingerprints))

    def _admit(
        self, block: Block, indexes: list[int], entries: list[Entry], changed: list[list[str]]
    ) -> None:
        """Emit a delta for each of these rows, in their order. No two have the same key."""
        if not indexes:
            return
        rows, stamps = block.rows, block.rows.stamps
        batch = self._batch(block.poll, _pick(block.keys, indexes), entries, rows.offset)
        batch.afters = _pick(rows.contents, indexes)
        batch.fingerprints = _pick(block.fingerprints, indexes)
        batch.changed_fields = changed
        if not stamps.keys().isdisjoint(indexes):
            own = [stamps.get(index, _PLAIN) for index in indexes]
            batch.orders = [None if stamp.order == AFTER_ALL else stamp.order for stamp in own]
            batch.documents = [stamp.document for stamp in own]
            batch.afters = [None if block.is_delete(at) else rows.contents[at] for at in indexes]
            batch.fingerprints = [fingerprint or None for fingerprint in batch.fingerprints]
        self._emit(block.poll, batch)

    def _batch(
        self, poll: OpenPoll, keys: list[bytes], entries: list[Entry], offset: int
    ) -> DeltaBatch:
        """The deltas that follow these entries, as deletes."""
        nothing = [None] * len(keys)
        befores = list(map(attrgetter("row"), entries))
        seqs: Sequence[int | None] = nothing
        if any(befores):
            seqs = [None if entry.row is None else entry.seq for entry in entries]
        if poll.begin.dropped or poll.begin.masked:
            hidden, stored = (poll.begin.dropped, poll.begin.masked), befores
            befores = [row and without_private(row, *hidden) for row in stored]
            seqs = seqs if befores == stored else nothing
        return DeltaBatch(
            origin=poll.origin,
            first_seq=self.seq + 1,
            keys=keys,
            versions=[entry.version + 1 for entry in entries],
            offsets=[offset] * len(keys),
            befores=befores,
            afters=nothing,
            fingerprints=nothing,
            previous_fingerprints=[entry.fingerprint for entry in entries],
            changed_fields=[[]] * len(keys),
            before_seqs=seqs if seqs.count(None) == befores.count(None) else (),
        )

    def _emit(self, poll: OpenPoll, batch: DeltaBatch) -> None:
        new, deleted = batch.ops.count("new"), batch.ops.count("deleted")
        poll.counts.new += new
        poll.counts.deleted += deleted
        poll.counts.changed += len(batch) - new - deleted
        self.step.batches.append(batch)
        self.seq = batch.last_seq
        self.row_bytes += sum(map(len, filter(None, chain(batch.befores, batch.afters))))
        for other in self._open_polls.values():
            other.note_foreign(batch)

    def _entries(self, poll: OpenPoll, keys: list[bytes]) -> list[Entry]:
        stored = self._state.entries(poll.begin.scope, keys) if keys else []
        entries = [entry or _NO_ENTRY for entry in stored]
        batches, emitted = self.step.batches, self._emitted if keys else {}
        for index in compress(count(), map(emitted.__contains__, keys)):
            seq = emitted[keys[index]]
            batch = batches[bisect_right(batches, seq, key=attrgetter("first_seq")) - 1]
            entries[index] = Entry.in_batch(batch, seq - batch.first_seq)
        return entries

    def _late(self, rows: Rows) -> None:
        """Quarantine a closed cursor poll's rows. A later snapshot makes up for a closed one."""
        for index, stamp in sorted(rows.stamps.items()):
            if stamp.order is not None and stamp.kind != "held":
                self._publish_aside(rows, index, _LATE)

    def _quarantine(self, block: Block, index: int, reason: str) -> None:
        begin, key = block.poll.begin, block.keys[index]
        named = block.poll.named(key) if key else None
        known = {"scope": begin.scope, "key": named, "polled_at": begin.polled_at}
        self._publish_aside(block.rows, index, reason, **known)

    def _publish_aside(self, rows: Rows, index: int, reason: str, **known: object) -> None:
        raw, line = rows.contents[index], rows.stamps.get(index, _PLAIN).line
        record = self._partition.quarantined(
            "snapshots", rows.offset, reason, raw, index, poll_id=rows.poll_id, line=line, **known
        )
        self.step.quarantine.append(record)
        self.row_bytes += len(raw)


class Rereader(StepBuilder):
    """Takes the rows that were handled before a recovery: it counts them, and emits nothing.

    The state already holds what they gave, and perhaps later rows too, so none counts as a change.
    Its step is never taken: the quarantine records in it were published before.
    """

    def _admit(
        self, block: Block, indexes: list[int], entries: list[Entry], changed: list[list[str]]
    ) -> None:
        block.poll.counts.unchanged += len(indexes)


def _pick(column: Sequence[bytes], indexes: list[int]) -> list[bytes]:
    return list(column if len(indexes) == len(column) else map(column.__getitem__, indexes))


def _predates_hiding(poll: OpenPoll, entry: Entry) -> bool:
    """Whether a stored row has a value that is now hidden, so that it differs without drift."""
    row = entry.row
    return row is not None and without_private(row, poll.begin.dropped, poll.begin.masked) != row


def _is_absurd(poll: OpenPoll, order: Rank) -> bool:
    """Whether a time lies a year ahead. An older release admitted such rows."""
    in_a_year = moment(poll.begin.backfilled_at or poll.begin.polled_at) + _YEAR_SECONDS
    return is_ahead(order, in_a_year, counts_time=False)


def _rank(poll: OpenPoll, order: str | None) -> Rank:
    try:
        return rank(order, poll.comparer.policy.date_order)
    except BadRow:  # it was admitted under a `date_order` that has since been removed
        return rank(None)
