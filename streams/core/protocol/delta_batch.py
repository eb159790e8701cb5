"""Deltas by column: what a differ hands to the ledger and to the deltas topic."""

from binascii import hexlify
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from itertools import groupby, repeat
from typing import Any, NamedTuple, TypeVar

import msgspec

from streams.core.protocol.messages import Document
from streams.core.protocol.records import DeltaRecord, Op, PartitionId
from streams.core.rows.keys import key_parts

_encode = msgspec.json.Encoder(order="sorted").encode
_DERIVED = ("ops", "before_hashes", "after_hashes", "ids")
T = TypeVar("T")
Piece = bytes | Iterable[bytes]
"""A part of each text: the same bytes in all of them, or a column."""


class Origin(NamedTuple):
    """What the deltas of one poll on one partition have in common."""

    partition: PartitionId
    scope: str
    key_fields: tuple[str, ...]
    policy_id: str
    poll_id: str
    polled_at: str


@dataclass(kw_only=True)
class DeltaBatch:
    """One or more consecutive deltas of one origin. Rows are JSON, and hashes are 32 bytes.

    What follows from the columns is worked out when it is first asked for, and then kept.
    """

    origin: Origin
    first_seq: int
    keys: Sequence[bytes]
    """As `encode_key` gives them."""
    versions: Sequence[int]
    offsets: Sequence[int]
    """Each delta's `source_offset`."""
    befores: Sequence[bytes | None]
    afters: Sequence[bytes | None]
    fingerprints: Sequence[bytes | None]
    previous_fingerprints: Sequence[bytes | None]
    changed_fields: Sequence[Sequence[str]]
    orders: Sequence[str | None] = ()
    """Empty if no delta has one, as is `documents`."""
    documents: Sequence[Document | None] = ()
    before_seqs: Sequence[int | None] = ()
    """The entries whose `after` each `before` was read from. If empty, the ledger looks."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> "DeltaBatch":
        """Give some of the deltas. Their ids and hashes stay, even if their rows are blanked."""
        return self._part(part, _DERIVED)

    def parts(self, size: int) -> Iterator["DeltaBatch"]:
        """Cut the batch up. What has not been worked out yet is left for each part to do."""
        known = [name for name in _DERIVED if name in vars(self)]
        return (self._part(slice(at, at + size), known) for at in range(0, len(self), size))

    def _part(self, part: slice, derived: Sequence[str]) -> "DeltaBatch":
        names = [field.name for field in fields(self) if field.name not in ("origin", "first_seq")]
        columns = {name: getattr(self, name)[part] for name in names}
        batch = replace(self, first_seq=self.seqs[part].start, **columns)
        vars(batch).update({name: getattr(self, name)[part] for name in derived})
        return batch

    @property
    def seqs(self) -> range:
        return range(self.first_seq, self.first_seq + len(self.keys))

    @property
    def last_seq(self) -> int:
        return self.first_seq + len(self.keys) - 1

    @cached_property
    def key_texts(self) -> Sequence[Sequence[bytes]]:
        """A column for each key field, in UTF-8."""
        text, width = b"\n".join(self.keys), len(self.origin.key_fields) + 1
        if b"\\" in text:
            parts = [part.encode() for key in self.keys for part in key_parts(key)]
        else:  # so no part holds a quote, and each stands as it is
            parts = text[2:-2].replace(b'"]\n["', b'","').split(b'","')
        return [parts[at::width] for at in range(1, width)]

    @cached_property
    def key_json(self) -> Sequence[Sequence[bytes]]:
        """The same, as each part stands between the quotes of a JSON string."""
        return list(map(escaped, self.key_texts))

    @cached_property
    def ops(self) -> Sequence[Op]:
        if all(self.afters) and not any(self.befores):
            return ["new"] * len(self)
        return [
            "deleted" if after is None else "new" if before is None else "changed"
            for before, after in zip(self.befores, self.afters, strict=True)
        ]

    @cached_property
    def before_hashes(self) -> Sequence[bytes | None]:
        return [None if row is None else sha256(row).digest() for row in self.befores]

    @cached_property
    def after_hashes(self) -> Sequence[bytes | None]:
        return [None if row is None else sha256(row).digest() for row in self.afters]

    @cached_property
    def ids(self) -> Sequence[bytes]:
        return self.expected_ids()

    def expected_ids(self) -> list[bytes]:
        """The ids that this content must have: `DeltaRecord.id_with`, a column at a time."""
        origin = self.origin
        key: list[Piece] = []
        for name, column in sorted(zip(origin.key_fields, self.key_json, strict=True)):
            key += b"," if key else b"", _encode(name), b':"', column, b'"'
        values: list[list[Piece]] = [
            [_encode(["delta/1", *origin.partition.columns])[:-1]],
            [_encode(list(self.seqs))[1:-1].split(b",")],
            [_encode(origin.scope)],
            [b"{", *key, b"}"],
            [spelled(self.ops, _encode)],
            [spelled(self.versions, _encode)],
            _hex_json(self.before_hashes),
            _hex_json(self.after_hashes),
            [spelled(self.changed_fields, _encode)],
            _hex_json(self.fingerprints),
            _hex_json(self.previous_fingerprints),
            [_encode([origin.policy_id, origin.poll_id, origin.polled_at])[1:-1]],
            [spelled(self.offsets, _encode)],
            [spelled(self.orders or [None], _encode)],
            [spelled(self.documents or [None], _encode)],
        ]
        pieces = [piece for value in values for piece in (b",", *value)][1:]
        return [sha256(text).digest() for text in joined(len(self), *pieces, b"]")]

    def records(self) -> list[DeltaRecord]:
        """The same deltas, an object for each."""
        (feed, epoch, partition), names = self.origin.partition.columns, self.origin.key_fields
        parts = [map(bytes.decode, column) for column in self.key_texts]
        columns: dict[str, Iterable[Any]] = {
            "feed": repeat(feed),
            "epoch": repeat(epoch),
            "scope": repeat(self.origin.scope),
            "key": map(dict, map(zip, repeat(names), zip(*parts, strict=True))),
            "op": self.ops,
            "version": self.versions,
            "partition": repeat(partition),
            "seq": self.seqs,
            "id": map(bytes.hex, self.ids),
            "before": [None if row is None else row.decode() for row in self.befores],
            "after": [None if row is None else row.decode() for row in self.afters],
            "changed_fields": map(list, self.changed_fields),
            "fingerprint": [digest and digest.hex() for digest in self.fingerprints],
            "previous_fingerprint": [d and d.hex() for d in self.previous_fingerprints],
            "policy_id": repeat(self.origin.policy_id),
            "poll_id": repeat(self.origin.poll_id),
            "polled_at": repeat(self.origin.polled_at),
            "source_offset": self.offsets,
            "order": self.orders or repeat(None),
            "document": self.documents or repeat(None),
        }
        return list(map(DeltaRecord, *map(columns.__getitem__, DeltaRecord.__struct_fields__)))


def batches_of(deltas: Iterable[DeltaRecord]) -> list[DeltaBatch]:
    """Gather deltas into as few batches as their order allows. Their ids are taken as they are."""

    def run(numbered: tuple[int, DeltaRecord]) -> tuple[Any, ...]:
        number, d = numbered
        poll = d.scope, tuple(d.key), d.policy_id, d.poll_id, d.polled_at
        return d.seq - number, (d.feed, d.epoch, d.partition), poll

    return [
        _batch(Origin(PartitionId(*partition), *poll), [delta for _, delta in numbered])
        for (_, partition, poll), numbered in groupby(enumerate(deltas), run)
    ]


def _batch(origin: Origin, deltas: list[DeltaRecord]) -> DeltaBatch:
    def stored(row: str | None, delta: DeltaRecord) -> bytes | None:
        return None if row is None or delta.content_erased else row.encode()

    batch = DeltaBatch(
        origin=origin,
        first_seq=deltas[0].seq,
        keys=[delta.key_bytes for delta in deltas],
        versions=[delta.version for delta in deltas],
        offsets=[delta.source_offset for delta in deltas],
        befores=[stored(delta.before, delta) for delta in deltas],
        afters=[stored(delta.after, delta) for delta in deltas],
        fingerprints=from_hex(delta.fingerprint for delta in deltas),
        previous_fingerprints=from_hex(delta.previous_fingerprint for delta in deltas),
        changed_fields=[delta.changed_fields for delta in deltas],
        orders=[delta.order for delta in deltas],
        documents=[delta.document for delta in deltas],
    )
    batch.ops = [delta.op for delta in deltas]
    batch.ids = [bytes.fromhex(delta.id) for delta in deltas]
    return batch


def from_hex(hashes: Iterable[str | None]) -> list[bytes | None]:
    return [None if text is None else bytes.fromhex(text) for text in hashes]


def escaped(texts: Sequence[bytes]) -> Sequence[bytes]:
    """Spell texts as they stand between JSON's quotes. Raises `ValueError` unless all are UTF-8."""
    whole = b" ".join(texts)
    if len(_encode(whole.decode())) == len(whole) + 2:
        return texts
    return [_encode(text.decode())[1:-1] for text in texts]


def _hex_json(hashes: Sequence[bytes | None]) -> list[Piece]:
    return optional(hashes, lambda present: [b'"', map(hexlify, present), b'"'], b"null")


def is_uniform(column: Sequence[Any]) -> bool:
    """Whether a column that is not empty holds one value only."""
    return bool(column[0] == column[-1]) and column.count(column[0]) == len(column)


def spelled(column: Sequence[T], spell: Callable[[T], bytes]) -> Piece:
    """Spell each value, or only the first if all are the same."""
    return spell(column[0]) if is_uniform(column) else map(spell, column)


def optional(
    column: Sequence[Any], spell: Callable[[Any], list[Piece]], null: bytes
) -> list[Piece]:
    """The pieces that `spell` makes of a column's values, with `null` for each None."""
    if all(column):
        return spell(column)
    if column.count(None) == len(column):
        return [null]
    present = [value for value in column if value is not None]
    texts = joined(len(present), *spell(present))
    return [[null if value is None else next(texts) for value in column]]


def joined(count: int, *pieces: Piece) -> Iterator[bytes]:
    """Join the pieces into `count` texts."""
    merged: list[Piece] = []
    for piece in pieces:
        if merged and isinstance(piece, bytes) and isinstance(merged[-1], bytes):
            merged[-1] += piece
        else:
            merged.append(piece)
    columns = [repeat(piece, count) if isinstance(piece, bytes) else piece for piece in merged]
    return map(b"".join, zip(*columns, strict=True))
