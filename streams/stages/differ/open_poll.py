"""What a differ remembers of a poll between its two markers, and which marker closes it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from streams.core.errors import BadRow
from streams.core.protocol.checkpoint import Checkpoint, Tally
from streams.core.protocol.messages import Begin, End, Marker
from streams.core.protocol.records import (
    Counts,
    Outcome,
    PartitionId,
    Report,
    identity,
)
from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.canonical import parse
from streams.core.rows.keys import KEYLESS, decode_key, encode_key, key_of
from streams.core.rows.policy import compiled_policy

SET_KEYS_MAX = 1_200_000
"""Just short of the size at which a set's table doubles to 64 MiB."""
_BUCKETS = 1 << 16
_BUCKETS_MIN = 1 << 13
# A poller stores its cursor only within the time allowed, by its own clock. The grace keeps a
# poll open until that is surely over, by the broker's.
CURSOR_GRACE_MS = 600_000
SUPERSEDED = "a later poll began"


class SeenKeys(set[bytes]):
    """A set, at about 115 bytes a key. Beyond a limit, keys are packed at their own length.

    Those are lines in a text for each bucket of hashes, which is slower to search, and as exact.
    """

    def __init__(self, partitions: int = 1) -> None:
        """Several partitions share half of `SET_KEYS_MAX`: their clients' buffers take the rest."""
        self._keys_max = SET_KEYS_MAX // (2 * partitions if partitions > 1 else 1)
        self._bucket_count = max(_BUCKETS // max(partitions, 1), _BUCKETS_MIN)
        self._buckets: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(b"\n"))

    def see(self, keys: list[bytes]) -> set[int]:
        """Take note of some keys, and give the indexes of those that were seen before."""
        is_full = len(self) >= self._keys_max
        if not is_full and self.isdisjoint(keys):
            expected = len(self) + len(keys)
            self.update(keys)
            if len(self) == expected and KEYLESS not in self:
                return set()
            self.difference_update(keys)
        repeats = set()
        for index, key in enumerate(keys):
            if key in self:
                repeats.add(index)
            elif key == KEYLESS:
                continue
            elif not is_full or b"\n" in key:  # only a damaged message's key has a line feed
                self.add(key)
            elif b"\n%b\n" % key in (bucket := self._buckets[hash(key) % self._bucket_count]):
                repeats.add(index)
            else:
                bucket += key + b"\n"
        return repeats

    def lacking(self, keys: Iterable[bytes]) -> Iterable[bytes]:
        """Those of some sound keys that were not seen."""
        others, buckets = filterfalse(self.__contains__, keys), self._buckets
        if not buckets:
            return others
        count = self._bucket_count
        return [key for key in others if b"\n%b\n" % key not in buckets[hash(key) % count]]


class PollLife:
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


Poll = TypeVar("Poll", bound=PollLife)


class Closing(NamedTuple, Generic[Poll]):
    poll: Poll
    outcome: Outcome
    reason: str | None


def opened_by(marker: Marker, open_polls: Mapping[str, PollLife]) -> Begin | None:
    """The poll that `marker` opens. A second copy of a begin marker opens none."""
    message = marker.message
    return message if isinstance(message, Begin) and message.poll_id not in open_polls else None


def closed_by(marker: Marker, open_polls: Mapping[str, Poll]) -> list[Closing[Poll]]:
    """The polls that `marker` closes, oldest first. Their later messages are to be ignored."""
    if isinstance(marker.message, Begin) and not opened_by(marker, open_polls):
        return []
    outcomes = ((poll, poll.outcome_at(marker)) for poll in open_polls.values())
    return [Closing(poll, *outcome) for poll, outcome in outcomes if outcome]


class OpenPoll(PollLife):
    def __init__(self, begin: Begin, offset: int, timestamp_ms: int, earlier: Tally) -> None:
        """`earlier` counts the deltas that the poll gave before a recovery."""
        super().__init__(begin, offset, timestamp_ms)
        self.comparer = compiled_policy(begin.policy)
        self.policy_id = self.comparer.id.hex()
        self._hasher = BulkHasher(self.comparer, begin.scope, begin.key_fields)
        self.seen = SeenKeys(begin.partitions)
        self.approved: set[bytes] = set()
        self.set_aside: dict[bytes, bytes] = {}
        """The hash of each key's first row, where that row was not admitted."""
        self.counts = Counts(new=earlier.new, changed=earlier.changed, deleted=earlier.deleted)
        self._earlier = earlier

    @property
    def tally(self) -> Tally:
        return Tally(self.counts.new, self.counts.changed, self.counts.deleted)

    def report(
        self, place: PartitionId, outcome: Outcome, reason: str | None, at: str, to: Checkpoint
    ) -> Report:
        """The poll's report, if it is closed `at` that time and the differ has come `to` there."""
        begin = self.begin
        return Report(
            id=identity("report/1", place.feed, place.epoch, place.partition, begin.poll_id),
            feed=place.feed,
            epoch=place.epoch,
            partition=place.partition,
            partitions=begin.partitions,
            poll_id=begin.poll_id,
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

    def checked_view(
        self, key: bytes, content: bytes, digest: bytes | None
    ) -> dict[str, Any] | None:
        """A row's view, if its content bears out its message's key and, if given, its digest."""
        begin = self.begin
        try:
            fields = parse(content)
            if len(content) > begin.row_bytes or key != key_of(
                fields, begin.scope, begin.key_fields
            ):
                return None
        except BadRow:
            return None
        view = self.comparer.view(fields, strict=False)
        return view if digest is None or digest == self.comparer.digest(view) else None

    def changed_fields(
        self,
        contents: list[bytes],
        befores: list[str | None],
        claimed: tuple[list[bytes], list[bytes]] | None,
    ) -> list[list[str]] | None:
        """For each of these rows, the fields in which it differs from its key's last row, if any.

        `claimed` is their messages' keys and digests, unless those are trusted. Returns None unless
        every row would pass `checked_view`, and is new or changed.
        """
        known = [at for at, before in enumerate(befores) if before is not None]
        changed: list[list[str]] = [[] for _ in contents]
        if not (claimed or known):
            return changed
        if max(map(len, contents)) > self.begin.row_bytes:
            return None
        if not claimed:
            views = self._hasher.views(contents)
        else:
            keys, digests, _, views = self._hasher.hash(contents)
            if (keys, digests) != claimed:
                return None
        if views is None:
            return None
        earlier = [before.encode() for before in befores if before is not None]
        found = self._hasher.changed_fields(earlier, [views[at] for at in known])
        if found is None or not all(found):
            return None
        for at, fields in zip(known, found, strict=True):
            changed[at] = fields
        return changed
