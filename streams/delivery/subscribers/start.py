"""Where a subscriber begins if its group has no position, and a feed's deltas for `tail`."""

import threading
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.position import BEFORE_ALL, FeedPosition
from streams.core.rows.instants import time_text
from streams.feed.timetable import typed_time
from streams.modes.ledger_reader import LedgerReader
from streams.modes.mode import Mode
from streams.modes.reader import Request, Runs
from streams.store.ledger import epochs, lineage
from streams.store.tables.positions import check_group

_FORMS = (
    '`start` must be "first", "now", "snapshot", a time, or the text of a position, as '
    "`streams export` or `Subscription.position` gave it"
)
_RUN_DELTAS = 50
"""Few, since a slow pipe holds a run up after it has passed the gate for erased rows."""


def is_position(start: object) -> bool:
    return isinstance(start, str | bytes) and start.lstrip()[:1] in ("{", b"{")


def start_position(feed: str, mode: Mode, start: str | datetime | None) -> FeedPosition | None:
    """Return the position that `subscribe`'s `start` stands for; None for the first delta."""
    if start is None or start == "first":
        return None
    if start == "snapshot":
        now = position_at(feed, mode, None)
        return msgspec.structs.replace(now, snapshot=[BEFORE_ALL] * len(now.seqs))
    if isinstance(start, datetime):
        return position_at(feed, mode, time_text(start.replace(tzinfo=start.tzinfo or UTC)))
    if is_position(start):
        return FeedPosition.parse(start, feed)
    try:
        time = None if start == "now" else typed_time(str(start))
    except SettingsError:
        raise SettingsError(_FORMS) from None
    return position_at(feed, mode, time)


def position_at(feed: str, mode: Mode, time: str | None) -> FeedPosition:
    """Return the place before the first poll since `time`, or else the ledger's end."""
    if not mode.has_ledger:
        raise SettingsError("to begin now, at a time or with a snapshot, set STREAMS_DATABASE_URL")
    with mode.open_database() as database:
        epoch, seqs = lineage.position_before(database, epochs.required(database, feed), time)
        return FeedPosition.at(feed, epoch.number, seqs)


def tail(
    feed: str,
    mode: Mode,
    stop: threading.Event,
    *,
    from_start: bool,
    since: str | None,
    epoch: int | None,
    follow: bool,
    group: str | None = None,
) -> Runs:
    """Read deltas, by default from the ledger's end, or from the start of an epoch that is over."""
    request = Request(feed=feed, group=group, epoch=epoch, follow=follow, stop=stop)
    if group is not None:  # as `subscribe`: from its position, or else from the first delta
        check_group(group)
        if since:
            request = replace(request, start=position_at(feed, mode, since), start_is_a_time=True)
        return mode.reader(request).runs(_RUN_DELTAS)
    if from_start and not mode.has_ledger:
        return mode.reader(request).runs(_RUN_DELTAS)
    if not mode.has_ledger:
        raise SettingsError("pass --from-start, or set STREAMS_DATABASE_URL to begin elsewhere")
    with mode.open_database() as database:
        chosen = epochs.required(database, feed, epoch)
        over = chosen != epochs.latest(database, feed)
        if since or not (from_start or over):
            at, seqs = lineage.position_before(database, chosen, since)
            if epoch and at != chosen:
                at, seqs = chosen, [0] * chosen.partitions
        else:
            at = chosen if epoch else lineage.of(database, chosen)[0]
            seqs = [0] * at.partitions
    request = replace(request, start=FeedPosition.at(feed, at.number, seqs), hasty=True)
    return (
        LedgerReader(request, mode.open_database, closed=True) if over else mode.reader(request)
    ).runs(_RUN_DELTAS)
