"""What a differ remembers of a poll between its two markers, and which marker closes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from streams.core.errors import BadRow
from streams.core.protocol.checkpoint import Checkpoint, Entry, Tally
from streams.core.protocol.delta_batch import DeltaBatch, Origin
from streams.core.protocol.digests import GONE, SEEN, UNPROVEN, DigestMap
from streams.core.protocol.messages import Begin, End, Marker, Rows
from streams.core.protocol.records import (
    Counts,
    Outcome,
    PartitionId,
    Report,
    key_row,
)
from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.canonical import parse
from streams.core.rows.keys import KEYLESS, decode_key, encode_key
from streams.core.rows.policy import compiled_policy

# A poller stores its cursor only within the time allowed, by its own clock. The grace keeps a
# poll open until that is surely over, by the broker's.
CURSOR_GRACE_MS = 600_000
SUPERSEDED = "a later poll began"


class BegunPoll:
    """A poll from its begin marker on. Whoever reads its rows counts them here."""

    def __init__(self, begin: Begin, offset: int, timestamp_ms: int) -> None:
        self.begin = begin
        self.offset = offset
        self.deadline_ms = timestamp_ms + begin.time_allowed_ms + begin.cursor * CURSOR_GRACE_MS
        self.received = 0
        self.damaged = 0
        """How many of its messages no poller can have written."""

    def outcome_at(self, marker: Marker) -> tuple[Outcome, str | None] | None:
        """The outcome with which `marker` closes this poll, and why; None if it stays open."""
        message, overran = marker.message, marker.timestamp_ms > self.deadline_ms
        if isinstance(message, End):
            return self._ended(message, overran) if message.poll_id == self.begin.poll_id else None
        if message.scope == self.begin.scope and not self.begin.cursor:
            return "superseded", SUPERSEDED
        return ("expired", "its poller never ended it") if overran else None

    def _ended(self, end: End, overran: bool) -> tuple[Outcome, str | None]:
        if end.outcome == "failed":
            return end.outcome, end.reason
        if overran:
            return "expired", "it overran its time: raise `poll_time` under [limits]"
        unread = end.outcome == "not_modified" and not self.received
        if self.received != end.rows and not unread:
            sent = f"{end.rows} rows were sent to this partition"
            return "incomplete", f"{sent}, and {self.received} arrived"
        if self.damaged:
            damaged = f"{self.damaged} of its messages were damaged"
            return "incomplete", f"{damaged}, and are in quarantine"
        return end.outcome, end.reason


Poll = TypeVar("Poll", bound=BegunPoll)


class Closing(NamedTuple, Generic[Poll]):
    poll: Poll
    outcome: Outcome
    reason: str | None


def opened_by(marker: Marker, open_polls: Mapping[str, BegunPoll]) -> Begin | None:
    """The poll that `marker` opens. A second copy of a begin marker opens none."""
    message = marker.message
    return message if isinstance(message, Begin) and message.poll_id not in open_polls else None


def closed_by(marker: Marker, open_polls: Mapping[str, Poll]) -> list[Closing[Poll]]:
    """The polls that `marker` closes, oldest first. Their later messages are to be ignored."""
    if isinstance(marker.message, Begin) and not opened_by(marker, open_polls):
        return []
    outcomes = ((poll, poll.outcome_at(marker)) for poll in open_polls.values())
    return [Closing(poll, *outcome) for poll, outcome in outcomes if outcome]


class OpenPoll(BegunPoll):
    """What a differ remembers of a poll between its two markers."""

    def __init__(
        self,
        begin: Begin,
        marker: Marker,
        partition: PartitionId,
        dict_keys_max: int,
        earlier: Tally,
    ) -> None:
        """`earlier` counts the deltas that the poll gave before a recovery."""
        super().__init__(begin, marker.offset, marker.timestamp_ms)
        self.comparer = compiled_policy(begin.policy)
        self.hasher = BulkHasher(self.comparer, begin.scope, begin.key_fields)
        self.origin = Origin(
            partition,
            begin.scope,
            tuple(begin.key_fields),
            self.comparer.id.hex(),
            begin.poll_id,
            begin.polled_at,
        )
        self.dict_keys_max = dict_keys_max
        self.digests: DigestMap | None = None
        """The scope's live keys. Those that the poll has had a row for are marked as seen."""
        self.is_first = False
        """Whether the scope had no entry but for those of the keys in `digests`."""
        self.approved: set[bytes] = set()
        self.erased: set[bytes] = set()
        """The keys that were erased since it began, which its poller may not know of."""
        self.set_aside: dict[bytes, bytes] = {}
        """The hash of each key's first row, where that row was not admitted."""
        self.counts = Counts(new=earlier.new, changed=earlier.changed, deleted=earlier.deleted)
        self._earlier = earlier

    @property
    def tally(self) -> Tally:
        return Tally(self.counts.new, self.counts.changed, self.counts.deleted)

    def report(self, outcome: Outcome, reason: str | None, at: str, to: Checkpoint) -> Report:
        """The poll's report, if it is closed `at` that time and the differ has come `to` there."""
        begin = self.begin
        return self.origin.partition.report(
            begin.poll_id,
            partitions=begin.partitions,
            scope=begin.scope,
            outcome=outcome,
            reason=reason,
            counts=self._each_row_once(),
            policy=begin.policy,
            polled_at=begin.polled_at,
            finished_at=at,
            seq=to.seq,
            next_offset=to.offset,
            resume_offset=to.resume,
            backfilled_at=begin.backfilled_at,
            erased=[key.decode() for key in begin.erase if self.owns(key)],
            window=begin.window,
        )

    def _each_row_once(self) -> Counts:
        """The counts. A row that gave a delta, and was read again, was also counted as known."""
        counts, twice = self.counts, self._earlier.new + self._earlier.changed
        if self.begin.erase:  # its delete came from no row
            return counts
        if self.begin.cursor:
            left = counts.duplicates - twice - self._earlier.deleted
            # The row of a key that has been erased since looks unchanged instead.
            return replace(
                counts, duplicates=max(left, 0), unchanged=counts.unchanged + min(left, 0)
            )
        return replace(counts, unchanged=counts.unchanged - twice)

    def named(self, key: bytes) -> dict[str, str]:
        return dict(zip(self.begin.key_fields, decode_key(key)[1], strict=True))

    def owns(self, key: bytes) -> bool:
        """Whether a poller could have given this key to a row of this poll."""
        try:
            parts = decode_key(key)[1]
        except (msgspec.DecodeError, ValueError):
            return False
        begin = self.begin
        return len(parts) == len(begin.key_fields) and key == encode_key(begin.scope, parts)

    def note_foreign(self, batch: DeltaBatch) -> None:
        """Follow the deltas of a cursor poll or an erasure that overlaps with this snapshot."""
        origin = batch.origin
        if self.digests is None or origin.scope != self.origin.scope or origin is self.origin:
            return
        pairs = zip(self.digests.see(batch.keys), batch.fingerprints, strict=True)
        marks = [SEEN if old == SEEN else UNPROVEN if live else GONE for old, live in pairs]
        self.digests.update(batch.keys, marks)

    def identified(self, rows: Rows) -> "Block":
        """Give each row its key and, if it can be admitted, its fingerprint."""
        contents, limit = rows.contents, self.begin.row_bytes
        if rows.fingerprints is not None:
            block = Block(self, rows, rows.keys.copy(), rows.fingerprints.copy())
        else:
            aside = {at for at, stamp in rows.stamps.items() if stamp.kind in ("held", "invalid")}
            if aside or max(map(len, contents), default=0) > limit:
                kept = [
                    at for at, row in enumerate(contents) if at not in aside and len(row) <= limit
                ]
                block = Block(self, rows, [KEYLESS] * len(contents), [b""] * len(contents))
                hashed = self.hasher.hash([contents[at] for at in kept])
                for at, key, fingerprint in zip(kept, *hashed, strict=True):
                    block.keys[at], block.fingerprints[at] = key, fingerprint
            else:
                block = Block(self, rows, *self.hasher.hash(contents))
        if rows.stamps or self.begin.cursor or not all(block.keys):
            for index in range(len(contents)):
                block.check(index)
        return block


@dataclass
class Block:
    """A block of an open poll. Only a row that may become a delta's `after` has a fingerprint."""

    poll: OpenPoll
    rows: Rows
    keys: list[bytes]
    fingerprints: list[bytes]
    damaged: set[int] = field(default_factory=set)
    """The rows that no poller can have sent. They count as keyless."""

    def check(self, index: int) -> None:
        """Hold a row against its stamp, and take the key of one that the poller set aside."""
        stamp, is_cursor = self.rows.stamps.get(index), self.poll.begin.cursor
        if stamp and stamp.kind in ("held", "invalid"):
            key = self.keys[index] = self.rows.keys[index]
            sound = key == KEYLESS or self.poll.owns(key)
        elif is_cursor:
            sound = bool(self.keys[index] and stamp and stamp.order and stamp.order.isprintable())
        else:
            sound = bool(self.keys[index]) and not (stamp and stamp.kind == "deleted")
        if not sound:
            self.damaged.add(index)
            self.keys[index] = KEYLESS
        if not sound or (stamp and stamp.kind != "sound"):
            self.fingerprints[index] = b""

    def is_delete(self, index: int) -> bool:
        stamp = self.rows.stamps.get(index)
        return stamp is not None and stamp.kind == "deleted" and index not in self.damaged

    def problem(self, index: int) -> str | None:
        """Why a row has no fingerprint: by its stamp, or for what only parsing all of it shows."""
        if (stamp := self.rows.stamps.get(index)) and stamp.kind != "sound":
            return stamp.reason or "the row is invalid"
        try:
            self.poll.comparer.view(parse(self.rows.contents[index]))
        except BadRow as error:
            return str(error)
        return None

    def _is_blank(self, index: int, entry: Entry) -> bool:
        """Whether the entry was rebuilt from an erased delta, so that its fingerprint must tell."""
        return entry.row == key_row(self.poll.named(self.keys[index])).encode()

    def differences(self, indexes: list[int], entries: list[Entry]) -> list[list[str] | None]:
        """The fields in which each of these rows differs from its entry, or None if it does not.

        A new row and a delete differ in no field.
        """
        changes: list[list[str] | None] = [[]] * len(indexes)
        compared, befores, afters = [], [], []
        for number, (index, entry) in enumerate(zip(indexes, entries, strict=True)):
            if entry.fingerprint == self.fingerprints[index] and self._is_blank(index, entry):
                changes[number] = None
            elif entry.row is not None and self.fingerprints[index]:
                compared.append(number)
                befores.append(entry.row)
                afters.append(self.rows.contents[index])
            elif entry.row is None and not self.fingerprints[index]:
                changes[number] = None
        if not compared:
            return changes
        hasher, comparer, doubtful = self.poll.hasher, self.poll.comparer, {}
        changed = hasher.changed_fields(befores, afters)
        for number, before, fields in zip(compared, befores, changed, strict=True):
            changes[number] = fields
            if not fields:  # the same, or else the names that differ were too long to list
                doubtful[number] = before
        hashed = hasher.hash(list(doubtful.values())).fingerprints
        for (number, before), known in zip(doubtful.items(), hashed, strict=True):
            fingerprint = known or comparer.fingerprint(comparer.view_of(before))
            if fingerprint == self.fingerprints[indexes[number]]:
                changes[number] = None
        return changes
