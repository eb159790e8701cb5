"""A feed's deltas, for a reader that keeps no position."""

import threading
from dataclasses import replace

from streams.connections import Connections
from streams.core.errors import SettingsError
from streams.core.position import FeedPosition
from streams.ledger import epochs, open_database, timeline
from streams.readers.from_ledger import LedgerReader
from streams.readers.reader import Request, Runs, open_reader

_RUN_DELTAS = 1000


def tail(
    feed: str,
    connections: Connections,
    stop: threading.Event,
    *,
    from_start: bool,
    since: str | None,
    epoch: int | None,
    follow: bool,
) -> Runs:
    """By default from the ledger's end. An epoch that is over is read from its start."""
    request = Request(feed=feed, connections=connections, epoch=epoch, follow=follow, stop=stop)
    if from_start and not (connections.embedded or connections.database_url):
        return open_reader(request).runs(_RUN_DELTAS)
    if not (connections.embedded or connections.database_url):
        raise SettingsError("pass --from-start, or set STREAMS_DATABASE_URL to begin elsewhere")
    with open_database(connections) as database:
        chosen = epochs.required(database, feed, epoch)
        over = chosen != epochs.latest(database, feed)
        seqs = [0] * chosen.partitions
        if since or not (from_start or over):
            seqs = timeline.seqs_before(database, chosen, since)
    request = replace(request, start=FeedPosition.at(feed, chosen.number, seqs), hasty=True)
    return (LedgerReader(request, closed=True) if over else open_reader(request)).runs(_RUN_DELTAS)
