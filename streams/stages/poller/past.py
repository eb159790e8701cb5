"""Polls as of a past time. A scope's history only grows forwards."""

from datetime import UTC, datetime

from streams.core.errors import SettingsError
from streams.core.protocol.records import COMPLETE
from streams.core.protocol.summary import Summary, is_whole
from streams.core.rows.instants import time_text
from streams.store.db.database import Database
from streams.store.ledger import polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables.scopes import ScopeRecord

_REPORTS_MAX = 1000


def history_end(database: Database, epoch: Epoch, scope: str) -> str:
    """When the scope's last poll began, or "". One that failed and changed nothing is left out."""
    claimed = ScopeRecord(database, epoch, scope).polled_at() or ""
    reports = polls.newest(database, epoch, scope, _REPORTS_MAX)
    times = [
        report.polled_at
        for report in reports
        if report.outcome in COMPLETE or Summary.of("", [report]).deltas
    ]
    is_reported = is_whole([report for report in reports if report.polled_at == claimed])
    if not is_reported or (not times and len(reports) == _REPORTS_MAX):
        times.append(claimed)
    return max(times, default="")


def check_past(database: Database, epoch: Epoch, scope: str, at: str) -> None:
    if at > time_text(datetime.now(UTC)):
        raise SettingsError(f"{at} is in the future: a poll can only be given a past time")
    if at < (end := history_end(database, epoch, scope)):
        raise SettingsError(
            f"{f'{epoch.feed} {scope}'.strip()} was polled as of {end}, which is after {at}. "
            "Load the past first: under a new feed name, or after `streams epoch new`"
        )
