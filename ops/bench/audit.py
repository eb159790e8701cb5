"""A proof among many entries, and what an idle feed adds to the ledger."""

import shutil
import time
import uuid
from pathlib import Path

import msgspec

from ops.bench.environment import scratch
from ops.bench.measure import check
from streams.core.health import moment_text
from streams.core.protocol.delta_batch import batches_of
from streams.core.protocol.records import Counts, DeltaRecord, Report, identity
from streams.feed.file import Feed
from streams.feed.source_settings import FileSource
from streams.store.audit import heads, proofs
from streams.store.db.database import Database
from streams.store.db.postgres import PostgresServer
from streams.store.db.sqlite import Sqlite
from streams.store.ledger import entries, epochs, polls
from streams.store.ledger.epochs import Epoch
from streams.store.migrations import migrated
from streams.store.tables import retention

_VERSIONS, _DAY_POLLS = 5, 1440
# A proof reads nothing of the other entries but their ids, so they have no rows.
_FILLER = """
    INSERT INTO stored_entries (seq, run, version, source_offset, key_crc, epoch, partition, feed,
        scope, op, key, changed_fields, id, hash)
    WITH RECURSIVE numbers(n) AS (
        SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last}
    )
    SELECT n, 1, 1, n, n, 1, 0, ?, '', 'new', '{{}}', '[]', {hash}, {hash} FROM numbers
"""


def _epoch(database: Database, partitions: int) -> Epoch:
    name = f"bench-{uuid.uuid4().hex[:8]}"
    return epochs.begin(
        database, Epoch(feed=name, number=1, key_fields=("id",), partitions=partitions)
    )


def _proof(database: Database, count: int) -> list[str]:
    epoch, share = _epoch(database, 1), count // _VERSIONS
    random = "randomblob(32)" if database.dialect == "sqlite" else "sha256(int8send(n))"
    for version in range(1, _VERSIONS + 1):
        seq = version * share
        for first in range(seq - share + 1, seq, 200_000):
            sql = _FILLER.format(first=first, last=min(first + 199_999, seq - 1), hash=random)
            database.execute(sql, epoch.feed)
        delta = DeltaRecord(
            *(epoch.feed, 1, "", {"id": "7"}, "new", version, 0, seq, "", None, '{"id":7}', []),
            *("0" * 64, None, "0" * 16, "0" * 32, moment_text(0), seq),
        )
        delta.id = delta.expected_id()
        entries.append(database, epoch.partition_id(0), batches_of([delta]))
    times = [time.perf_counter()]
    for _ in range(2):
        head = heads.take(database, epoch.feed)
        times.append(time.perf_counter())
    proof = proofs.prove_key(database, epoch, "", {"id": "7"}, head)
    times.append(time.perf_counter())
    check("the proof", {"entries": proofs.check(proof, [head]).entries}, {"entries": _VERSIONS})
    seconds = [f"{times[at + 1] - times[at]:.2f} s" for at in range(3)]
    return [*seconds, f"{len(msgspec.json.encode(proof)) / 1000:.1f} kB"]


def _used_bytes(database: Database) -> int:
    if database.dialect == "postgres":
        database.execute("VACUUM polls")  # as autovacuum would have
        return int(database.query("SELECT pg_total_relation_size('polls')")[0][0])
    pages, free, size = (
        database.query(f"PRAGMA {name}")[0][0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _idle_day(database: Database, partitions: int) -> str:
    """The second of two days of reports, a minute apart."""
    epoch, start, sizes = _epoch(database, partitions), time.time() - 120 * _DAY_POLLS, []
    feed = Feed(name=epoch.feed, key=("id",), source=FileSource(path="rows"), path=Path("feed"))
    for minute in range(2 * _DAY_POLLS + 1):
        if minute % 60 == 0:
            sizes.append(_used_bytes(database))
        poll_id, at = uuid.uuid4().hex, moment_text(start + 60 * minute)
        same = {"feed": feed.name, "epoch": 1, "partitions": partitions, "poll_id": poll_id}
        same |= {"scope": "", "outcome": "finished", "reason": None, "policy": "{}", "seq": 1000}
        same |= {"counts": Counts(unchanged=1000), "polled_at": at, "finished_at": at}
        same |= {"next_offset": 1000 * minute, "resume_offset": 1000 * minute}
        retention.apply(database, feed, epoch, "", partitions)
        reports = [Report(id=identity(poll_id, n), partition=n, **same) for n in range(partitions)]
        polls.record(database, reports)
    return f"{(sizes[-1] - sizes[24]) / 1e6:.2f} MB"


def race(settings: dict[str, str], count: int, repeats: int) -> str:
    home, among = scratch(), 50 * count
    with migrated(Sqlite(home, create=True), create=True) as database:
        embedded = [_idle_day(database, 1), *_proof(database, among)]
    shutil.rmtree(home)
    with migrated(PostgresServer(settings["STREAMS_DATABASE_URL"]).open(), create=True) as database:
        postgres = [_idle_day(database, 4), *_proof(database, among)]
    labels = [
        "An idle feed's growth in a day, at one poll a minute",
        f"The first head of a chain of {among:,} entries",
        "A later head",
        f"Proving a key with {_VERSIONS} entries, without start-up",
        "That proof's size",
    ]
    rows = (" | ".join(cells) for cells in zip(labels, embedded, postgres, strict=True))
    return "\n".join(["| | SQLite | PostgreSQL |", "|---|--:|--:|", *(f"| {r} |" for r in rows)])
