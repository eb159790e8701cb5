"""What pages and the API take from a request."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Path, Query, Request

from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import Op
from streams.queries.page import ITEMS_MAX, as_stored, some_parts, typed_time
from streams.web.feeds import Feeds, OpenFeed

_TIME = "2026-03-01, 2026-03-01T09:30:00+01:00, or 2h for two hours ago. No zone means UTC."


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
KeyParts = Annotated[
    tuple[str, ...], Query(description="Once for each key field, in order; or as name=value.")
]


@dataclass
class RowName:
    """A row, or as much of its key as was typed."""

    scope: ScopeName = ""
    key: KeyParts = ()

    def typed(self, fields: tuple[str, ...]) -> dict[str, str]:
        """A form sends its empty boxes too, which stand for any value."""
        parts = some_parts(fields, list(self.key)) if any(self.key) else {}
        return {name: parts[name] for name in fields if parts.get(name) or f"{name}=" in self.key}

    def stored(self, it: OpenFeed) -> dict[str, str]:
        return as_stored(it.feed, self.typed(it.epoch.key_fields))

    def is_whole(self, it: OpenFeed) -> bool:
        has_scope = bool(self.scope) or it.feed.scopes is None
        return has_scope and len(self.stored(it)) == len(it.epoch.key_fields)

    def whole(self, it: OpenFeed) -> tuple[str, dict[str, str]]:
        if not self.is_whole(it):
            scope = ", and `scope`" if it.feed.scopes else ""
            raise SettingsError(f"give `key` for each of {', '.join(it.epoch.key_fields)}{scope}")
        return self.scope, self.stored(it)


@dataclass
class Filters(RowName):
    """Which deltas are asked for. An empty value is no condition."""

    since: Time = ""
    until: Time = ""
    op: Annotated[tuple[Literal[Op, ""], ...], Query(description="Any of these ops.")] = ()
    field: Annotated[
        tuple[str, ...], Query(description="In a changed row, one of these fields changed.")
    ] = ()
    when: Annotated[str, Query(description="A condition in CEL, as a sink has it.")] = ""

    def only(self, it: OpenFeed) -> DeltaFilter:
        since, until = (
            typed_time(text.strip()) if text else None for text in (self.since, self.until)
        )
        if since and until and since > until:
            raise SettingsError("`since` is later than `until`")
        return DeltaFilter(
            since=since,
            until=until,
            ops=tuple(op for op in self.op if op),
            fields=tuple(filter(None, self.field)),
            when=self.when.strip() or None,
            scope=self.scope or None,
            key=self.stored(it),
        )


NamedRow = Annotated[RowName, Depends()]
Filtered = Annotated[Filters, Depends()]
