"""When polls began, where a clock may have been wrong. The order of the log is never wrong."""

from streams.core.protocol.records import PartitionId
from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import polls
from streams.store.ledger.epochs import Epoch

_PAGE_RUNS = 100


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
