"""A feed's deltas, for the command line."""

import threading
from dataclasses import replace

from streams.core.errors import SettingsError
from streams.core.protocol.position import FeedPosition
from streams.delivery.subscribers.start import position_at
from streams.modes.ledger_reader import LedgerReader
from streams.modes.mode import Mode
from streams.modes.reader import Request, Runs
from streams.store.ledger import epochs, lineage
from streams.store.tables.positions import check_group

_RUN_DELTAS = 1000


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
    """By default from the ledger's end. An epoch that is over is read from its start."""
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
