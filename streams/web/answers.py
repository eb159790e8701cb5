"""The answers that pages and the API share, and their JSON."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import DeltaRecord, delta_object
from streams.queries.changes import changes
from streams.queries.history import Version, history, version_at
from streams.queries.net_changes import NetChange, table
from streams.queries.page import Page, every_item, typed_time
from streams.queries.reviews import WithheldKey, withheld_keys
from streams.store.audit import heads, proofs
from streams.store.audit.heads import Heads
from streams.store.audit.proofs import Proof
from streams.store.ledger import holds
from streams.store.ledger.holds import HoldEvent
from streams.store.tables import reviews
from streams.web.feeds import Feeds, OpenFeed

_CSV_LINES_AT_ONCE = 500
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Row(msgspec.Struct, frozen=True, kw_only=True):
    """One key at one time."""

    scope: str
    key: dict[str, str]
    as_of: str | None
    version: Version | None
    """Its last entry by then: `delta.after` is the row. Null if it had none."""
    holds: list[HoldEvent]
    """Every hold that was added or released, oldest first."""
    held: bool


class ProvenRow(msgspec.Struct, frozen=True):
    """The two files that `streams ledger verify --proof FILE --head FILE` checks."""

    head: Heads
    proof: Proof


def row(it: OpenFeed, scope: str, key: dict[str, str], as_of: str) -> Row | None:
    """None if the ledger has never heard of the key."""
    events = [one for one in holds.events(it.database, it.feed.name, scope) if one.key == key]
    latest = history(it.database, it.epoch, scope, key, newest_first=True, limit=1).items
    if not (latest or events):
        return None
    version, time = next(iter(latest), None), typed_time(as_of.strip()) if as_of else None
    if time:
        version = version_at(it.database, it.epoch, scope, key, time)
    held = bool(holds.in_force(events))
    return Row(scope=scope, key=key, as_of=time, version=version, holds=events, held=held)


def proven(it: OpenFeed, scope: str, key: dict[str, str]) -> ProvenRow:
    head = heads.take(it.database, it.feed.name)
    return ProvenRow(head, proofs.prove_key(it.database, it.epoch, scope, key, head))


def withheld(it: OpenFeed, scope: str, cursor: str, limit: int) -> Page[WithheldKey]:
    for review in reviews.listed(it.database, it.epoch, "deletes", "waiting", scope):
        return withheld_keys(it.database, it.epoch, review, cursor=cursor or None, limit=limit)
    return Page([])


def changes_as_csv(feeds: Feeds, name: str, only: DeltaFilter) -> Iterator[bytes]:
    """Every delta that passes, newest first, in the columns of `streams changes --format csv`."""
    with feeds.open(name) as it:
        pages = partial(changes, it.database, it.epoch, only, limit=200)
        found = map(NetChange.of, every_item(lambda cursor: pages(cursor=cursor)))
        lines = table(it.epoch, found, scoped=it.feed.scopes is not None)
        yield "\ufeff".encode()  # without which Excel does not take it for UTF-8
        while some := list(islice(lines, _CSV_LINES_AT_ONCE)):
            csv.writer(text := io.StringIO()).writerows(some)
            yield text.getvalue().encode()


def as_json(answer: Any) -> bytes:
    """Rows are JSON in the source's own spelling, so that no number is rounded."""
    return _encode(_with_rows(answer))


def _with_rows(value: Any) -> Any:
    if isinstance(value, DeltaRecord):
        return delta_object(value)
    if isinstance(value, list):
        return list(map(_with_rows, value))
    if isinstance(value, msgspec.Struct) and not isinstance(value, Heads | Proof):
        names = zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)
        return {shown: _with_rows(getattr(value, name)) for shown, name in names}
    return value
