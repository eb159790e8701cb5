"""The ledger's hash chains: one for each partition's entries, and one for a feed's decisions. An
entry's hash covers its rows by their own hashes.
"""

from binascii import hexlify
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import msgspec

from streams.core.protocol.records import DeltaRecord, identity, row_hash

GENESIS = "0" * 64


class Head(msgspec.Struct, frozen=True):
    """The end of a chain."""

    seq: int = 0
    hash: str = GENESIS


class LedgerEntry(msgspec.Struct, gc=False):
    delta: DeltaRecord
    before_sha256: str | None
    after_sha256: str | None
    hash: str


def link(previous_hash: str, delta_id: str) -> str:
    return sha256((previous_hash + delta_id).encode()).hexdigest()


def links(head: Head, delta_ids: Iterable[bytes]) -> list[bytes]:
    """The hashes of the entries that follow `head`: `link` for many, in bytes."""
    last = bytes.fromhex(head.hash)
    return [last := sha256(hexlify(last + delta_id)).digest() for delta_id in delta_ids]


def flaw(previous: Head, entry: LedgerEntry) -> str | None:
    """What is wrong with the entry that comes after `previous`, if anything."""
    delta = entry.delta
    if delta.seq != previous.seq + 1:
        return f"seq {previous.seq + 1} is missing; the next entry is {delta.seq}"
    if reason := content_flaw(entry):
        return reason
    if link(previous.hash, delta.id) != entry.hash:
        return "its hash does not follow from the entry before it"
    return None


def content_flaw(entry: LedgerEntry) -> str | None:
    """What in the entry does not match its id, if anything. Erased rows count by their hashes."""
    delta = entry.delta
    if not delta.content_erased:
        if row_hash(delta.before) != entry.before_sha256:
            return "its `before` row does not match its hash"
        if row_hash(delta.after) != entry.after_sha256:
            return "its `after` row does not match its hash"
    if delta.id_with(entry.before_sha256, entry.after_sha256) != delta.id:
        return "its content does not match its id"
    return None


class Statement(msgspec.Struct, frozen=True, kw_only=True):
    """What was decided. It never holds a row's content, which could not be erased from here."""

    at: str
    by: str
    """The user that it claims to come from."""
    reason: str
    detail: dict[str, Any]


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    feed: str
    number: int
    kind: str
    subject: str
    """What decisions of this kind are looked up by, if anything."""
    role: str
    """The database role that wrote it, which PostgreSQL checks. Empty in SQLite."""
    record: str
    """A `Statement`, as the JSON text that the hash covers."""
    hash: str

    @property
    def statement(self) -> Statement:
        return msgspec.json.decode(self.record, type=Statement)

    def hash_after(self, previous_hash: str) -> str:
        """The hash that this decision must have."""
        parts = self.feed, self.number, self.kind, self.subject, self.role, self.record
        return link(previous_hash, identity("decision/1", *parts))
