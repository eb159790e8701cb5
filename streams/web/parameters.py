"""What pages and the API take from a request."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Path, Query, Request
from msgspec.structs import replace

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import Op
from streams.queries.page import ITEMS_MAX, as_stored, some_parts, typed_filter, typed_time
from streams.service.deadline import now_text
from streams.store.ledger import entries
from streams.web.feeds import Feeds, OpenFeed

_TIME = "2026-03-01, 2026-03-01T09:30:00+01:00, or 2h for two hours ago. No zone means UTC."
_UNTIL = "A time, as `since`. A date includes that day, which `streams changes --until` leaves out."
_MIDNIGHT, _END_OF_DAY = "T00:00:00.000000Z", "T23:59:59.999999Z"


async def _feeds(request: Request) -> Feeds:
    feeds: Feeds = request.app.state.feeds
    return feeds


async def refuse_unknown(request: Request) -> None:
    """A mistyped filter would otherwise pass every delta."""
    described = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known = [one["name"] for one in described["parameters"] if one["in"] == "query"]
    for name in request.query_params:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise SettingsError(f"there is no parameter {name!r} here: this path takes {takes}")


Served = Annotated[Feeds, Depends(_feeds)]
FeedName = Annotated[str, Path(description="The feed's name.")]
Cursor = Annotated[str, Query(description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=ITEMS_MAX, description="The most items on the page.")]
ScopeName = Annotated[str, Query(description="A scope, if the feed has scopes.")]
Time = Annotated[str, Query(description=_TIME)]


@dataclass
class RowName:
    """A row, or as much of its key as was typed."""

    scope: ScopeName = ""
    key: Annotated[
        tuple[str, ...], Query(description="Once for each key field, in order; or as name=value.")
    ] = ()
    part: Annotated[
        tuple[str, ...], Query(description="As `key`, but always in order, so `=` is only text.")
    ] = ()
    epoch: Annotated[int, Query(ge=0, description="An earlier epoch, not the latest.")] = 0

    def typed(self, fields: tuple[str, ...]) -> dict[str, str]:
        """Return the parts that were given, with the empty boxes that a form sends."""
        if not any(self.part):
            parts = some_parts(fields, list(self.key)) if any(self.key) else {}
            return {name: parts[name] for name in fields if name in parts}
        if len(self.part) != len(fields):
            raise SettingsError(f"give one value for each key field: {', '.join(fields)}")
        return dict(zip(fields, self.part, strict=True))

    def filled(self, opened: OpenFeed) -> dict[str, str]:
        """Return the parts to search for. An empty one stands for any, unless it was named."""
        typed = self.typed(opened.epoch.key_fields).items()
        parts = {name: text for name, text in typed if text or f"{name}=" in self.key}
        return as_stored(opened.feed, parts)

    def is_whole(self, opened: OpenFeed) -> bool:
        fields = opened.epoch.key_fields
        return len(self.typed(fields)) == len(fields) and bool(self.scope or not opened.feed.scopes)

    def whole(self, opened: OpenFeed) -> tuple[str, dict[str, str]]:
        """Return the scope and the key. A key such as `ref=5` is itself, if the ledger has it."""
        database, feed, epoch = opened
        if not self.is_whole(opened):
            scope = ", and `scope`" if feed.scopes else ""
            raise SettingsError(f"give `key` for each of {', '.join(epoch.key_fields)}{scope}")
        key = as_stored(feed, self.typed(epoch.key_fields))
        literal = as_stored(feed, dict(zip(epoch.key_fields, self.key, strict=False)))
        known = (
            one for one in (key, literal) if entries.knows(database, feed.name, self.scope, one)
        )
        return self.scope, next(known, key)


@dataclass
class Filters(RowName):
    """Which deltas are asked for. An empty value is no condition."""

    since: Time = ""
    until: Annotated[str, Query(description=_UNTIL)] = ""
    op: Annotated[tuple[Literal[Op, ""], ...], Query(description="Any of these ops.")] = ()
    field: Annotated[
        tuple[str, ...], Query(description="In a changed row, one of these fields changed.")
    ] = ()
    when: Annotated[str, Query(description="A condition in CEL, as a sink has it.")] = ""

    def only(self, opened: OpenFeed, *, after_since: bool = False) -> DeltaFilter:
        """With `after_since`, a poll at that very moment is left out, as by `streams changes`."""
        return typed_filter(
            self.since.strip() or None,
            _until(self.until.strip()),
            after_since=after_since,
            ops=tuple(op for op in self.op if op),
            fields=tuple(filter(None, self.field)),
            when=self.when.strip() or None,
            scope=self.scope or None,
            key=self.filled(opened),
        )

    def between(self, opened: OpenFeed) -> DeltaFilter:
        """Return the filter for net changes, which has both its times."""
        if not self.since.strip():
            raise SettingsError("give `since`, the time to compare from")
        only = self.only(opened, after_since=True)
        return replace(only, until=only.until or now_text())


def _until(text: str) -> str | None:
    time = typed_time(text) if text else None
    has_clock = re.search(r":|\d[Tt]\d", text)
    return time if has_clock or not time else time.replace(_MIDNIGHT, _END_OF_DAY)


NamedRow = Annotated[RowName, Depends()]
Filtered = Annotated[Filters, Depends()]
