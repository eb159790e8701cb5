"""A feed's deltas as server-sent events. Each event's id is the position after it."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import closing, suppress

import msgspec
from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import Content, StreamingResponse
from starlette.types import Receive, Scope, Send

from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.position import FeedPosition, NewEpoch
from streams.delivery.subscribers.subscription import start_position
from streams.modes.reader import LedgerReader, Request
from streams.store.ledger import epochs, lineage
from streams.web.access import Person
from streams.web.answers import as_json
from streams.web.feeds import Feeds
from streams.web.parameters import Filters

STREAMS_MAX = 32
DELTAS_AT_ONCE = 500
_PAUSE_SECONDS = 0.3
_QUIET_SECONDS_MAX = 15
_EVENTS = "text/event-stream"
_RETRY, _OUTAGE = b"retry: 2000\n", b": the ledger does not answer\n\n"
_SIGNED_OUT = "the session has ended, or its token was removed"


class Event(msgspec.Struct, frozen=True):
    """A server-sent event, as the API describes it."""

    id: str = ""
    data: str = ""
    """A `DeltaRecord` as JSON; or a `Problem`, if `event` is `error`."""
    event: str = ""


class LimitedStream(StreamingResponse):
    """One of the few answers that stay open. It breaks off once its reader may no longer read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, state = HTTPConnection(scope), scope["app"].state
        if request.state.is_head:
            return await self._answer_at_once(b"", send)
        if state.streams >= STREAMS_MAX:
            if _EVENTS in request.headers.get("accept", ""):  # after a 503, a browser gives up
                return await self._answer_at_once(_RETRY + b": too many streams are open\n\n", send)
            raise Unavailable(f"{STREAMS_MAX} streams and downloads are open: try again later")
        self.body_iterator = self._while_allowed(self.body_iterator, request.state.who)
        state.streams += 1
        try:
            await super().__call__(scope, receive, send)
        finally:
            state.streams -= 1

    async def _answer_at_once(self, body: bytes, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": body})

    async def _while_allowed(
        self, chunks: AsyncIterable[Content], who: Callable[[], Person | None]
    ) -> AsyncIterator[Content]:
        async for chunk in chunks:
            if who() is None:
                if self.media_type != _EVENTS:  # a download that just ended would pass for whole
                    raise PermissionError(_SIGNED_OUT)
                yield _error_event(_SIGNED_OUT)
                return
            if chunk:
                yield chunk


def _error_event(message: str) -> bytes:
    return b"event: error\ndata: %s\n\n" % as_json({"error": message})


class Events:
    """A feed's deltas from the ledger, in either mode, so retention cannot take any away."""

    def __init__(self, feeds: Feeds, name: str, start: str, filters: Filters) -> None:
        self._feeds = feeds
        self._name = name
        self._start = start
        self._filters = filters
        self._only: DeltaFilter | None = None

    def response(self, *, follow: bool) -> LimitedStream:
        """Raises if the stream cannot begin at its start, while there is still a status to give."""
        opening = _OUTAGE
        with suppress(*[Unavailable] * follow):
            opening = self._next()[0]
        unbuffered = {"X-Accel-Buffering": "no"}
        return LimitedStream(self._stream(_RETRY + opening, follow), 200, unbuffered, _EVENTS)

    async def _stream(self, opening: bytes, follow: bool) -> AsyncIterator[bytes]:
        """It outlasts an outage. Any other error is its last event."""
        yield opening
        sent_at = time.monotonic()
        while not self._feeds.stop.is_set():
            try:
                text, moved = await run_in_threadpool(self._next)
            except StreamsError as error:
                if not (follow and isinstance(error, Unavailable)):
                    yield _error_event(str(error))
                    return
                text, moved = _OUTAGE, False
                await asyncio.sleep(1)
            if text or time.monotonic() - sent_at > _QUIET_SECONDS_MAX:
                text, sent_at = text or self._mark(), time.monotonic()
            yield text
            if not moved:
                if not follow:
                    yield self._mark()
                    return
                await asyncio.sleep(_PAUSE_SECONDS)

    def _next(self) -> tuple[bytes, bool]:
        """The next events, and whether the position has moved."""
        if self._only is not None:
            return self._read(self._only)
        with self._feeds.open(self._name) as opened:
            only = self._filters.only(opened)
            start = self._start or only.since or "now"
            if (position := start_position(self._name, self._feeds.mode, start)) is None:
                first = lineage.of(opened.database, opened.epoch)[0]
                position = FeedPosition.at(self._name, first.number, [0] * first.partitions)
            epoch = epochs.required(opened.database, self._name, position.epoch)
        if len(position.seqs) != epoch.partitions or max(position.seqs) >= 2**63:
            raise position.foreign()
        self._position = replace(position, history=position.history or epoch.history)
        self._only = only
        return self._mark() + self._read(only)[0], True

    def _mark(self) -> bytes:
        """An id without data is no event, but a client that comes back goes on from it."""
        return b"id: %s\n\n" % self._position.text.encode()

    def _read(self, only: DeltaFilter) -> tuple[bytes, bool]:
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
            if only.passes(delta):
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
