"""The `entries` view: each delta once, in order, chained by hash."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from operator import attrgetter
from zlib import crc32

import msgspec

from streams.core.errors import StreamsError
from streams.core.health import Lag, moment
from streams.core.protocol.chain import Head, LedgerEntry, links
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.messages import Document
from streams.core.protocol.position import Gap
from streams.core.protocol.records import DeltaRecord, ErasedDelta, PartitionId
from streams.core.rows.keys import encode_key
from streams.store.db.database import AT_PARTITION, Database, Row, json_text
from streams.store.ledger import blocks, gates, pages, stored_entries
from streams.store.ledger.epochs import Epoch

COLUMNS = (
    *("feed", "epoch", "scope", "key", "op", "version", "partition", "seq", "id"),
    *("before", "after", "changed_fields", "fingerprint", "previous_fingerprint"),
    *("policy_id", "poll_id", "polled_at", "source_offset", "order_value", "document"),
    *("before_sha256", "after_sha256", "hash", "key_crc"),
)
_PART_ENTRIES = 4096
_SELECT = f"SELECT {', '.join(COLUMNS)} FROM entries"
_decode_key = msgspec.json.Decoder(dict[str, str]).decode
_decode_fields = msgspec.json.Decoder(list[str]).decode
_decode_document = msgspec.json.Decoder(Document).decode


def head(database: Database, partition: PartitionId) -> Head:
    sql = f"SELECT seq, hash FROM stored_entries WHERE {AT_PARTITION} ORDER BY seq DESC LIMIT 1"
    rows = database.query(sql, *partition.columns)
    return Head(rows[0][0], rows[0][1].hex()) if rows else Head()


def head_seqs(database: Database, epoch: Epoch) -> list[int]:
    """List the last `seq` of each of an epoch's partitions."""
    numbers = ",".join(map("({:d})".format, range(epoch.partitions)))
    sql = f"""SELECT (SELECT seq FROM stored_entries
        WHERE feed = ? AND epoch = ? AND partition = column1 ORDER BY seq DESC LIMIT 1
    ) FROM (VALUES {numbers}) AS numbers ORDER BY column1"""
    return [seq or 0 for seq in database.values(sql, epoch.feed, epoch.number)]


def lag_of(database: Database, partition: PartitionId, seq: int, head_seq: int, now: float) -> Lag:
    """Measure the lag of a reader of the ledger that has finished `seq`."""
    return Lag(
        topic="ledger",
        partition=partition.number,
        offset=seq,
        done=seq,
        messages=max(head_seq - seq, 0),
        seconds=age(database, partition, seq + 1, now) if seq < head_seq else 0,
    )


def append(database: Database, partition: PartitionId, batches: Sequence[DeltaBatch]) -> Head:
    """Add the deltas that come next, and none beyond a gap. A copy must equal its entry."""
    with database.transaction(f"entries {partition.columns}"):
        last = head(database, partition)
        seq, taken, copies = last.seq, [], []
        for batch in sorted(batches, key=attrgetter("first_seq")):
            stored = seq + 1 - batch.first_seq
            if stored > 0:
                copies.append(batch[:stored])
            if 0 <= stored < len(batch):
                taken.append(batch[stored:] if stored else batch)
                seq = batch.last_seq
        for some in _with_ids(taken):
            hashes = links(last, chain.from_iterable(batch.ids for batch in some))
            stored_entries.insert(database, [gates.inward(database, b) for b in some], hashes)
            last = Head(some[-1].last_seq, hashes[-1].hex())
        if taken:
            blocks.summarise(database, partition, seq)
        for copy in copies:
            check_copies(database, partition, list(copy.records()))
    return last


def _with_ids(batches: list[DeltaBatch]) -> Iterator[list[DeltaBatch]]:
    """Give a long batch in parts, so that one's ids are worked out while the last is stored."""
    if len(batches) == 1 and len(batches[0]) > 2 * _PART_ENTRIES:
        with ThreadPoolExecutor(1) as pool:
            yield from pool.map(lambda part: [part[:]], batches[0].parts(_PART_ENTRIES))
    elif batches:
        yield batches


def check_copies(database: Database, partition: PartitionId, copies: Sequence[DeltaRecord]) -> None:
    """Raise unless each of these deltas, which follow each other, is a copy of its entry."""
    sql = f"SELECT seq, id FROM stored_entries WHERE {AT_PARTITION} AND seq >= ? AND seq <= ?"
    span = copies[0].seq, copies[-1].seq
    ids = {seq: digest.hex() for seq, digest in database.query(sql, *partition.columns, *span)}
    for copy in copies:
        if ids.get(copy.seq) != copy.id:
            raise StreamsError(
                f"{partition.feed}: a copy of seq {copy.seq} on partition {partition.number} "
                "differs from its ledger entry. Run `streams ledger verify`, and find out what "
                f"else writes to {partition.feed}.deltas"
            )


def rows_after(database: Database, partition: PartitionId, seq: int = 0) -> Iterator[list[Row]]:
    """Pages of the view's rows beyond `seq`, in order."""
    return (rows_in(database, partition, page) for page in pages.beyond(database, partition, seq))


def rows_in(database: Database, partition: PartitionId, page: str) -> list[Row]:
    return database.query(
        f"{_SELECT} WHERE {AT_PARTITION} AND {page} ORDER BY seq", *partition.columns
    )


def deltas_after(
    database: Database, partition: PartitionId, seq: int
) -> Iterator[list[DeltaRecord]]:
    for page in pages.beyond(database, partition, seq):
        yield gates.outward(database, pages.deltas_in(database, partition, page))


def unbroken_after(
    database: Database, partition: PartitionId, seq: int
) -> Iterator[list[DeltaRecord]]:
    """The same for a reader that may skip nothing: it gets what precedes a gap, and then `Gap`."""
    for page in deltas_after(database, partition, seq):
        if page[-1].seq == seq + len(page):
            seq += len(page)
            yield page
            continue
        if sound := [delta for number, delta in enumerate(page, seq + 1) if delta.seq == number]:
            yield sound
        raise Gap(
            f"{partition.feed}: the ledger lacks seq {seq + len(sound) + 1} of partition "
            f"{partition.number}, epoch {partition.epoch}: run `streams ledger verify`"
        )


def deltas_at(
    database: Database, partition: PartitionId, seqs: Iterable[int]
) -> Iterator[DeltaRecord]:
    """The deltas with these `seqs`, which are given in order."""
    for page in pages.holding(database, partition, seqs):
        yield from gates.outward_each(database, pages.deltas_in(database, partition, page))


def delta_at(database: Database, partition: PartitionId, seq: int) -> DeltaRecord | None:
    return next(deltas_at(database, partition, [seq]), None)


def at_key(feed: str, scope: str, key: dict[str, str]) -> tuple[str, Row]:
    """An indexed condition for one key's entries, in every epoch, and its parameters."""
    crc = crc32(encode_key(scope, key.values()))
    # The `||` keeps the planner off the primary key, which would have it read the whole feed.
    condition = "key_crc = ? AND feed || '' = ? AND scope = ? AND key = ?"
    return condition, (crc, feed, scope, json_text(key))


def knows(database: Database, feed: str, scope: str, key: dict[str, str], since: str = "") -> bool:
    """Whether the key has an entry from a poll that began after `since`."""
    condition, parameters = at_key(feed, scope, key)
    sql = f"SELECT 1 FROM entries WHERE {condition} AND polled_at > ? LIMIT 1"
    return bool(database.query(sql, *parameters, since))


def from_row(row: Row) -> LedgerEntry:
    """The entry in a row of `COLUMNS`, which begin with a delta's fields in their order."""
    delta = DeltaRecord(*row[:20])
    try:
        delta.key = _decode_key(row[3])
        delta.changed_fields = _decode_fields(row[11])
        delta.document = None if row[19] is None else _decode_document(row[19])
    except msgspec.DecodeError:
        raise pages.damaged(PartitionId(row[0], row[1], row[6]), row[7]) from None
    if (delta.before is None and row[20]) or (delta.after is None and row[21]):
        delta = ErasedDelta.of(delta)
    return LedgerEntry(delta, row[20], row[21], row[22])


def handed_out(database: Database, entry: LedgerEntry) -> LedgerEntry:
    """A stored entry as it may be shown now."""
    (delta,) = gates.outward(database, [entry.delta])
    return entry if delta is entry.delta else msgspec.structs.replace(entry, delta=delta)


def age(database: Database, partition: PartitionId, seq: int, now: float) -> float:
    """Seconds since the poll that gave this delta began; zero if the ledger lacks it."""
    sql = f"SELECT polled_at FROM entries WHERE {AT_PARTITION} AND seq = ?"
    polled_at = database.value(sql, *partition.columns, seq)
    return max(now - moment(polled_at), 0) if polled_at else 0


def holds_a_row(row: Row) -> bool:
    """Whether a row of `COLUMNS` has a `before` or an `after`."""
    return row[9] is not None or row[10] is not None


def hash_before(database: Database, partition: PartitionId, seq: int) -> Head:
    """The head that the entry with this `seq` follows, as it is stored."""
    sql = f"SELECT seq, hash FROM entries WHERE {AT_PARTITION} AND seq = ?"
    return next((Head(*row) for row in database.query(sql, *partition.columns, seq - 1)), Head())
