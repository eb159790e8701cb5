"""What the differ puts out: deltas, poll reports and quarantine records."""

from hashlib import sha256
from typing import Any, Literal

import msgspec

from streams.core.protocol.messages import Document, Window

Op = Literal["new", "changed", "deleted"]
Outcome = Literal[
    "finished", "not_modified", "failed", "superseded", "expired", "incomplete", "lost", "held_back"
]
COMPLETE: tuple[Outcome, ...] = ("finished", "not_modified")
ERASURE_POLL = "erasure-"
"""How the id of an erasure's poll begins."""
_encode = msgspec.json.Encoder(order="sorted").encode


def identity(*parts: Any) -> str:
    """The SHA-256 of `parts` as a canonical JSON array."""
    return sha256(_encode(parts)).hexdigest()


def row_hash(row: str | None) -> str | None:
    return None if row is None else sha256(row.encode()).hexdigest()


class DeltaRecord(msgspec.Struct, gc=False):
    """A delta as it is stored and sent: its rows are JSON text."""

    feed: str
    epoch: int
    scope: str
    key: dict[str, str]
    op: Op
    version: int
    partition: int
    seq: int
    id: str
    before: str | None
    after: str | None
    changed_fields: list[str]
    fingerprint: str | None
    previous_fingerprint: str | None
    policy_id: str
    poll_id: str
    polled_at: str
    source_offset: int
    order: str | None = None
    document: Document | None = None

    @property
    def content_erased(self) -> bool:
        """Whether its rows were erased after it was made, so that they no longer match its id."""
        return False

    @property
    def erased(self) -> bool:
        """Whether its rows hold only the key: they were erased, or it is an erasure's delete."""
        return self.content_erased or self.poll_id.startswith(ERASURE_POLL)

    @property
    def key_bytes(self) -> bytes:
        return _encode([self.scope, *self.key.values()])  # `encode_key`, without its call

    def id_with(self, before_sha256: str | None, after_sha256: str | None) -> str:
        """The id that this content must have. The rows count through their hashes."""
        return identity(
            "delta/1",
            self.feed,
            self.epoch,
            self.partition,
            self.seq,
            self.scope,
            self.key,
            self.op,
            self.version,
            before_sha256,
            after_sha256,
            self.changed_fields,
            self.fingerprint,
            self.previous_fingerprint,
            self.policy_id,
            self.poll_id,
            self.polled_at,
            self.source_offset,
            self.order,
            self.document,
        )

    def expected_id(self) -> str:
        return self.id_with(row_hash(self.before), row_hash(self.after))


class ErasedDelta(DeltaRecord, gc=False):
    """A delta whose content was erased. Each of its rows holds the key's fields alone."""

    @property
    def content_erased(self) -> bool:
        return True

    @classmethod
    def of(cls, delta: DeltaRecord) -> "ErasedDelta":
        erased = cls(*msgspec.structs.astuple(delta))
        erased.before = None if delta.op == "new" else key_row(delta.key)
        erased.after = None if delta.op == "deleted" else key_row(delta.key)
        return erased


def key_row(key: dict[str, str]) -> str:
    """The row that stands in for erased content."""
    return _encode(key).decode()


class Counts(msgspec.Struct, kw_only=True):
    new: int = 0
    changed: int = 0
    unchanged: int = 0
    deleted: int = 0
    duplicates: int = 0
    quarantined: int = 0
    held: int = 0
    conflicts: int = 0
    """The duplicates that differ from the first row with their key."""
    deletes_held: int = 0
    missing: int = 0
    """The known keys that a snapshot lacked, yet was not allowed to delete."""

    @property
    def rows(self) -> int:
        admitted = self.new + self.changed + self.unchanged
        return admitted + self.duplicates + self.quarantined + self.held


class Report(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one poll went on one partition."""

    id: str
    feed: str
    epoch: int
    partition: int
    partitions: int
    poll_id: str
    scope: str
    outcome: Outcome
    reason: str | None
    counts: Counts
    policy: str
    polled_at: str
    finished_at: str
    seq: int
    """The partition's last `seq` when the poll closed."""
    next_offset: int
    """The first snapshot offset that was not yet handled."""
    resume_offset: int
    """Where to read from, to learn again what the polls that were still open have seen."""
    backfilled_at: str | None = None
    """The real time of the poll, if `polled_at` is a past time that was given."""
    erased: list[str] = []
    """The keys that the poll erased, so that a restored ledger learns of it."""
    window: Window | None = None
    """The days that the snapshot covered. It says nothing of the keys outside them."""


class Quarantined(msgspec.Struct, frozen=True, kw_only=True):
    """A row, or a whole message, that was set aside."""

    id: str
    feed: str
    epoch: int
    topic: str
    """Which of the feed's topics it came from: `snapshots`, `deltas`, `polls` or `quarantine`."""
    partition: int
    source_offset: int
    reason: str
    raw: bytes
    scope: str = ""
    key: dict[str, str] | None = None
    poll_id: str | None = None
    polled_at: str | None = None
    line: int | None = None
    row_index: int = 0
    """Which row of the block at `source_offset` it was."""

    @property
    def in_words(self) -> str:
        return f"quarantined{f' (line {self.line})' if self.line else ''}: {self.reason}"


class PartitionId(msgspec.Struct, frozen=True):
    """One partition of one epoch of a feed."""

    feed: str
    epoch: int
    number: int

    @classmethod
    def of(cls, record: DeltaRecord | Report) -> "PartitionId":
        return cls(record.feed, record.epoch, record.partition)

    @property
    def columns(self) -> tuple[str, int, int]:
        return self.feed, self.epoch, self.number

    def report(self, poll_id: str, **fields: Any) -> Report:
        return Report(
            id=identity("report/1", *self.columns, poll_id),
            feed=self.feed,
            epoch=self.epoch,
            partition=self.number,
            poll_id=poll_id,
            **fields,
        )

    def quarantined(
        self, topic: str, offset: int, reason: str, raw: bytes, row_index: int = 0, **known: Any
    ) -> Quarantined:
        where = (offset, row_index) if row_index else (offset,)
        return Quarantined(
            id=identity("quarantine/1", self.feed, self.epoch, topic, self.number, *where),
            row_index=row_index,
            feed=self.feed,
            epoch=self.epoch,
            topic=topic,
            partition=self.number,
            source_offset=offset,
            reason=reason,
            raw=raw,
            **known,
        )

    def undecodable(self, topic: str, offset: int, raw: bytes) -> Quarantined:
        reason = (
            f"the message at offset {offset} of {self.feed}.{topic}, partition {self.number}, "
            f"cannot be decoded ({len(raw)} bytes): find out what else writes to this topic"
        )
        return self.quarantined(topic, offset, reason, raw[:65_536])


def delta_object(delta: DeltaRecord) -> dict[str, Any]:
    """The delta's fields, for msgspec to encode. Its rows keep the source's own spelling."""
    fields = msgspec.structs.asdict(delta)
    fields["before"] = delta.before and msgspec.Raw(delta.before)
    fields["after"] = delta.after and msgspec.Raw(delta.after)
    if delta.order is None:
        del fields["order"]
    if delta.document is None:
        del fields["document"]
    return fields | {"erased": True} if delta.erased else fields
