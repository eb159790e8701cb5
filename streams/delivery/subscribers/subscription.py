"""`streams.subscribe`: a feed's deltas, in a blocking loop or an asynchronous one."""

import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self, TypeVar

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.position import BEFORE_ALL, FeedPosition
from streams.core.protocol.records import DeltaRecord, Op
from streams.core.rows.instants import time_text
from streams.delivery.subscribers.delta import Delta, public
from streams.feed.connections import Connections
from streams.feed.file import NAME
from streams.feed.timetable import typed_time
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.modes.reader import LedgerReader, Reader, Request, Runs
from streams.store.ledger import epochs, lineage
from streams.store.tables.positions import check_group

Item = TypeVar("Item")
_TURN_SECONDS = 1
_MOMENT_SECONDS = 0.01
_SINGLY_RUN_DELTAS = 128
_FORMS = (
    '`start` must be "first", "now", "snapshot", a time, or the text of a position, as '
    "`streams export` or `Subscription.position` gave it"
)
_RUN_DELTAS = 50
"""Few, since a slow pipe holds a run up after it has passed the gate for erased rows."""


def in_turns(readers: Sequence[Reader], size: int) -> Runs:
    """Yield each reader's runs and pauses, until it pauses or has had a second."""
    with ExitStack() as stack:
        waiting = {reader: stack.enter_context(closing(reader.runs(size))) for reader in readers}
        while waiting:
            for reader, runs in list(waiting.items()):
                turn_ends = time.monotonic() + _TURN_SECONDS
                for run in runs:
                    yield run
                    if not run:
                        break
                    if time.monotonic() > turn_ends:
                        reader.finish(run[-1])  # it is not asked for the next until its next turn
                        break
                else:
                    del waiting[reader]


async def off_thread(items: Generator[Item, None, None]) -> AsyncGenerator[Item, None]:
    """Yield a generator's items, each made in another thread, and only when it is asked for."""
    import asyncio

    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "streams subscriber")
    try:
        # Asking finishes the last item, so a cancellation must not withdraw the request.
        ask = partial(loop.run_in_executor, thread, next, items, None)
        while (item := await asyncio.shield(ask())) is not None:
            yield item
    finally:
        closed = loop.run_in_executor(thread, items.close)
        thread.shutdown(wait=False)
        await asyncio.shield(closed)


class Subscription:
    """A feed's deltas, each once, and in order for each key. Get one from `subscribe`.

    A delta, or a batch, counts as finished when you ask for the next. One that you leave by
    `break` or an exception comes again in the group's next run, unless you call `commit` first.
    """

    def __init__(self, readers: Sequence[Reader], only: DeltaFilter) -> None:
        self._readers = {reader.request.feed: reader for reader in readers}
        self._only = only
        self._last: DeltaRecord | None = None
        self._committed: DeltaRecord | None = None
        # Weak, so that leaving a plain `for` loop ends the reading at once.
        self._loop: weakref.ref[Generator[Any, None, None]] | None = None
        self._closing_async: list[AsyncGenerator[Any, None]] | None = None
        """Within `async with`, the loops to close. Left to asyncio, that is done a moment later."""

    def __iter__(self) -> Iterator[Delta]:
        self.close()
        loop = self._singly()
        self._loop = weakref.ref(loop)
        return loop

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self._begin_async(1, singly=True)

    def batches(self, size: int = 500) -> Iterator[list[Delta]]:
        """Yield lists of 1 to `size` deltas of one feed. It never waits for a list to fill."""
        _check_size(size)
        self.close()
        loop = self._batches(size)
        self._loop = weakref.ref(loop)
        return loop

    def async_batches(self, size: int = 500) -> AsyncIterator[list[Delta]]:
        """As `batches`, for `async for`."""
        _check_size(size)
        return self._begin_async(size, singly=False)

    @property
    def position(self) -> str:
        """The place after the last delta that you were given, as text for `start`."""
        reader, *others = self._readers.values()
        if reader.request.group:
            raise StreamsError("a group keeps its own position: subscribe without one to keep it")
        if others:
            raise StreamsError("a position is in one feed: subscribe to each alone, or use a group")
        if reader.epoch is None or not reader.finished:
            raise StreamsError("a subscription has a position only once reading has begun")
        given = [reader.finished[partition] for partition in range(reader.partitions)]
        last_id = reader.last_id
        if last := self._last:
            partition, after = reader.position_after(last)
            last_id = last.id if after.seq > given[partition].seq else last_id
            given[partition] = after
        seqs, snapshot = [at.seq for at in given], [at.snapshot for at in given]
        position = FeedPosition.at(reader.request.feed, reader.epoch, seqs, reader.history, last_id)
        return msgspec.structs.replace(position, snapshot=snapshot if any(snapshot) else None).text

    def commit(self) -> None:
        """Count all that you were given as finished, without asking for more."""
        self._committed = self._last
        for feed, reader in self._readers.items():
            if self._last and self._last.feed == feed:
                reader.finish(self._last)
            reader.commit()

    def stop(self) -> None:
        """End the loop after the delta or batch in hand. For any thread, or a signal handler."""
        for reader in self._readers.values():
            reader.request.stop.set()

    def close(self) -> None:
        """Commit what is finished, and leave the group."""
        if self._loop and (loop := self._loop()):
            loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._closing_async = []
        return self

    async def __aexit__(self, *_: object) -> None:
        loops, self._closing_async = self._closing_async or [], None
        for loop in loops:
            await loop.aclose()

    def _batches(self, size: int) -> Generator[list[Delta], None, None]:
        with closing(in_turns(list(self._readers.values()), size)) as runs:
            for run in runs:
                if deltas := self._hand_out(run):
                    yield deltas

    def _singly(self) -> Generator[Delta, None, None]:
        """Take runs, and cut one short after a moment, so that the reader does its checks."""
        passes, now = self._only.passes if self._only.is_set else None, time.monotonic
        with closing(in_turns(list(self._readers.values()), _SINGLY_RUN_DELTAS)) as runs:
            for run in runs:
                if not run:
                    self._last = None
                    continue
                reader, stale_at, done = self._readers[run[0].feed], now() + _MOMENT_SECONDS, 0
                is_stopped = reader.request.stop.is_set
                try:
                    for delta in run:
                        if passes is None or passes(delta):
                            self._last = delta
                            yield public(delta)
                        done += 1
                        if now() > stale_at or is_stopped():
                            break
                finally:
                    done += done < len(run) and run[done] is self._committed
                    del run[done:]
                    if run:
                        reader.finish(run[-1])
                self._last = run[-1]

    def _begin_async(self, size: int, *, singly: bool) -> AsyncGenerator[Any, None]:
        self.close()
        loop = self._async_items(size, singly)
        if self._closing_async is not None:
            self._closing_async.append(loop)
        return loop

    async def _async_items(self, size: int, singly: bool) -> AsyncGenerator[Any, None]:
        async with aclosing(off_thread(in_turns(list(self._readers.values()), size))) as runs:
            async for run in runs:
                if deltas := self._hand_out(run):
                    yield deltas[0] if singly else deltas

    def _hand_out(self, run: list[DeltaRecord]) -> list[Delta]:
        self._last = run[-1] if run else None
        return list(map(public, self._only.passing(run)))


def _check_size(size: int) -> None:
    if size < 1:
        raise SettingsError("a batch's size must be at least 1")


def subscribe(
    feed: str | Sequence[str],
    *,
    group: str | None = None,
    start: str | datetime | None = None,
    ops: Collection[Op] | None = None,
    fields: Collection[str] | None = None,
    when: str | None = None,
    epoch: int | None = None,
    follow: bool = True,
    connections: Connections | None = None,
) -> Subscription:
    """Read the deltas of the feed with this name, or of a list of feeds, from the first.

    group: the name under which your position is kept. Without one, nothing is kept. With a list of
        feeds, each has a group of its own, named GROUP.FEED.
    start: "now", a time, or a position from `streams export` or `Subscription.position`, to begin
        at instead. "snapshot" gives each current row as `new`, and then what follows. A group's
        own position comes first.
    ops: only these of "new", "changed" and "deleted".
    fields: a changed row is given only if one of these changed.
    when: a condition in CEL, such as 'after.state == "closed"'.
    epoch: your consent to a new epoch, which is otherwise a `NewEpoch` error.
    follow: whether to wait for more deltas at the end.
    connections: by default, from the STREAMS_* environment variables.
    """
    is_list = isinstance(feed, list | tuple) and bool(feed)
    names: list[Any] = list(feed) if is_list else [feed]
    for name in names:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise SettingsError(f"give the feed's name, as its feed file has it, not {name!r}")
    if epoch is not None and epoch < 1:
        raise SettingsError("epochs count from 1")
    if len(names) > 1 and (epoch or is_position(start)):
        raise SettingsError("an epoch or a position is of one feed: subscribe to that one alone")
    if isinstance(ops, str) or isinstance(fields, str):
        raise SettingsError("`ops` and `fields` are lists of names")
    only = DeltaFilter(ops=tuple(ops or ()), fields=tuple(fields or ()), when=when)
    mode, stop, readers = choose_mode(connections), threading.Event(), []
    for name in dict.fromkeys(names):
        feed_group = f"{group}.{name}" if is_list and group else group
        if feed_group is not None:
            check_group(feed_group)
        position = start_position(name, mode, start)
        if position and epoch and position.epoch > epoch:
            raise SettingsError(f"`start` is in epoch {position.epoch} already, not {epoch}")
        request = Request(
            feed=name,
            group=feed_group,
            start=position,
            start_is_a_time=position is not None and not is_position(start),
            epoch=epoch,
            follow=follow,
            pauses=True,
            stop=stop,
        )
        readers.append(mode.reader(request))
    return Subscription(readers, only)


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
