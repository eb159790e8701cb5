"""The `polls` table, in which the first copy of a report stands.

By embedded mode's `open_polls` table, a poll whose process died still gets a report.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from streams.core.health import moment_text
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import ERASURE_POLL, PartitionId, Report
from streams.store.db.database import AT_PARTITION, AT_SCOPE, Database, json_text, marks
from streams.store.ledger.chained_tables import chain_policy
from streams.store.ledger.epochs import Epoch

_IDS_MAX = 500
_SKEW_SECONDS = 300
_decode = msgspec.json.Decoder(Report).decode


def record(database: Database, reports: Sequence[Report]) -> None:
    with database.transaction(f"polls {reports[0].feed}"):
        for policy in sorted({report.policy for report in reports if report.outcome != "lost"}):
            chain_policy(database, reports[0].feed, policy)
        database.execute_many(
            f"INSERT INTO polls VALUES ({marks(11)}, 0) ON CONFLICT DO NOTHING",
            [
                (
                    *(report.id, report.feed, report.epoch, report.partition, report.poll_id),
                    *(report.scope, _outcome(report), report.finished_at, report.seq),
                    *(report.next_offset, json_text(report)),
                )
                for report in reports
            ],
        )


def _outcome(report: Report) -> str:
    """An erasure reads no source, so it must not pass for the scope's last finished poll."""
    return "erasure" if report.poll_id.startswith(ERASURE_POLL) else report.outcome


def where(database: Database, condition: str, *parameters: Any) -> list[Report]:
    texts = database.values(f"SELECT record FROM polls WHERE {condition}", *parameters)
    return list(map(_decode, texts))


def of_polls(database: Database, poll_ids: Sequence[str]) -> list[Report]:
    chunks = (poll_ids[start : start + _IDS_MAX] for start in range(0, len(poll_ids), _IDS_MAX))
    return [
        report
        for chunk in chunks
        for report in where(database, f"poll_id IN ({marks(len(chunk))})", *chunk)
    ]


def latest_ids(
    database: Database, epoch: Epoch, scope: str | None, before: tuple[str, str] | None, limit: int
) -> list[tuple[Any, ...]]:
    """The `polled_at` and `poll_id` of the reports that come before such a pair, newest first."""
    # As the index `polls_by_beginning` spells it.
    find = "strpos" if database.dialect == "postgres" else "instr"
    at = f"""substr(record, {find}(record, '"polled_at":"') + 13, 27)"""
    sql = f"SELECT {at}, poll_id FROM polls WHERE feed = ? AND epoch = ?"
    parameters: list[Any] = [epoch.feed, epoch.number]
    if scope is not None:
        sql += " AND scope = ?"
        parameters.append(scope)
    if before:
        sql += f" AND {at} <= ? AND ({at}, poll_id) < (?, ?)"
        parameters += [before[0], *before]
    return database.query(f"{sql} ORDER BY 1 DESC, poll_id DESC LIMIT ?", *parameters, limit)


def newest(database: Database, epoch: Epoch, scope: str, limit: int) -> list[Report]:
    condition = "feed = ? AND epoch = ? AND scope = ? ORDER BY finished_at DESC LIMIT ?"
    return where(database, condition, epoch.feed, epoch.number, scope, limit)


def is_unscoped(database: Database, epoch: Epoch) -> bool:
    """Whether the epoch has reports, and none is of a named scope."""
    sql = "SELECT scope FROM polls WHERE feed = ? AND epoch = ? ORDER BY scope DESC LIMIT 1"
    return database.values(sql, epoch.feed, epoch.number) == [""]


def horizon(now: float | None = None) -> str:
    """The latest time that a sound clock can have written by now."""
    return moment_text((time.time() if now is None else now) + _SKEW_SECONDS)


def has_later(database: Database, report: Report) -> bool:
    """Whether a later poll of the report's scope may have given deltas, even one that failed."""
    sql = """SELECT 1 FROM polls WHERE feed = ? AND epoch = ? AND scope = ? AND finished_at >= ?
        AND partition + 0 = ? AND seq + 0 > ? AND outcome <> 'not_modified' LIMIT 1"""
    at = report.feed, report.epoch, report.scope, report.finished_at
    return bool(database.query(sql, *at, report.partition, report.seq))


def last_finished(database: Database, feed: str, epoch: int, scope: str) -> Report | None:
    """The latest report of a poll that read the scope to its end."""
    condition = "feed = ? AND epoch = ? AND scope = ? AND outcome = 'finished'"
    latest = "AND finished_at <= ? ORDER BY finished_at DESC LIMIT 1"
    reports = where(database, f"{condition} {latest}", feed, epoch, scope, horizon())
    return next(iter(reports), None)


def latest_within(database: Database, partition: PartitionId, seq: int) -> list[Report]:
    """The last report that needs no delta beyond `seq`, if there is one."""
    condition = f"{AT_PARTITION} AND seq <= ?"
    return where(
        database, f"{condition} ORDER BY next_offset DESC LIMIT 1", *partition.columns, seq
    )


def losses_since(database: Database, epoch: Epoch, time: str) -> list[Report]:
    condition = "feed = ? AND epoch = ? AND outcome = 'lost' AND finished_at >= ?"
    return where(database, condition, epoch.feed, epoch.number, time)


def report_if_open(database: Database, begin: Begin) -> Report | None:
    """The report of the poll that is open on the scope of `begin`, as of its last step."""
    text = database.value(f"SELECT record FROM open_polls WHERE {AT_SCOPE}", *_scope_of(begin))
    return _decode(text) if text else None


def is_open(database: Database, begin: Begin) -> bool:
    sql = f"SELECT 1 FROM open_polls WHERE {AT_SCOPE} AND poll_id = ?"
    return bool(database.query(sql, *_scope_of(begin), begin.poll_id))


def keep_open(database: Database, begin: Begin, report: Report | None) -> None:
    """Store the report that a poll gets if it goes no further, or None once it has ended."""
    if report is None:
        database.execute(f"DELETE FROM open_polls WHERE {AT_SCOPE}", *_scope_of(begin))
    else:
        sql = "INSERT OR REPLACE INTO open_polls VALUES (?, ?, ?, ?, ?)"
        database.execute(sql, *_scope_of(begin), begin.poll_id, json_text(report))


def _scope_of(begin: Begin) -> tuple[str, int, str]:
    return begin.feed, begin.epoch, begin.scope
