"""Where a subscriber begins, if its group has no position."""

from datetime import UTC, datetime

from streams.core.errors import SettingsError
from streams.core.protocol.position import FeedPosition
from streams.core.rows.instants import time_text
from streams.feed.typed_time import typed_time
from streams.modes.mode import Mode
from streams.store.ledger import epochs, lineage

_FORMS = (
    '`start` must be "first", "now", a time, or the text of a position, as `streams export` or '
    "`Subscription.position` gave it"
)


def is_position(start: object) -> bool:
    return isinstance(start, str | bytes) and start.lstrip()[:1] in ("{", b"{")


def start_position(feed: str, mode: Mode, start: str | datetime | None) -> FeedPosition | None:
    """Return the position that `subscribe`'s `start` stands for; None for the first delta."""
    if start is None or start == "first":
        return None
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
        raise SettingsError("to begin now or at a time, set STREAMS_DATABASE_URL")
    with mode.open_database() as database:
        epoch, seqs = lineage.position_before(database, epochs.required(database, feed), time)
        return FeedPosition.at(feed, epoch.number, seqs)
