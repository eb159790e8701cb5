"""What the entries add up to: at a time, for all keys, for one, or as a change storm.

A poll's clock may have been wrong. The order of the log never is.
"""

from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from hashlib import sha256

from streams.core.protocol.chain import LedgerEntry
from streams.core.protocol.records import DeltaRecord, PartitionId, Report
from streams.core.protocol.storm import SAMPLE_DELTAS, Storm, explain, is_storm
from streams.core.protocol.summary import Summary
from streams.core.rows.policy import compiled_policy
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import entries, pages, polls
from streams.store.ledger.epochs import Epoch

_PAGE_KEYS = 10_000
_CRC_SLOTS = 1 << 23
_PAGE_RUNS = 100


def seqs_before(database: Database, epoch: Epoch, time: str | None) -> list[int]:
    """By partition, the last `seq` before any poll that began at `time` or later; or the heads."""
    seqs = []
    for partition in epoch.partition_ids:
        seq = entries.head(database, partition).seq
        if time is not None:
            first = first_seq_since(database, partition, time)
            seq = seq if first is None else min(seq, first - 1)
        seqs.append(seq)
    return seqs


def has_changes(database: Database, partition: PartitionId) -> bool:
    """Whether any entry replaces an earlier one."""
    sql = f"SELECT 1 FROM entries WHERE {AT_PARTITION} AND version > 1 LIMIT 1"
    return bool(database.query(sql, *partition.columns))


def backfilled_beyond(
    database: Database, partition: PartitionId, seq: int, time: str
) -> list[tuple[int, int]]:
    """The spans of entries beyond `seq` that were backfilled as of before `time`.

    There are some if one scope's past was loaded after another's. A span excludes its first `seq`.
    """
    sql = f"""SELECT poll_id, run - 1, (
            SELECT min(run) - 1 FROM entry_runs WHERE {AT_PARTITION} AND run > ours.run
        ) FROM entry_runs AS ours WHERE {AT_PARTITION} AND run > ? AND polled_at < ? ORDER BY run"""
    head = entries.head(database, partition).seq
    runs = database.query(sql, *partition.columns, *partition.columns, seq, time)
    reports = polls.of_polls(database, list({run[0] for run in runs}))
    backfilled = {report.poll_id for report in reports if report.backfilled_at}
    return [(after, last or head) for poll_id, after, last in runs if poll_id in backfilled]


def last_seqs(
    database: Database,
    partition: PartitionId,
    until: int,
    *,
    deleted: bool = False,
    also: Iterable[tuple[int, int]] = (),
) -> MutableSequence[int]:
    """Each key's last `seq` up to `until`, or in a later span of `also`, in order."""
    spans = [(partition, *span) for span in ((0, until), *also)]
    return last_in_spans(database, spans, deleted=deleted)[partition]


def last_in_spans(
    database: Database, spans: list[tuple[PartitionId, int, int]], *, deleted: bool
) -> dict[PartitionId, MutableSequence[int]]:
    """Where each key's last entry is, in spans that are listed oldest first.

    A span excludes its first `seq`. It needs about 90 bytes for each key with several entries.
    """
    met: set[int] = set()
    repeats = bytearray(_CRC_SLOTS)  # whether some key with such a CRC has more than one entry
    last: dict[PartitionId, MutableSequence[int]] = {span[0]: array("q") for span in spans}
    sql = f"""SELECT seq, key_crc & {_CRC_SLOTS - 1}, version, op = 'deleted' FROM stored_entries
        WHERE {AT_PARTITION} AND seq > ? AND seq <= ? ORDER BY seq DESC"""
    for partition, start, until in reversed(spans):
        for end in range(until, start, -_PAGE_KEYS):
            rows = database.query(sql, *partition.columns, max(start, end - _PAGE_KEYS), end)
            for _, slot, version, _ in rows:
                if version > 1:
                    repeats[slot] = True
            replaced = set()
            for seq, name in key_names(database, partition, [r[0] for r in rows if repeats[r[1]]]):
                if name in met:
                    replaced.add(seq)
                met.add(name)
            last[partition].extend(
                seq for seq, _, _, gone in rows if (deleted or not gone) and seq not in replaced
            )
    for seqs in last.values():
        seqs.reverse()
    return last


def key_names(
    database: Database, partition: PartitionId, seqs: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """For some entries, newest first, their `seq` and a number that stands for their key."""
    sql = f"""SELECT seq, scope, key FROM entries
        WHERE {AT_PARTITION} AND seq IN ({pages.listed(seqs)}) ORDER BY 1 DESC"""
    for seq, scope, key in database.query(sql, *partition.columns) if seqs else ():
        yield seq, int.from_bytes(sha256(f"{scope}\0{key}".encode()).digest()[:15])


def at_seqs(
    database: Database, partition: PartitionId, seqs: Iterable[int]
) -> Iterator[LedgerEntry]:
    """Whole entries, with their hashes. `entries.deltas_at` is quicker."""
    for page in pages.holding(database, partition, seqs):
        for row in entries.rows_in(database, partition, page):
            yield entries.handed_out(database, entries.from_row(row))


def seqs_of_key(
    database: Database, epoch: Epoch, scope: str, key: dict[str, str]
) -> tuple[int, list[int]]:
    """One key's partition, and the `seq` of each of its entries in this epoch, in order."""
    condition, parameters = entries.at_key(epoch.feed, scope, key)
    sql = f"SELECT epoch, partition, seq FROM entries WHERE {condition}"
    ours = sorted(row[1:] for row in database.query(sql, *parameters) if row[0] == epoch.number)
    return ours[0][0] if ours else 0, [seq for _, seq in ours]


def storm_of(database: Database, key: Sequence[str], reports: Sequence[Report]) -> Storm | None:
    """Explain a storm from a sample of its entries. Without one, the database is not asked."""
    counts = Summary.of("", reports).counts
    if not is_storm(counts):
        return None
    policy = compiled_policy(max(reports, key=lambda report: report.polled_at).policy).policy
    return explain(counts, key, policy, _sample(database, reports))


def have_arrived(database: Database, reports: Sequence[Report]) -> bool:
    return all(
        entries.head(database, PartitionId.of(report)).seq >= report.seq for report in reports
    )


def _sample(database: Database, reports: Sequence[Report]) -> Iterator[DeltaRecord]:
    """Sample each report's deltas evenly. Its deletes come last, and are left out."""
    changed = [report for report in reports if report.counts.changed][:SAMPLE_DELTAS]
    total = sum(report.counts.changed for report in changed)
    for report in changed:
        counts = report.counts
        last, span = report.seq - counts.deleted, counts.new + counts.changed
        wanted = min(span, max(1, SAMPLE_DELTAS * span // total), SAMPLE_DELTAS)
        seqs = [last - turn * span // wanted for turn in range(wanted)]
        yield from entries.deltas_at(database, PartitionId.of(report), sorted(seqs))


def first_seq_since(database: Database, partition: PartitionId, since: str) -> int | None:
    """The first `seq` from a poll that began at `since` or later, passing over misdated polls."""
    sql = f"""SELECT run, poll_id FROM entry_runs
        WHERE {AT_PARTITION} AND run > ? AND polled_at >= ? AND polled_at <= ?
        ORDER BY run LIMIT {_PAGE_RUNS}"""
    after, earlier = 0, set()
    while runs := database.query(sql, *partition.columns, after, since, polls.horizon()):
        for after, poll_id in runs:
            if poll_id in earlier:
                continue
            if not _began_before(database, partition, poll_id, since):
                return int(after)
            earlier.add(poll_id)
    return None


def _began_before(database: Database, partition: PartitionId, poll_id: str, since: str) -> bool:
    """Whether the brokers' clock, or the polls on either side, show that a poll is misdated."""
    ours = polls.where(database, "poll_id = ? AND partition + 0 = ?", poll_id, partition.number)
    if not ours:
        return False
    report = ours[0]
    if report.finished_at < since:
        return True
    # The `||` keeps the planner on the index by offset.
    beside = f"{AT_PARTITION} AND scope || '' = ? AND next_offset"
    at = *partition.columns, report.scope, report.next_offset
    later = polls.where(
        database, f"{beside} > ? AND finished_at < ? ORDER BY next_offset LIMIT 1", *at, since
    )
    if not later:
        return False
    # If the later poll is dated before an earlier one too, then its clock was the wrong one.
    earlier = polls.where(
        database, f"{beside} < ? AND finished_at < ? ORDER BY next_offset DESC LIMIT 1", *at, since
    )
    return not earlier or earlier[0].finished_at <= later[0].finished_at


def runs_between(database: Database, epoch: Epoch, since: str, until: str) -> int:
    """Count the runs of entries from polls in a span of time. It grows with any entry there."""
    sql = """SELECT count(*) FROM entry_runs
        WHERE feed = ? AND epoch <= ? AND polled_at >= ? AND polled_at <= ?"""
    return int(database.value(sql, epoch.feed, epoch.number, since, until))


def has_entry_by(database: Database, epoch: Epoch, time: str) -> bool:
    """Whether the epoch has an entry from a poll that began by then, as a backfilled one may."""
    sql = "SELECT 1 FROM entry_runs WHERE feed = ? AND epoch = ? AND polled_at <= ? LIMIT 1"
    return bool(time and database.query(sql, epoch.feed, epoch.number, time))


def first_entry_at(database: Database, epoch: Epoch) -> str | None:
    """When the earliest poll that left an entry in the epoch began."""
    sql = "SELECT min(polled_at) FROM entry_runs WHERE feed = ? AND epoch = ?"
    return database.value(sql, epoch.feed, epoch.number) or None


def ahead_of(database: Database, epoch: Epoch, now: float) -> str | None:
    """The date of a poll that lies in the future, if there is one."""
    where = epoch.feed, epoch.number, polls.horizon(now)
    for table, column in (("scopes", "polled_at"), ("polls", "finished_at")):
        sql = f"SELECT {column} FROM {table} WHERE feed = ? AND epoch = ? AND {column} > ? LIMIT 1"
        if date := database.value(sql, *where):
            return str(date)
    return None
