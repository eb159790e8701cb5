"""What a differ remembers of a poll between its two markers."""

from typing import Any

import msgspec
from msgspec.structs import replace

from streams.core.errors import BadRow
from streams.core.protocol.checkpoint import Checkpoint, Tally
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import (
    Counts,
    Outcome,
    PartitionId,
    Report,
    identity,
)
from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.canonical import parse
from streams.core.rows.keys import decode_key, encode_key, key_of
from streams.core.rows.policy import compiled_policy
from streams.stages.differ.poll_life import PollLife
from streams.stages.differ.seen_keys import SeenKeys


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
