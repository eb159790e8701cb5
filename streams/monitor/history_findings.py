"""Findings from holding the ledger against the topics, the clock and its own past."""

from collections.abc import Iterator
from itertools import islice

from streams.core.health import Finding, Status, moment, span
from streams.feed.file import Feed
from streams.monitor.verdicts import command, with_path
from streams.store.db.database import Database
from streams.store.ledger import entries, erasures, poll_times
from streams.store.ledger.epochs import Epoch
from streams.store.tables import quarantine

_COUNTED_MAX = 100


def of_history(database: Database, feed: Feed, epoch: Epoch, status: Status) -> Iterator[Finding]:
    """Call it after `status.groups` was read, so that a running writer raises no false alarm."""
    if missing := _missing_entries(database, epoch, status):
        yield Finding(
            "ledger_behind",
            f"the ledger lacks {missing:,} deltas that were written to it",
            "it was restored from a backup: the ledger writer reads them from the topic again",
            command("ledger write", feed),
        )
    if ahead := poll_times.ahead_of(database, epoch, status.at):
        yield Finding(
            "clock_wrong",
            f"a poll is dated {span(moment(ahead) - status.at)} in the future",
            "its poller's clock was wrong, or this machine's is. Its deltas keep that date",
            "timedatectl status  # on each machine",
        )
    named = {found.subject for found in status.findings if found.code == "erasure_unfinished"}
    for it in islice(erasures.still_live(database, feed.name), _COUNTED_MAX):
        if (found := erasures.unfinished(it, erasures.RETURNED)).subject not in named:
            yield with_path(found, feed.path)
    if feed.cursor and (rows := list(islice(quarantine.listed(database, epoch), _COUNTED_MAX))):
        count = f"{len(rows)}{' or more' if len(rows) == _COUNTED_MAX else ''}"
        yield Finding(
            "rows_quarantined",
            f"{count} rows were set aside, and never delivered",
            f"{rows[0].latest.reason}. Fix them at the source, fix the feed file and poll with "
            "--rewind, or give them up with `streams quarantine dismiss`",
            command("quarantine list", feed),
        )


def _missing_entries(database: Database, epoch: Epoch, status: Status) -> int:
    writers = (group for group in status.groups if group.role == "ledger writer")
    return sum(
        max(lag.written - entries.head(database, epoch.place(lag.partition)).seq, 0)
        for writer in writers
        for lag in writer.partitions
        if lag.topic.endswith(".deltas")
    )
