"""Writes the tables behind the `entries` view, which hold each row once and hashes as bytes."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any
from zlib import crc32

import msgspec

from streams.core.protocol.delta_batch import DeltaBatch, Origin, Piece, is_uniform, joined
from streams.store.db.database import Column, Database, marks

MARKS = b"\x01", b"\x02", b"\x03", b"\x04"
"""Stand for the first key fields' names. JSON text never holds them unescaped."""
_LOOKUPS_MAX = 2000
_encode = msgspec.json.Encoder().encode
_decode_keys = msgspec.json.Decoder(dict[str, str]).decode_lines
_Holder = tuple[int, bytes | None, bytes | None]
"""What finds the entry that holds a row: its key's CRC, its hash and its fingerprint."""


def insert(database: Database, batches: Sequence[DeltaBatch], links: Sequence[bytes]) -> None:
    """Store the deltas that follow a chain's head, each with its hash in the chain."""
    partition = batches[0].origin.partition
    runs: list[int] = []
    run_rows = []
    for origin, same_poll in groupby(batches, lambda batch: batch.origin):
        first = batches[0].first_seq + len(runs)
        poll = origin.policy_id, origin.poll_id, origin.polled_at
        names = [name.decode() for name in _names(origin)] + [""] * len(MARKS)
        run_rows.append((*partition.columns, first, *poll, *names[: len(MARKS)]))
        runs += [first] * sum(map(len, same_poll))
    database.execute_many(f"INSERT INTO entry_runs VALUES ({marks(11)})", run_rows)

    def column(name: str) -> list[Any]:
        values: list[Any] = []
        for batch in batches:
            values += getattr(batch, name) or [None] * len(batch)
        return values

    count, crcs = len(runs), list(map(crc32, column("keys")))
    scopes = chain.from_iterable([batch.origin.scope.encode()] * len(batch) for batch in batches)
    columns = {
        "feed": Column("text", [partition.feed.encode()] * count),
        "epoch": Column("int4", [partition.epoch] * count),
        "partition": Column("int4", [partition.number] * count),
        "seq": Column("int8", column("seqs")),
        "run": Column("int8", runs),
        "scope": Column("text", list(scopes)),
        "key": Column("text", list(chain.from_iterable(map(_marked_keys, batches)))),
        "key_crc": Column("int8", crcs),
        "op": Column("text", _texts(column("ops"), str.encode)),
        "version": Column("int8", column("versions")),
        "source_offset": Column("int8", column("offsets")),
        "changed_fields": Column("text", _texts(column("changed_fields"), _encode)),
        "order_value": Column("text", _texts(column("orders"), _optional_text)),
        "document": Column("text", _texts(column("documents"), _optional_json)),
        "after": Column("text", column("afters")),
        "id": Column("bytes", column("ids")),
        "hash": Column("bytes", links),
        "fingerprint": Column("bytes", column("fingerprints")),
        "after_sha256": Column("bytes", column("after_hashes")),
    }
    before = {
        "before": Column("text", column("befores")),
        "before_sha256": Column("bytes", column("before_hashes")),
        "previous_fingerprint": Column("bytes", column("previous_fingerprints")),
    }
    if any(before["before_sha256"].values) or any(before["previous_fingerprint"].values):
        seqs = column("before_seqs")
        if list(map(bool, seqs)) != list(map(bool, before["before_sha256"].values)):
            seqs = _before_seqs(database, batches)
        # A blank entry points nowhere: after a restore, an earlier one may still have the row.
        seqs = [row and seq for row, seq in zip(before["before"].values, seqs, strict=True)]
        columns["before_seq"] = Column("int8", seqs)
        for name, (kind, values) in before.items():
            own = [None if seq else value for seq, value in zip(seqs, values, strict=True)]
            columns[name] = Column(kind, own)
    database.append("stored_entries", columns)


def _names(origin: Origin) -> list[bytes]:
    return [_encode(name) + b":" for name in origin.key_fields]


def _marked_keys(batch: DeltaBatch) -> list[bytes]:
    """Each key as a JSON object, with marks for the names of its first fields."""
    names = [*MARKS, *_names(batch.origin)[len(MARKS) :]]
    pieces: list[Piece] = []
    for name, parts in zip(names, batch.key_json, strict=False):
        pieces += b"," if pieces else b"{", name, b'"', parts, b'"'
    return list(joined(len(batch), *pieces, b"}"))


def keys_of(scope: str, stored: Sequence[bytes]) -> list[bytes]:
    """The keys that some values of the `key` column stand for."""
    text = b"\n".join(stored)
    for mark in MARKS:
        text = text.replace(mark, _encode(mark.decode()) + b":")
    return [_encode([scope, *key.values()]) for key in _decode_keys(text)]


def _texts(values: list[Any], spell: Any) -> list[bytes | None]:
    return [spell(values[0])] * len(values) if is_uniform(values) else list(map(spell, values))


def _optional_json(value: object) -> bytes | None:
    return None if value is None else _encode(value)


def _optional_text(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def _before_seqs(database: Database, batches: Sequence[DeltaBatch]) -> list[int | None]:
    """For each delta, the entry that holds the very text of its `before`, if one does."""
    wanted = [
        f"({crc32(key):d},{version - 1:d})"
        for batch in batches
        for key, version, before in zip(batch.keys, batch.versions, batch.before_hashes)  # noqa: B905
        if before
    ]
    holders = _holders(database, batches[0].origin, wanted)
    seqs: list[int | None] = []
    for batch in batches:
        crcs = list(map(crc32, batch.keys))
        befores = zip(crcs, batch.before_hashes, batch.previous_fingerprints, strict=True)
        afters = zip(crcs, batch.after_hashes, batch.fingerprints, strict=True)
        for seq, before, after in zip(batch.seqs, befores, afters, strict=True):
            seqs.append(holders.get(before))
            if after[1]:
                holders[after] = seq
    return seqs


def _holders(database: Database, origin: Origin, wanted: list[str]) -> dict[_Holder, int]:
    """The `seq` of the stored entries with some (key_crc, version) pairs."""
    holders: dict[_Holder, int] = {}
    # The sums keep the planner off the primary key, which would have it read the whole chain.
    rows = """stored_entries WHERE key_crc = column1 AND version = column2
        AND feed || '' = ? AND epoch + 0 = ? AND partition + 0 = ?"""
    join = f"CROSS JOIN {rows}"
    if database.dialect == "postgres":  # one index lookup for each pair, whatever the statistics
        join = f"CROSS JOIN LATERAL (SELECT * FROM {rows} OFFSET 0) AS stored"
    for start in range(0, len(wanted), _LOOKUPS_MAX):
        pairs = ",".join(wanted[start : start + _LOOKUPS_MAX])
        sql = f"SELECT key_crc, after_sha256, fingerprint, seq FROM (VALUES {pairs}) AS pair {join}"
        for crc, row_hash, fingerprint, seq in database.query(sql, *origin.partition.columns):
            if row_hash and fingerprint:
                holders[crc, row_hash, fingerprint] = seq
    return holders
