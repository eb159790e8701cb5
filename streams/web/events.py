"""A feed's deltas as server-sent events. Each event's id is the position after it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import closing

from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.position import FeedPosition, NewEpoch
from streams.delivery.subscribers.start import start_position
from streams.modes.ledger_reader import LedgerReader
from streams.modes.reader import Request
from streams.store.ledger import epochs, lineage
from streams.web.answers import as_json
from streams.web.feeds import Feeds

STREAMS_MAX = 32
DELTAS_AT_ONCE = 500
_PAUSE_SECONDS = 0.3
_QUIET_SECONDS_MAX = 15


class LimitedStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        if state.streams >= STREAMS_MAX:
            raise Unavailable(f"{STREAMS_MAX} streams and downloads are open: try again later")
        state.streams += 1
        try:
            await super().__call__(scope, receive, send)
        finally:
            state.streams -= 1


class Events:
    """They are read from the ledger in either mode, so retention cannot take any away."""

    def __init__(self, feeds: Feeds, name: str, start: str, only: DeltaFilter) -> None:
        """Raises if the stream cannot begin at `start`, while there is still a status to give."""
        self._feeds = feeds
        self._only = only
        with feeds.open(name) as it:
            position = start_position(name, feeds.mode, start)
            if position is None:
                first = lineage.of(it.database, it.epoch)[0]
                position = FeedPosition.at(name, first.number, [0] * first.partitions)
            epoch = epochs.required(it.database, name, position.epoch)
        if len(position.seqs) != epoch.partitions or max(position.seqs) >= 2**63:
            raise position.foreign()
        self._position = replace(position, history=position.history or epoch.history)
        self._opening = b"retry: 2000\n" + self._mark() + self._read()[0]

    async def stream(self, *, follow: bool) -> AsyncIterator[bytes]:
        """It outlasts an outage. Any other error is its last event."""
        yield self._opening
        sent_at = time.monotonic()
        while not self._feeds.stop.is_set():
            try:
                text, moved = await run_in_threadpool(self._read)
            except StreamsError as error:
                if not (follow and isinstance(error, Unavailable)):
                    yield b"event: error\ndata: %s\n\n" % as_json({"error": str(error)})
                    return
                text, moved = b": the ledger does not answer\n\n", False
                await asyncio.sleep(1)
            if text or time.monotonic() - sent_at > _QUIET_SECONDS_MAX:
                yield text or self._mark()
                sent_at = time.monotonic()
            if not moved:
                if not follow:
                    yield self._mark()
                    return
                await asyncio.sleep(_PAUSE_SECONDS)

    def _mark(self) -> bytes:
        """An id without data is no event, but a client that comes back goes on from it."""
        return b"id: %s\n\n" % self._position.text.encode()

    def _read(self) -> tuple[bytes, bool]:
        """The next events, and whether the position has moved."""
        at = self._position
        with self._feeds.mode.open_database() as database:
            later = epochs.listed(database, at.feed)[at.epoch :]
        request = Request(feed=at.feed, start=at, follow=False)
        reader = LedgerReader(request, self._feeds.mode.open_database, closed=True)
        with closing(reader.runs(DELTAS_AT_ONCE)) as runs:
            deltas = next(runs, [])
        events, seqs = [], list(at.seqs)
        for delta in deltas:
            seqs[delta.partition] = delta.seq
            self._position = FeedPosition.at(at.feed, at.epoch, [*seqs], at.history, delta.id)
            if self._only.passes(delta):
                data = as_json(delta).translate(None, b"\r\n")
                events.append(b"data: %s\n%s" % (data, self._mark()))
        if later and not deltas:
            if not (after := later[0]).continues:
                raise NewEpoch(
                    f"{at.feed} has started afresh in epoch {after.number}, which gives every row "
                    "as new and deletes none. Clear what you built, and ask again with start=first"
                )
            zeros = [0] * after.partitions
            self._position = FeedPosition.at(at.feed, after.number, zeros, after.history)
        return b"".join(events), self._position != at
