"""The differ's work on rows: each is compared with the last one emitted under its key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import compress, count, repeat
from operator import ne
from typing import Any

from streams.core.errors import BadRow
from streams.core.health import moment
from streams.core.protocol.checkpoint import Checkpoint, Entry, Step
from streams.core.protocol.messages import Rows, Stamp, Undecodable
from streams.core.protocol.records import DeltaRecord, PartitionId, key_row
from streams.core.rows.instants import Rank, is_ahead, rank
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import changed_fields
from streams.stages.differ.delta_builder import Change, build_deltas
from streams.stages.differ.digest_cache import DigestCache
from streams.stages.differ.open_poll import OpenPoll

READ_KEYS_MAX = 1000
_YEAR_SECONDS = 365 * 86_400
_PLAIN = Stamp()
_NO_ENTRY = Entry(0, None, None, None)
_DIFFERS = "an earlier row of this poll has the same key and other content; that row was kept"
_DRIFT = "drift: the row changed while its `order` value stayed the same"
_LATE = "the row arrived after its poll had run out of time: poll once with --rewind"
_DAMAGED = (
    "the message's key, digest and row do not agree: find out what else writes to the snapshots "
    "topic, and poll a cursor feed once with --rewind"
)
_NOT_ADMITTED = ("held", "invalid")

View = dict[str, Any]


class StepBuilder:
    """Gathers one step. It sees the stored state, overlaid with the step's own deltas."""

    def __init__(self, place: PartitionId, state: DigestCache, checkpoint: Checkpoint) -> None:
        self.step = Step()
        self.seq = checkpoint.seq
        self.digests: defaultdict[str, dict[bytes, bytes | None]] = defaultdict(dict)
        """By scope and key, the digests that this step stores; None for a delete."""
        self._place = place
        self._state = state
        self._emitted: dict[bytes, DeltaRecord] = {}

    def undecodable(self, message: Undecodable) -> None:
        record = self._place.undecodable("snapshots", message.offset, message.raw)
        self.step.quarantine.append(record)

    def compare(self, poll: OpenPoll | None, rows: Rows) -> None:
        if poll is None:
            self._late(rows)
            return
        poll.received += len(rows.keys)
        if poll.begin.cursor:
            for index, entry in self._with_entries(poll, rows, range(len(rows.keys))):
                self._cursor_row(poll, rows, index, entry)
            return
        repeats = poll.seen.see(rows.keys)
        aside = (index for index, stamp in rows.stamps.items() if stamp.kind in _NOT_ADMITTED)
        suspects = sorted(repeats.union(aside, self._unproven(poll, rows)))
        poll.counts.unchanged += len(rows.keys) - len(suspects)
        for start in range(0, len(suspects), READ_KEYS_MAX):
            chunk = suspects[start : start + READ_KEYS_MAX]
            plain = repeats.isdisjoint(chunk) and rows.stamps.keys().isdisjoint(chunk)
            if plain and self._admit_in_bulk(poll, rows, chunk):
                continue
            for index, entry in self._with_entries(poll, rows, chunk):
                if index in repeats:
                    self._repeated_row(poll, rows, index, entry)
                elif not self._first_row(poll, rows, index, entry):
                    poll.set_aside[rows.keys[index]] = sha256(rows.contents[index]).digest()

    def delete(self, poll: OpenPoll, keys: list[bytes], offset: int) -> None:
        for key, entry in zip(keys, self._state.entries(poll.begin.scope, keys), strict=True):
            poll.counts.deleted += 1
            self._emit(poll, key, offset, entry or _NO_ENTRY)

    def erase(self, poll: OpenPoll, offset: int) -> None:
        """Delete those of the poll's keys that are live here, with their key for a last row."""
        keys = sorted(set(filter(poll.owns, poll.begin.erase)))
        for key, entry in zip(
            keys, self._state.entries(poll.begin.scope, keys) if keys else [], strict=True
        ):
            if entry and entry.row is not None:
                poll.counts.deleted += 1
                bare = Entry(entry.version, entry.fingerprint, key_row(poll.named(key)), None)
                self._emit(poll, key, offset, bare)

    def _admit_in_bulk(self, poll: OpenPoll, rows: Rows, indexes: list[int]) -> bool:
        """Emit a delta for each of these rows, if each is plainly new or changed, or else none."""
        keys = list(map(rows.keys.__getitem__, indexes))
        if not self._emitted.keys().isdisjoint(keys):
            return False
        entries = [entry or _NO_ENTRY for entry in self._state.entries(poll.begin.scope, keys)]
        befores = [entry.row for entry in entries]
        contents = list(map(rows.contents.__getitem__, indexes))
        digests = list(map(rows.digests.__getitem__, indexes))
        claimed = None if rows.trusted else (keys, digests)
        if (changed := poll.changed_fields(contents, befores, claimed)) is None:
            return False
        poll.counts.new += (new := befores.count(None))
        poll.counts.changed += len(keys) - new
        offsets = map(rows.offsets.__getitem__, indexes)
        changes = zip(keys, offsets, entries, contents, digests, changed, repeat(_PLAIN))
        self._add_deltas(poll, keys, digests, changes)
        return True

    def _unproven(self, poll: OpenPoll, rows: Rows) -> Iterable[int]:
        """The rows that no stored digest proves to be unchanged."""
        if not rows.keys or (self._emitted and not self._emitted.keys().isdisjoint(rows.keys)):
            return range(len(rows.keys))
        stored = self._state.digests(poll.begin.scope, rows.keys)
        return compress(count(), map(ne, stored, rows.digests))

    def _with_entries(
        self, poll: OpenPoll, rows: Rows, indexes: Sequence[int]
    ) -> Iterator[tuple[int, Entry]]:
        scope = poll.begin.scope
        for start in range(0, len(indexes), READ_KEYS_MAX):
            chunk = indexes[start : start + READ_KEYS_MAX]
            keys = [rows.keys[index] for index in chunk]
            stored = self._state.entries(scope, keys)
            for index, key, entry in zip(chunk, keys, stored, strict=True):
                delta = self._emitted.get(key)
                if delta and delta.scope == scope:
                    yield index, Entry.after(delta)
                else:
                    yield index, entry or _NO_ENTRY

    def _first_row(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> bool:
        """Whether it is admitted. A row that its digest proves unchanged is taken on trust."""
        if self._is_set_aside(poll, rows, index):
            return False
        before = _view_before(poll, entry)
        if before is not None and poll.comparer.digest(before) == rows.digests[index]:
            self._unchanged(poll, rows, index)
            return True
        after = poll.checked_view(rows.keys[index], rows.contents[index], rows.digests[index])
        if after is None:
            self._damaged(poll, rows, index)
            return False
        self._admit(poll, rows, index, entry, before, after)
        return True

    def _is_set_aside(self, poll: OpenPoll, rows: Rows, index: int) -> bool:
        stamp, key = rows.stamps.get(index, _PLAIN), rows.keys[index]
        if stamp.kind not in _NOT_ADMITTED:
            return False
        if key != KEYLESS and not poll.owns(key):
            self._damaged(poll, rows, index)
        elif stamp.kind == "held":
            poll.counts.held += 1
        else:
            poll.counts.quarantined += 1
            self._quarantine(poll, rows, index, stamp.reason or "the row is invalid")
        return True

    def _repeated_row(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        """Count a duplicate. An admitted first row equals the entry, so it need not be kept."""
        key, content, digest = rows.keys[index], rows.contents[index], rows.digests[index]
        if rows.stamps.get(index, _PLAIN).kind in _NOT_ADMITTED:
            sound = poll.owns(key)
        else:
            sound = poll.checked_view(key, content, digest) is not None
        if not sound:
            self._damaged(poll, rows, index)
            return
        poll.counts.duplicates += 1
        first = poll.set_aside.get(key)
        if first is None:
            same = _digest(poll, _view_before(poll, entry)) == digest
        else:
            same = first == sha256(content).digest()
        if not same:
            poll.counts.conflicts += 1
            self._quarantine(poll, rows, index, _DIFFERS)

    def _cursor_row(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        if self._is_set_aside(poll, rows, index):
            return
        stamp = rows.stamps.get(index, _PLAIN)
        gone = stamp.kind == "deleted"
        digest = None if gone else rows.digests[index]
        after = poll.checked_view(rows.keys[index], rows.contents[index], digest)
        if after is None or not (stamp.order and stamp.order.isprintable()):
            self._damaged(poll, rows, index)
            return
        ours, last = _rank(poll, stamp.order), _rank(poll, entry.order)
        if ours < last and _is_absurd(poll, last) and not _is_absurd(poll, ours):
            last = rank(None)
        before = _view_before(poll, entry)
        same = _digest(poll, before) == digest
        if ours == last and not same:
            poll.counts.quarantined += 1
            self._quarantine(poll, rows, index, _DRIFT)
        elif ours <= last:
            poll.counts.duplicates += 1
        elif gone and same:
            poll.counts.unchanged += 1
        elif gone:
            self._delete_marked(poll, rows, index, entry)
        elif same:
            self._unchanged(poll, rows, index)
        else:
            self._admit(poll, rows, index, entry, before, after)

    def _delete_marked(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        poll.counts.deleted += 1
        key, offset = rows.keys[index], rows.offsets[index]
        self._emit(poll, key, offset, entry, rows.stamps[index])

    def _unchanged(self, poll: OpenPoll, rows: Rows, index: int) -> None:
        poll.counts.unchanged += 1
        key = rows.keys[index]
        if key not in self._emitted:
            self.step.refreshed.append((poll.begin.scope, key, rows.digests[index]))
            self.digests[poll.begin.scope][key] = rows.digests[index]

    def _damaged(self, poll: OpenPoll, rows: Rows, index: int) -> None:
        """Quarantine a damaged row. Its key is in doubt, so its poll will delete nothing."""
        poll.damaged += 1
        poll.counts.quarantined += 1
        self._quarantine(poll, rows, index, _DAMAGED)

    def _admit(
        self, poll: OpenPoll, rows: Rows, index: int, entry: Entry, before: View | None, after: View
    ) -> None:
        changed: list[str] = []
        if before is None:
            poll.counts.new += 1
        else:
            poll.counts.changed += 1
            changed = changed_fields(before, after)
        stamp = rows.stamps.get(index, _PLAIN)
        row = rows.contents[index], rows.digests[index]
        self._emit(poll, rows.keys[index], rows.offsets[index], entry, stamp, row, changed)

    def _emit(
        self,
        poll: OpenPoll,
        key: bytes,
        offset: int,
        entry: Entry,
        stamp: Stamp = _PLAIN,
        after: tuple[bytes, bytes] | tuple[None, None] = (None, None),
        changed: list[str] | None = None,
    ) -> None:
        """`after` is the row and its digest. Without it, the delta is a delete."""
        change = key, offset, entry, after[0], after[1], changed or [], stamp
        self._add_deltas(poll, [key], [after[1]], [change])

    def _add_deltas(
        self,
        poll: OpenPoll,
        keys: list[bytes],
        digests: Sequence[bytes | None],
        changes: Iterable[Change],
    ) -> None:
        deltas = build_deltas(poll, self._place.partition, self.seq, changes, self.step.carried)
        self.seq += len(deltas)
        self.step.deltas += deltas
        self._emitted.update(zip(keys, deltas, strict=True))
        self.digests[poll.begin.scope].update(zip(keys, digests, strict=True))

    def _late(self, rows: Rows) -> None:
        """Quarantine a closed cursor poll's rows. A later snapshot makes up for a closed one."""
        for index, stamp in rows.stamps.items():
            if stamp.order is not None and stamp.kind != "held":
                self._quarantine(None, rows, index, _LATE)

    def _quarantine(self, poll: OpenPoll | None, rows: Rows, index: int, reason: str) -> None:
        offset, key = rows.offsets[index], rows.keys[index]
        record = self._place.quarantined(
            "snapshots",
            offset,
            reason,
            rows.contents[index],
            scope=poll.begin.scope if poll else "",
            key=poll.named(key) if poll and poll.owns(key) else None,
            poll_id=rows.poll_id,
            polled_at=poll.begin.polled_at if poll else None,
            line=rows.stamps.get(index, _PLAIN).line,
        )
        self.step.quarantine.append(record)


class Rereader(StepBuilder):
    """Takes the rows that were handled before a recovery: it counts them, and emits nothing.

    The state already holds what they gave, and perhaps later rows too, so none counts as a change.
    """

    def _admit_in_bulk(self, poll: OpenPoll, rows: Rows, indexes: list[int]) -> bool:
        return False

    def _unchanged(self, poll: OpenPoll, rows: Rows, index: int) -> None:
        poll.counts.unchanged += 1

    def _admit(
        self, poll: OpenPoll, rows: Rows, index: int, entry: Entry, before: View | None, after: View
    ) -> None:
        self._unchanged(poll, rows, index)

    def _delete_marked(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        self._unchanged(poll, rows, index)

    def _quarantine(self, poll: OpenPoll | None, rows: Rows, index: int, reason: str) -> None:
        """Do nothing: the record was published before the checkpoint passed the row."""


def _view_before(poll: OpenPoll, entry: Entry) -> View | None:
    return None if entry.row is None else poll.comparer.view_of(entry.row.encode())


def _digest(poll: OpenPoll, view: View | None) -> bytes | None:
    return None if view is None else poll.comparer.digest(view)


def _is_absurd(poll: OpenPoll, order: Rank) -> bool:
    """Whether a time lies a year ahead. An older release admitted such rows."""
    in_a_year = moment(poll.begin.backfilled_at or poll.begin.polled_at) + _YEAR_SECONDS
    return is_ahead(order, in_a_year, counts_time=False)


def _rank(poll: OpenPoll, order: str | None) -> Rank:
    try:
        return rank(order, poll.comparer.policy.date_order)
    except BadRow:  # it was admitted under a `date_order` that has since been removed
        return rank(None)
