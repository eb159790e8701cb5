"""The net changes between two times, counted in the background and read a page at a time."""

import threading
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from streams.core.errors import StreamsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.rows.policy import CompiledPolicy
from streams.queries.changes import FieldCount, ranked
from streams.queries.net_changes import KeySpan, NetChange, key_spans, net_of
from streams.queries.page import check_limit, read_cursor, typed_time, write_cursor
from streams.store.db.database import Database
from streams.store.ledger import lineage, poll_times
from streams.store.ledger.epochs import Epoch

VIEWS_MAX = 4
_IDLE_SECONDS = 300
_FIELDS_RANKED = 10
_LOOKS = 4
"""How often a request looks whether its page is full, while it waits for the count."""


class NetPage(msgspec.Struct, frozen=True, kw_only=True):
    since: str
    until: str
    """Ask with these two to get the same answer later."""
    history_begins: str | None
    """The time of the first rows, if the span begins before it: every row then counts as new."""
    progress: float
    """From 0 to 1. Below 1 the counts are still growing: ask again."""
    new: int
    changed: int
    deleted: int
    fields: list[FieldCount]
    """The fields that differ in the most rows."""
    items: list[NetChange]
    first: int
    """How many rows come before this page."""
    next: str | None


class _Count:
    """One pass over the keys of a span. It keeps where their entries are, and no row."""

    def __init__(self) -> None:
        self.spans: list[KeySpan] = []
        self.ops: Counter[str] = Counter()
        self.fields: Counter[str] = Counter()
        self.progress = 0.0
        self.error: Exception | None = None
        self.asked_at = time.monotonic()
        self.lock = threading.Lock()
        self.ended = threading.Event()

    def run(
        self,
        open_database: Callable[[], Database],
        epoch: Epoch,
        policy: CompiledPolicy,
        only: DeltaFilter,
    ) -> None:
        try:
            with open_database() as database:
                spans = key_spans(database, epoch, only)
                for index, change in enumerate(net_of(database, epoch, spans, policy, only)):
                    if self.ended.is_set():
                        return
                    with self.lock:
                        self.progress = index / len(spans)
                        if change:
                            self.spans.append(spans[index])
                            self.ops[change.op] += 1
                            self.fields.update(change.changed_fields)
            self.progress = 1.0
        except Exception as error:  # the next request raises it
            self.error = error
        finally:
            self.ended.set()


class NetViews:
    """The counts that were asked for lately. One more ends that which has waited longest."""

    def __init__(self, open_database: Callable[[], Database]) -> None:
        self._open_database = open_database
        self._counts: dict[bytes, _Count] = {}
        self._lock = threading.Lock()

    def page(
        self,
        database: Database,
        epoch: Epoch,
        policy: CompiledPolicy,
        only: DeltaFilter,
        *,
        cursor: str | None = None,
        limit: int = 50,
        wait: float,
    ) -> NetPage:
        """Give what is known after `wait` seconds at most. The filter must have both its times."""
        check_limit(limit)
        since, until, first, stamp = only.since or "", only.until or "", 0, None
        if cursor is not None:
            since, until, first, stamp = read_cursor("net", cursor, tuple[str, str, int, int])
            since, until = typed_time(since), typed_time(until)
        only, first = msgspec.structs.replace(only, since=since, until=until), max(first, 0)
        runs = poll_times.runs_between(database, epoch, since, until)
        if stamp not in (None, runs):
            raise StreamsError("more of these polls has reached the ledger: ask for the first page")
        name = msgspec.json.encode([epoch.feed, epoch.number, policy.text, repr(only), runs])
        count = self._count(name, epoch, policy, only)
        for _ in range(_LOOKS):
            if count.ended.wait(wait / _LOOKS) or len(count.spans) >= first + limit:
                break
        if count.error:
            with self._lock:
                self._counts.pop(name, None)
            raise count.error
        with count.lock:
            progress, spans = count.progress, count.spans[first : first + limit]
            ops, fields, end = count.ops.copy(), count.fields.copy(), first + len(spans)
        more = progress < 1 or end < ops.total()
        oldest = lineage.of(database, epoch)[0]
        has_past = poll_times.has_entry_by(database, oldest, since)
        return NetPage(
            since=since,
            until=until,
            history_begins=None if has_past else poll_times.first_entry_at(database, oldest),
            progress=progress,
            new=ops["new"],
            changed=ops["changed"],
            deleted=ops["deleted"],
            fields=ranked(fields, _FIELDS_RANKED),
            items=list(filter(None, net_of(database, epoch, spans, policy, only))),
            first=first,
            next=write_cursor("net", (since, until, end, runs)) if more else None,
        )

    def close(self) -> None:
        with self._lock:
            for count in self._counts.values():
                count.ended.set()

    def _count(
        self, name: bytes, epoch: Epoch, policy: CompiledPolicy, only: DeltaFilter
    ) -> _Count:
        with self._lock:
            if (count := self._counts.pop(name, None)) is None:
                count = _Count()
                given = self._open_database, epoch, policy, only
                threading.Thread(target=count.run, args=given, daemon=True).start()
            count.asked_at = now = time.monotonic()
            for other, old in list(self._counts.items()):
                if len(self._counts) >= VIEWS_MAX or now - old.asked_at > _IDLE_SECONDS:
                    self._counts.pop(other).ended.set()
            self._counts[name] = count
        return count
