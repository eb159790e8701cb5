"""What was set aside: quarantined rows, and deltas that a sink passed over."""

import re
from collections import defaultdict
from itertools import islice

import msgspec

from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.feed.file import Feed
from streams.queries.page import Page, check_limit, first_page, read_cursor, write_cursor
from streams.store.db.database import Database
from streams.store.ledger import entries
from streams.store.ledger.epochs import Epoch
from streams.store.tables import dead_letters as letters
from streams.store.tables import quarantine as stored
from streams.store.tables import sink_states

_FIXED_SKIPPED_MAX = 200
_PARTICULARS = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|-?\d+(?:[.,]\d+)*)(?!\w)""")


class QuarantinedRow(msgspec.Struct, frozen=True, kw_only=True):
    """A row as the latest poll that had it brought it."""

    id: str
    scope: str
    key: dict[str, str] | None
    reason: str
    line: int | None
    topic: str
    partition: int
    poll_id: str | None
    raw: bytes
    times: int
    first_at: str
    last_at: str
    fixed: bool = msgspec.field(name="mended")
    """Whether the source has since fixed or removed it."""
    dismissed: bool
    """Whether a person has given it up, with `streams quarantine dismiss`."""
    row: str
    """`raw` as text."""


class Cause(msgspec.Struct, frozen=True):
    cause: str
    """The rows' reason, with an ellipsis for the values and numbers in which they differ."""
    rows: list[QuarantinedRow]


def by_cause(page: Page[QuarantinedRow]) -> Page[Cause]:
    """A page's rows in groups, the largest first."""
    groups = defaultdict(list)
    for row in page.items:
        groups[_PARTICULARS.sub("…", row.reason)].append(row)
    causes = [Cause(_shared([row.reason for row in rows]), rows) for rows in groups.values()]
    return Page(sorted(causes, key=lambda one: -len(one.rows)), page.next)


def _shared(reasons: list[str]) -> str:
    columns = zip(*map(_PARTICULARS.findall, reasons), strict=False)
    shared = (column[0] if len(set(column)) == 1 else "…" for column in columns)
    return _PARTICULARS.sub(lambda _: next(shared, "…"), reasons[0])


def quarantine(
    database: Database,
    feed: Feed,
    epoch: Epoch,
    *,
    with_fixed: bool = False,
    cursor: str | None = None,
    limit: int = 50,
) -> Page[QuarantinedRow]:
    """A page of quarantined rows, in an order that is stable and means nothing."""
    check_limit(limit)
    query = f"quarantine {epoch.number}"
    after = "" if cursor is None else read_cursor(query, cursor, str)
    subjects = stored.subjects(database, epoch, after)
    items = []
    for subject in islice(subjects, limit + _FIXED_SKIPPED_MAX):
        after = subject.id
        fixed = stored.is_fixed(database, subject, cursor=feed.cursor is not None)
        dismissed = feed.cursor is not None and stored.is_dismissed(database, subject)
        if with_fixed or not (fixed or dismissed):
            items.append(_row(subject, fixed, dismissed))
        if len(items) == limit:
            break
    return Page(items, write_cursor(query, after) if next(subjects, None) else None)


def _row(subject: stored.Subject, fixed: bool, dismissed: bool) -> QuarantinedRow:
    record = subject.latest
    return QuarantinedRow(
        id=subject.id,
        scope=record.scope,
        key=record.key,
        reason=record.reason,
        line=record.line,
        topic=record.topic,
        partition=record.partition,
        poll_id=record.poll_id,
        raw=record.raw,
        times=subject.times,
        first_at=subject.first_at,
        last_at=subject.last_at,
        fixed=fixed,
        dismissed=dismissed,
        row=record.raw.decode(errors="backslashreplace"),
    )


class Letter(msgspec.Struct, frozen=True, kw_only=True):
    group: str
    """The sink or subscriber that passed it over."""
    at: str
    reason: str
    delta: DeltaRecord | None
    """None while the ledger lacks it, as after a restore."""
    resend: bool
    """Whether the sink has been asked to send it again."""


class StuckSink(msgspec.Struct, frozen=True, kw_only=True):
    sink: str
    reason: str
    """The receiver's answer, or why there was none."""
    delta: DeltaRecord | None
    """What it waits at, and can skip. None if no one delta is the cause."""


def stuck_sinks(database: Database, feed: Feed) -> list[StuckSink]:
    """List the sinks whose last try failed."""
    stuck = []
    for name in (sink.name for sink in feed.sink):
        if (state := sink_states.load(database, feed.name, name)) and state.failure:
            delta = None
            if at := state.failure.delta:
                partition = PartitionId(feed.name, state.position.epoch, at[0])
                delta = entries.delta_at(database, partition, at[1])
            stuck.append(StuckSink(sink=name, reason=state.failure.reason, delta=delta))
    return stuck


def dead_letters(
    database: Database, feed: str, *, cursor: str | None = None, limit: int = 50
) -> Page[Letter]:
    """A page of dead letters, by group and then in the ledger's order."""
    check_limit(limit)
    listed = sorted(letters.listed(database, feed))
    if cursor is not None:
        after = read_cursor("dead letters", cursor, tuple[str, int, int, int])
        listed = [one for one in listed if one[1:5] > after]
    page = first_page("dead letters", listed, limit, lambda one: one[1:5])
    items = [
        Letter(
            group=one.subscriber,
            at=one.added_at,
            reason=one.reason,
            delta=one.delta(database),
            resend=bool(one.resend),
        )
        for one in page.items
    ]
    return Page(items, page.next)
