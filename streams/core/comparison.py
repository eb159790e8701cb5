"""The differ's work on rows: each is compared with the last one emitted under its key."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import compress, count
from operator import ne

from streams.core.checkpoint import Checkpoint, Entry, State, Step
from streams.core.errors import BadRow
from streams.core.keys import KEYLESS
from streams.core.messages import Rows, Stamp, Undecodable
from streams.core.open_poll import OpenPoll
from streams.core.order import Rank, rank
from streams.core.policy import changed_fields, fingerprint_in
from streams.core.records import DeltaRecord, Op, Place

READ_KEYS_MAX = 1000
_PLAIN = Stamp()
_NO_ENTRY = Entry(0, None, None, None)
_DIFFERS = "an earlier row of this poll has the same key and other content; that row was kept"
_DRIFT = "drift: the row changed while its `order` value stayed the same"
_LATE = "the row arrived after its poll had run out of time: poll once with --rewind"


class Comparison:
    """Gathers one step. It sees the stored state, overlaid with the step's own deltas."""

    def __init__(self, place: Place, state: State, checkpoint: Checkpoint) -> None:
        self.step = Step()
        self.seq = checkpoint.seq
        self._place = place
        self._state = state
        self._handled = checkpoint.offset
        self._emitted: dict[bytes, DeltaRecord] = {}

    def undecodable(self, message: Undecodable) -> None:
        if message.offset >= self._handled:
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
        repeats = poll.see(rows.keys)
        suspects = sorted(repeats.union(rows.stamps, self._unproven(poll, rows)))
        poll.counts.unchanged += len(rows.keys) - len(suspects)
        for index, entry in self._with_entries(poll, rows, suspects):
            if index in repeats:
                self._repeated_row(poll, rows, index, entry)
            elif self._is_set_aside(poll, rows, index):
                poll.set_aside[rows.keys[index]] = sha256(rows.contents[index]).digest()
            elif rows.offsets[index] < self._handled:
                poll.counts.unchanged += 1
            else:
                self._admit(poll, rows, index, entry)

    def delete(self, poll: OpenPoll, keys: list[bytes], offset: int) -> None:
        for key, entry in zip(keys, self._state.entries(poll.begin.scope, keys), strict=True):
            poll.counts.deleted += 1
            self._emit(poll, key, offset, entry or _NO_ENTRY, "deleted")

    def _unproven(self, poll: OpenPoll, rows: Rows) -> list[int]:
        """The rows, of those not yet handled, that no stored digest proves to be unchanged."""
        start = bisect_left(rows.offsets, self._handled)
        keys = rows.keys[start:]
        if not keys:
            return []
        stored = self._state.digests(poll.begin.scope, keys)
        if self._emitted and not self._emitted.keys().isdisjoint(keys):
            return list(range(start, len(rows.keys)))
        return list(compress(count(start), map(ne, stored, rows.digests[start:])))

    def _with_entries(
        self, poll: OpenPoll, rows: Rows, indexes: Sequence[int]
    ) -> Iterator[tuple[int, Entry]]:
        for start in range(0, len(indexes), READ_KEYS_MAX):
            chunk = indexes[start : start + READ_KEYS_MAX]
            keys = [rows.keys[index] for index in chunk]
            stored = self._state.entries(poll.begin.scope, keys)
            for index, key, entry in zip(chunk, keys, stored, strict=True):
                delta = self._emitted.get(key)
                yield index, Entry.after(delta) if delta else entry or _NO_ENTRY

    def _is_set_aside(self, poll: OpenPoll, rows: Rows, index: int) -> bool:
        stamp = rows.stamps.get(index, _PLAIN)
        if stamp.kind == "held":
            poll.counts.held += 1
        elif stamp.kind == "invalid":
            poll.counts.quarantined += 1
            self._quarantine(poll, rows, index, stamp.reason or "the row is invalid")
        else:
            return False
        return True

    def _repeated_row(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        """A first row that was admitted equals the entry under the policy, so none is kept."""
        poll.counts.duplicates += 1
        first = poll.set_aside.get(rows.keys[index])
        if first is None:
            same = self._digest_of(poll, entry) == rows.digests[index]
        else:
            same = first == sha256(rows.contents[index]).digest()
        if not same:
            poll.counts.conflicts += 1
            self._quarantine(poll, rows, index, _DIFFERS)

    def _cursor_row(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        if self._is_set_aside(poll, rows, index):
            return
        stamp = rows.stamps.get(index, _PLAIN)
        gone = stamp.kind == "deleted"
        ours, last = _rank(poll, stamp.order), _rank(poll, entry.order)
        if ours == last and self._digest_of(poll, entry) != (None if gone else rows.digests[index]):
            poll.counts.quarantined += 1
            self._quarantine(poll, rows, index, _DRIFT)
        elif ours <= last:
            poll.counts.duplicates += 1
        elif rows.offsets[index] < self._handled or (gone and entry.row is None):
            poll.counts.unchanged += 1
        elif gone:
            poll.counts.deleted += 1
            self._emit(poll, rows.keys[index], rows.offsets[index], entry, "deleted", stamp)
        else:
            self._admit(poll, rows, index, entry)

    def _admit(self, poll: OpenPoll, rows: Rows, index: int, entry: Entry) -> None:
        key, content, digest = rows.keys[index], rows.contents[index], rows.digests[index]
        op: Op = "new"
        changed: list[str] = []
        if entry.row is None:
            poll.counts.new += 1
        else:
            comparer = poll.comparer
            before = comparer.view_of(entry.row.encode())
            if comparer.digest(before) == digest:
                poll.counts.unchanged += 1
                if key not in self._emitted:
                    self.step.refreshed.append((poll.begin.scope, key, digest))
                return
            poll.counts.changed += 1
            op, changed = "changed", changed_fields(before, comparer.view_of(content))
        stamp = rows.stamps.get(index, _PLAIN)
        after = content.decode(), fingerprint_in(digest)
        self._emit(poll, key, rows.offsets[index], entry, op, stamp, after, changed)

    def _emit(
        self,
        poll: OpenPoll,
        key: bytes,
        offset: int,
        entry: Entry,
        op: Op,
        stamp: Stamp = _PLAIN,
        after: tuple[str, str] | tuple[None, None] = (None, None),
        changed: list[str] | None = None,
    ) -> None:
        self.seq += 1
        begin = poll.begin
        delta = DeltaRecord(
            feed=begin.feed,
            epoch=begin.epoch,
            scope=begin.scope,
            key=poll.named(key),
            op=op,
            version=entry.version + 1,
            partition=self._place.partition,
            seq=self.seq,
            id="",
            before=entry.row,
            after=after[0],
            changed_fields=changed or [],
            fingerprint=after[1],
            previous_fingerprint=entry.fingerprint,
            policy_id=poll.policy_id,
            poll_id=begin.poll_id,
            polled_at=begin.polled_at,
            source_offset=offset,
            order=stamp.order,
            document=stamp.document,
        )
        delta.id = delta.expected_id()
        self._emitted[key] = delta
        self.step.deltas.append(delta)

    def _digest_of(self, poll: OpenPoll, entry: Entry) -> bytes | None:
        if entry.row is None:
            return None
        return poll.comparer.digest(poll.comparer.view_of(entry.row.encode()))

    def _late(self, rows: Rows) -> None:
        """A later snapshot makes up for a closed one. Nothing makes up for a cursor poll's rows."""
        for index, stamp in rows.stamps.items():
            if stamp.order is not None and stamp.kind != "held":
                self._quarantine(None, rows, index, _LATE)

    def _quarantine(self, poll: OpenPoll | None, rows: Rows, index: int, reason: str) -> None:
        offset, key = rows.offsets[index], rows.keys[index]
        if offset < self._handled:
            return
        record = self._place.quarantined(
            "snapshots",
            offset,
            reason,
            rows.contents[index],
            scope=poll.begin.scope if poll else "",
            key=poll.named(key) if poll and key != KEYLESS else None,
            poll_id=rows.poll_id,
            polled_at=poll.begin.polled_at if poll else None,
            line=rows.stamps.get(index, _PLAIN).line,
        )
        self.step.quarantine.append(record)


def _rank(poll: OpenPoll, order: str | None) -> Rank:
    try:
        return rank(order, poll.comparer.policy.date_order)
    except BadRow:  # it was admitted under a `date_order` that has since been removed
        return rank(None)
