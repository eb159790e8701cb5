"""The ledger's hashes: a chain for each partition's entries, and one for a feed's decisions.

An entry's hash covers its rows by their own hashes. Proofs use Merkle trees, as RFC 9162 defines
their roots, inclusion proofs and consistency proofs.
"""

from binascii import hexlify
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from streams.core.protocol.records import DeltaRecord, identity, row_hash

GENESIS = "0" * 64
EMPTY_ROOT = sha256().digest()

SubtreeRoot = Callable[[int, int], bytes]
"""Gives the root of the leaves from a start up to an end."""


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


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def split(size: int) -> int:
    """How many of `size` leaves are in the left subtree."""
    return 1 << ((size - 1).bit_length() - 1)


def root_of(hashes: Sequence[bytes]) -> bytes:
    """The root above some leaf hashes, or above the roots of equal, whole subtrees."""
    while len(hashes) > 1:
        hashes = [*map(node_hash, hashes[::2], hashes[1::2]), *hashes[len(hashes) & ~1 :]]
    return hashes[0] if hashes else EMPTY_ROOT


class Frontier:
    """A tree that grows leaf by leaf, and keeps only what its next root needs."""

    def __init__(self) -> None:
        self._size = 0
        self._peaks: list[bytes] = []

    def add(self, data: bytes) -> None:
        peak, size = leaf_hash(data), self._size
        while size & 1:
            peak, size = node_hash(self._peaks.pop(), peak), size >> 1
        self._peaks.append(peak)
        self._size += 1

    @property
    def root(self) -> bytes:
        root = self._peaks[-1] if self._peaks else EMPTY_ROOT
        for peak in reversed(self._peaks[:-1]):
            root = node_hash(peak, root)
        return root


def inclusion_path(index: int, size: int, subtree: SubtreeRoot) -> list[bytes]:
    """The proof that leaf `index` is in the tree of `size` leaves (section 2.1.3.1)."""
    path, start, end = [], 0, size
    while end - start > 1:
        middle = start + split(end - start)
        path.append(subtree(middle, end) if index < middle else subtree(start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return path[::-1]


def consistency_path(old_size: int, size: int, subtree: SubtreeRoot) -> list[bytes]:
    """The proof that the tree of `size` leaves begins with that of `old_size` (section 2.1.4.1)."""
    path, start, end = [], 0, size
    while old_size and end != old_size:
        middle = start + split(end - start)
        path.append(subtree(middle, end) if old_size <= middle else subtree(start, middle))
        start, end = (start, middle) if old_size <= middle else (middle, end)
    if start:
        path.append(subtree(start, end))
    return path[::-1]


def is_included(data: bytes, index: int, size: int, path: Sequence[bytes], root: bytes) -> bool:
    """Check an inclusion proof (section 2.1.3.2)."""
    if not 0 <= index < size:
        return False
    roots = _climb(leaf_hash(data), index, size - 1, path)
    return roots is not None and roots[1] == root


def is_consistent(
    old_size: int, old_root: bytes, size: int, root: bytes, path: Sequence[bytes]
) -> bool:
    """Check a consistency proof (section 2.1.4.2)."""
    if old_size in (0, size):
        return not path and old_root == (root if old_size else EMPTY_ROOT)
    if not (0 < old_size < size and path):
        return False
    first, *rest = path if old_size & (old_size - 1) else [old_root, *path]
    index, last = old_size - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    return _climb(first, index, last, rest) == (old_root, root)


def _climb(node: bytes, index: int, last: int, path: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """The roots of the tree that ends at `node`, and of the whole. None for a wrong length."""
    ending_here = whole = node
    for sibling in path:
        if not last or len(sibling) != len(node):
            return None
        if index & 1 or index == last:
            ending_here, whole = node_hash(sibling, ending_here), node_hash(sibling, whole)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            whole = node_hash(whole, sibling)
        index, last = index >> 1, last >> 1
    return None if last else (ending_here, whole)
