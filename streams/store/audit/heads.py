"""The ends of a feed's chains, as a file to keep where the ledger's owner cannot change it.

Each end has its chain's Merkle root. The leaves are the entries' ids, cached in `merkle_blocks`.
"""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from streams.clients.filesystems import FileStore, explaining
from streams.core.errors import SettingsError, StreamsError, needing_extra
from streams.core.protocol import chain
from streams.core.protocol.chain import Head
from streams.core.protocol.records import PartitionId, identity
from streams.feed.file import AuditSettings, Feed
from streams.feed.secrets import Secrets, shown
from streams.service.deadline import now_text
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import decisions, entries, epochs

_FILE_BYTES_MAX = 16 << 20
Written = TypeVar("Written")
BLOCK_LEAVES = 1024


class ChainEnd(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    epoch: int
    partition: int
    seq: int
    hash: str
    root: str | None = None
    """Of the Merkle tree over the entries' ids. Format 1 has none."""


class Heads(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1, 2]
    feed: str
    taken_at: str
    heads: list[ChainEnd]
    decisions: Head | None = None
    """The end of the chain of decisions. Format 1 has none."""
    signature: str | None = None
    """Ed25519, in hex."""

    def ends(self, feed: str) -> dict[PartitionId, ChainEnd]:
        if feed != self.feed:
            raise SettingsError(f"the head is that of {self.feed}, not of {feed}")
        return {PartitionId(feed, at.epoch, at.partition): at for at in self.heads}

    def of(self, feed: str) -> dict[PartitionId, Head]:
        return {partition: Head(at.seq, at.hash) for partition, at in self.ends(feed).items()}

    @property
    def signed_bytes(self) -> bytes:
        covered = [self.heads] if self.format == 1 else [self.heads, self.decisions]
        return identity(f"head/{self.format}", self.feed, self.taken_at, *covered).encode()

    def __post_init__(self) -> None:
        if self.format == 1 and self.decisions:
            raise ValueError("format 1 has no `decisions`")


def current_heads(database: Database, feed: str) -> dict[PartitionId, Head]:
    every = (at for epoch in epochs.listed(database, feed) for at in epoch.partition_ids)
    return {partition: entries.head(database, partition) for partition in every}


def take(database: Database, feed: str, private_key: Path | None = None) -> Heads:
    """Take the end and the Merkle root of each chain, and sign them if there is a key."""
    epochs.required(database, feed)
    ends = [
        ChainEnd(at.epoch, at.number, head.seq, head.hash, Tree(database, at, head.seq).root.hex())
        for at, head in current_heads(database, feed).items()
    ]
    heads = Heads(
        format=2,
        feed=feed,
        taken_at=now_text(),
        heads=ends,
        decisions=decisions.head(database, feed),
    )
    if private_key is None:
        return heads
    signature = _key(private_key, "private").sign(heads.signed_bytes)
    return msgspec.structs.replace(heads, signature=signature.hex())


def read(path: Path, public_key: Path | None = None) -> Heads:
    """Read a head. With `public_key`, the file must bear that key's signature."""
    heads = read_file(path, Heads, "ledger head", _FILE_BYTES_MAX)
    if public_key is not None:
        key = _key(public_key, "public")
        from cryptography.exceptions import InvalidSignature

        try:
            key.verify(bytes.fromhex(heads.signature or ""), heads.signed_bytes)
        except (InvalidSignature, ValueError):
            why = "was changed, or signed with another key" if heads.signature else "is not signed"
            raise StreamsError(f"{path} {why}: do not rely on it") from None
    return heads


def read_file(path: Path, kind: type[Written], command: str, bytes_max: int) -> Written:
    """Read the JSON that one of our commands wrote."""
    try:
        return msgspec.json.decode(_content(path, bytes_max), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} is not what `streams {command}` wrote: {error}") from None


def _content(path: Path, bytes_max: int = _FILE_BYTES_MAX) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(bytes_max)
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None


def _key(path: Path, kind: Literal["private", "public"]) -> Any:
    with needing_extra("signing", "a signature"):
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    key: object
    try:
        if kind == "private":
            key = serialization.load_pem_private_key(_content(path), password=None)
        else:
            key = serialization.load_pem_public_key(_content(path))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        how = "genpkey -algorithm ed25519" if kind == "private" else "pkey -pubout -in PRIVATE_KEY"
        raise SettingsError(
            f"{path} is not an Ed25519 {kind} key in PEM, without a passphrase: "
            f"`openssl {how}` makes one"
        )
    return key


def write(feed: Feed, settings: AuditSettings, heads: Heads) -> str:
    """Write one new file, so that write-once storage works. Returns its name in the store."""
    secrets, template = Secrets(feed.folder), settings.heads or ""
    name = f"{feed.name}/{re.sub('[-:]', '', heads.taken_at)}.json"
    with explaining(secrets, f"cannot write a head to {shown(template)}"):
        FileStore(template, settings.options, secrets).put(name, msgspec.json.encode(heads) + b"\n")
    return name


class Tree:
    """The tree over a chain's first `size` entries. Only uncached blocks are read whole."""

    def __init__(self, database: Database, partition: PartitionId, size: int) -> None:
        self._database = database
        self._partition = partition
        self._size = size
        self._leaves = lru_cache(maxsize=4)(self._read_leaves)
        self.subtree = lru_cache(maxsize=4096)(self._subtree)
        self._blocks = self._block_roots()

    @property
    def root(self) -> bytes:
        return self.subtree(0, self._size) if self._size else chain.EMPTY_ROOT

    def _subtree(self, start: int, end: int) -> bytes:
        block, offset = divmod(start, BLOCK_LEAVES)
        if not (offset or end % BLOCK_LEAVES):
            return chain.root_of(self._blocks[block : end // BLOCK_LEAVES])
        if end - start < BLOCK_LEAVES:
            return chain.root_of(self._leaves(block)[offset : offset + end - start])
        middle = start + chain.split(end - start)
        return chain.node_hash(self.subtree(start, middle), self.subtree(middle, end))

    def _block_roots(self) -> list[bytes]:
        partition, count = self._partition, self._size // BLOCK_LEAVES
        sql = f"SELECT block, root FROM merkle_blocks WHERE {AT_PARTITION} AND block < ?"
        cached: dict[int, bytes] = dict(self._database.query(sql, *partition.columns, count))
        made = {n: chain.root_of(self._leaves(n)) for n in range(count) if n not in cached}
        if made:
            # A role that may only read does without the cache.
            with suppress(StreamsError), self._database.transaction(f"tree {partition.columns}"):
                self._database.execute_many(
                    "INSERT INTO merkle_blocks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    [(*partition.columns, block, root) for block, root in made.items()],
                )
        return [cached.get(block) or made[block] for block in range(count)]

    def _read_leaves(self, block: int) -> list[bytes]:
        after = block * BLOCK_LEAVES
        last = min(after + BLOCK_LEAVES, self._size)
        sql = f"""SELECT id FROM stored_entries
            WHERE {AT_PARTITION} AND seq > ? AND seq <= ? ORDER BY seq"""
        ids = self._database.values(sql, *self._partition.columns, after, last)
        if len(ids) != last - after:
            raise StreamsError(
                f"{self._partition.feed}: partition {self._partition.number} lacks entries "
                f"between seq {after + 1} and {last}: run `streams ledger verify`"
            )
        return list(map(chain.leaf_hash, ids))
