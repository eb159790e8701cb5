"""The answers that pages and the API share, and their JSON."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from streams.core.health import Status
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, delta_object
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.core.rows.paths import project
from streams.core.rows.policy import CompiledPolicy
from streams.queries.changes import changes
from streams.queries.history import Version, history, version_at
from streams.queries.lookup import check_fields, check_scope
from streams.queries.net_changes import NetChange, NetPage, net_changes, table
from streams.queries.page import ITEMS_MAX, Page, every_item, typed_time
from streams.queries.quarantine import stuck_sinks
from streams.queries.reviews import WithheldKey, waiting, withheld_keys
from streams.store.audit import heads, proofs
from streams.store.audit.heads import Heads
from streams.store.audit.proofs import Proof
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, holds, lineage, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.holds import HoldEvent
from streams.store.tables import dead_letters
from streams.store.tables.reviews import Kind
from streams.web.feeds import Feeds, OpenFeed
from streams.web.values import is_among
from streams.web.wording import just_before

NET_WAIT_SECONDS = 0.7
_CSV_LINES_AT_ONCE = 500


class Row(msgspec.Struct, frozen=True, kw_only=True):
    """One key at one time."""

    scope: str
    key: dict[str, str]
    as_of: str | None
    epoch: int
    """An earlier one than was asked for, if the feed has started afresh since `as_of`."""
    version: Version | None
    """Its last entry by then: `delta.after` is the row. Null if it had none."""
    holds: list[HoldEvent]
    """Every hold that was added or released, oldest first."""
    held: bool


class ProvenRow(msgspec.Struct, frozen=True):
    """The two files that `streams ledger verify --proof FILE --head FILE` checks."""

    head: Heads
    proof: Proof


def row(opened: OpenFeed, scope: str, key: dict[str, str], as_of: str) -> Row | None:
    """Look a row up. None if the ledger has never heard of the key."""
    database, feed, epoch = opened
    events = [one for one in holds.events(database, feed.name, scope) if one.key == key]
    if not (events or entries.knows(database, feed.name, scope, key)):
        return None
    time = typed_time(as_of.strip()) if as_of.strip() else None
    while time and (earlier := before_fresh_start(database, epoch, time)):
        epoch = earlier
    latest = history(database, epoch, scope, key, newest_first=True, limit=1).items
    version = version_at(database, epoch, scope, key, time) if time else next(iter(latest), None)
    return Row(
        scope=scope,
        key=key,
        as_of=time,
        epoch=epoch.number,
        version=version,
        holds=events,
        held=bool(holds.in_force(events)),
    )


def before_fresh_start(database: Database, epoch: Epoch, time: str = "") -> Epoch | None:
    """Return the epoch before the last fresh start, unless `time` lies after that start."""
    first = lineage.of(database, epoch)[0]
    if first.number == 1 or first.began_at <= time or timeline.has_entry_by(database, first, time):
        return None
    return epochs.required(database, epoch.feed, first.number - 1)


def proven(opened: OpenFeed, scope: str, key: dict[str, str]) -> ProvenRow:
    head = heads.take(opened.database, opened.feed.name)
    return ProvenRow(head, proofs.prove_key(opened.database, opened.epoch, scope, key, head))


def withheld(opened: OpenFeed, scope: str, cursor: str, limit: int) -> Page[WithheldKey]:
    database, _, epoch = opened
    for kind in ("changes", "deletes"):
        for one in waiting(database, epoch, kind, scope=scope).items:
            if one.review.deletes:
                return withheld_keys(
                    database, epoch, one.review, cursor=cursor or None, limit=limit
                )
    return Page([])


def to_review(opened: OpenFeed, status: Status | None) -> int:
    """Count what waits for a person: each scope's reviews, each sink's troubles, and quarantine."""
    database, feed, epoch = opened
    pages = (waiting(database, epoch, kind, limit=ITEMS_MAX) for kind in get_args(Kind))
    return (
        sum(not one.approved for page in pages for one in page.items)
        + len(stuck_sinks(database, feed))
        + len({one.subscriber for one in dead_letters.listed(database, feed.name)})
        + any(one.code == "rows_quarantined" for one in (status.findings if status else []))
    )


def checked(opened: OpenFeed, only: DeltaFilter) -> DeltaFilter:
    """Return the filter, unless it names a field or a scope that the feed does not have."""
    if only.fields:
        check_fields(opened.database, opened.epoch, only.fields)
    if only.scope:
        check_scope(opened.database, opened.epoch, only.scope)
    return only


def net(feeds: Feeds, opened: OpenFeed, only: DeltaFilter, cursor: str, limit: int) -> NetPage:
    """Give a page of net changes, whose `since` is the moment that was asked for."""
    database, feed, epoch = opened
    given = database, epoch, CompiledPolicy(feed.policy), checked(opened, only)
    page = feeds.net_views.page(*given, cursor=cursor or None, limit=limit, wait=NET_WAIT_SECONDS)
    return replace(page, since=just_before(page.since))


def as_csv(
    feeds: Feeds, name: str, number: int, only: DeltaFilter, *, net: bool
) -> Iterator[bytes]:
    """Give the net changes, or every delta, in the columns of `streams changes --format csv`."""
    with feeds.open(name, number) as (database, feed, epoch):
        pages = partial(changes, database, epoch, only, limit=ITEMS_MAX // 5)
        every = map(NetChange.of, every_item(lambda cursor: pages(cursor=cursor)))
        chosen = net_changes(database, epoch, CompiledPolicy(feed.policy), only) if net else every
        narrowed = (_with_only(change, only.fields) for change in chosen)
        lines = table(epoch, narrowed, scoped=feed.scopes is not None)
        yield "\ufeff".encode()  # without which Excel does not take it for UTF-8
        while some := list(islice(lines, _CSV_LINES_AT_ONCE)):
            csv.writer(text := io.StringIO()).writerows(some)
            yield text.getvalue().encode()


def _with_only(change: NetChange, fields: tuple[str, ...]) -> NetChange:
    if not fields:
        return change
    if change.op == "changed":
        paths = [path for path in change.changed_fields if is_among(path, fields)]
        return replace(change, changed_fields=paths)
    before, after = (
        text and encode_exact(project(decode_exact(text), fields)).decode()
        for text in (change.before, change.after)
    )
    return replace(change, before=before, after=after)


def as_json(answer: Any) -> bytes:
    """Encode an answer. Rows keep the source's own spelling, so that no number is rounded."""
    return encode_exact(_with_rows(answer))


def _with_rows(value: Any) -> Any:
    if isinstance(value, DeltaRecord):
        return delta_object(value)
    if isinstance(value, NetChange):
        return value.as_json()
    if isinstance(value, list):
        return list(map(_with_rows, value))
    if isinstance(value, msgspec.Struct) and not isinstance(value, Heads | Proof):
        names = zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)
        return {shown: _with_rows(getattr(value, name)) for shown, name in names}
    return value
