"""The JSON API. A function's docstring is its description in /openapi.json."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.openapi.utils import get_openapi

from streams.admin.approvals import Approval
from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord
from streams.delivery.subscribers.subscription import is_position
from streams.queries.changes import FieldCount, busiest_fields, changes
from streams.queries.columns import ColumnEvent, FeedColumn, column_events, columns
from streams.queries.history import Version, history
from streams.queries.lookup import NearKeys, near_keys
from streams.queries.net_changes import NetPage
from streams.queries.page import Page
from streams.queries.polls import Poll, polls
from streams.queries.quarantine import (
    Cause,
    Letter,
    StuckSink,
    by_cause,
    dead_letters,
    quarantine,
    stuck_sinks,
)
from streams.queries.reviews import Waiting, WithheldKey, waiting
from streams.queries.status import FeedStatus, ScopeHealth, feed_status, feeds_page, scopes_page
from streams.store.tables.reviews import Kind
from streams.web import actions, answers
from streams.web.actions import Consent, Dismissal, Done, Order, SinkOrder, SinkVerb, Verb
from streams.web.answers import ProvenRow, Row
from streams.web.events import Event, Events, LimitedStream
from streams.web.parameters import (
    Cursor,
    FeedName,
    Filtered,
    Limit,
    NamedRow,
    ScopeName,
    Served,
    Time,
    refuse_unknown,
)

_REF = "#/components/schemas/{name}"
_schemas: dict[str, Any] = {}
_PROBLEMS = {
    "4XX": "400: a wrong request. 401, 403: the token. 404: no such feed or row. 409: not now.",
    "503": "A server does not answer, or the console is at a limit: try again.",
}
router = APIRouter(
    prefix="/api/v1/feeds",
    dependencies=[Depends(refuse_unknown)],
    generate_unique_id_function=lambda route: route.name,
)
_LOOK_SECONDS = 10
_Route = TypeVar("_Route", bound=Callable[..., Response])


class Problem(msgspec.Struct, frozen=True):
    error: str
    """The cause and, where there is one, the fix."""


def answering(kind: Any, media_type: str = "application/json") -> dict[int | str, dict[str, Any]]:
    """Make a route's `responses`. FastAPI describes the requests, and msgspec our answers."""
    (answer, problem), named = msgspec.json.schema_components([kind, Problem], ref_template=_REF)
    _schemas.update(named)
    responses: dict[int | str, dict[str, Any]] = {
        status: {"description": text, "content": {"application/json": {"schema": problem}}}
        for status, text in _PROBLEMS.items()
    }
    responses[200] = {"description": "The answer.", "content": {media_type: {"schema": answer}}}
    return responses


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="Snapshot Streams",
        version=version("snapshot-streams"),
        description="Follow a page's `next` until it is null: one that has it may be empty.",
        routes=app.routes,
        servers=[{"url": "."}],
    )
    row, delta = {"type": ["object", "null"]}, _schemas["DeltaRecord"]
    delta["description"] = "A delta. Its rows keep the source's own spelling of each number."
    delta["properties"] |= {"before": row, "after": row, "erased": {"type": "boolean"}}
    _schemas["NetChange"]["properties"] |= {"before": row, "after": row}
    document["components"]["schemas"] |= _schemas
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return document


def _get(path: str, kind: Any, media_type: str = "application/json") -> Callable[[_Route], _Route]:
    return router.get(path, responses=answering(kind, media_type), response_class=Response)


def _json(answer: Any) -> Response:
    return Response(answers.as_json(answer), media_type="application/json")


def _csv(lines: Iterator[bytes], name: str) -> Response:
    saved = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return LimitedStream(lines, headers=saved, media_type="text/csv")


@_get("", Page[FeedStatus])
def list_feeds(feeds: Served, cursor: Cursor = "", limit: Limit = 50) -> Response:
    """Each feed's health, by name."""
    by_name = sorted(feeds.statuses(_LOOK_SECONDS), key=lambda status: status.feed)
    page = feeds_page(by_name, cursor or None, limit)
    return _json(Page(list(map(feed_status, page.items)), page.next))


@_get("/{feed}", FeedStatus)
def get_feed(feeds: Served, feed: FeedName) -> Response:
    """A feed's health, and each consumer's lag, as `streams status --json` prints them."""
    return _json(feed_status(feeds.status(feed, _LOOK_SECONDS)))


@_get("/{feed}/scopes", Page[ScopeHealth])
def list_scopes(feeds: Served, feed: FeedName, cursor: Cursor = "", limit: Limit = 50) -> Response:
    """The scopes that were polled, by name."""
    return _json(scopes_page(feeds.status(feed, _LOOK_SECONDS), cursor or None, limit))


@_get("/{feed}/polls", Page[Poll])
def list_polls(
    feeds: Served, feed: FeedName, scope: ScopeName = "", cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """Past polls with their counts, newest first."""
    with feeds.open(feed) as opened:
        page = polls(
            opened.database, opened.epoch, scope=scope or None, cursor=cursor or None, limit=limit
        )
    return _json(page)


@_get("/{feed}/fields", Page[FieldCount])
def list_fields(feeds: Served, feed: FeedName, limit: Limit = 10) -> Response:
    """The fields that changed most often in the latest 20,000 entries."""
    with feeds.open(feed) as opened:
        return _json(Page(busiest_fields(opened.database, opened.epoch, limit)))


@_get("/{feed}/columns", Page[FeedColumn])
def list_columns(feeds: Served, feed: FeedName, scope: ScopeName = "") -> Response:
    """Each field with its type, and when it was first and last seen."""
    with feeds.open(feed) as (database, _, epoch):
        return _json(Page(columns(database, epoch, scope or None)))


@_get("/{feed}/columns/history", Page[ColumnEvent])
def list_column_changes(
    feeds: Served, feed: FeedName, scope: ScopeName = "", limit: Limit = 50
) -> Response:
    """The latest accepted changes of the columns, newest first."""
    with feeds.open(feed) as opened:
        return _json(Page(column_events(opened.database, feed, scope or None, limit)))


@_get("/{feed}/changes", Page[DeltaRecord])
def list_changes(
    feeds: Served, feed: FeedName, filters: Filtered, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """Deltas, newest first. Part of a key will do."""
    with feeds.open(feed, filters.epoch) as opened:
        only = answers.checked(opened, filters.only(opened))
        return _json(
            changes(opened.database, opened.epoch, only, cursor=cursor or None, limit=limit)
        )


@_get("/{feed}/changes.csv", str, "text/csv")
def download_changes(feeds: Served, feed: FeedName, filters: Filtered) -> Response:
    """Every delta that passes, newest first, with a line for each field, or each `field`."""
    with feeds.open(feed, filters.epoch) as opened:
        only = answers.checked(opened, filters.only(opened))
    return _csv(answers.as_csv(feeds, feed, filters.epoch, only, net=False), f"{feed}-changes")


@_get("/{feed}/net", NetPage)
def list_net_changes(
    feeds: Served, feed: FeedName, filters: Filtered, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """How the rows at `until` differ from those at `since`, with counts, as `streams changes`."""
    with feeds.open(feed, filters.epoch) as opened:
        return _json(answers.net(feeds, opened, filters.between(opened), cursor, limit))


@_get("/{feed}/net.csv", str, "text/csv")
def download_net_changes(feeds: Served, feed: FeedName, filters: Filtered) -> Response:
    """Every net change, with a line for each field, or each `field`."""
    with feeds.open(feed, filters.epoch) as opened:
        only = answers.checked(opened, filters.between(opened))
    name = f"{feed}-{only.since!s:.10}-to-{only.until!s:.10}"
    return _csv(answers.as_csv(feeds, feed, filters.epoch, only, net=True), name)


@_get("/{feed}/events", Event, "text/event-stream")
def stream_deltas(
    feeds: Served,
    feed: FeedName,
    filters: Filtered,
    start: Annotated[
        str, Query(description="`now`, `first`, a time, or a position. By default `since`, or now.")
    ] = "",
    follow: Annotated[bool, Query(description="Wait for more at the end.")] = True,
    last_event_id: Annotated[str, Header(description="Go on after it, whatever `start` is.")] = "",
) -> Response:
    """Deltas as server-sent events, oldest first. Each event's `data` is a `DeltaRecord`."""
    if last_event_id and not is_position(last_event_id):
        raise SettingsError("Last-Event-ID must be the whole id of one of this feed's events")
    if filters.epoch:
        raise SettingsError("a stream takes its epoch from `start`: leave out `epoch`")
    return Events(feeds, feed, last_event_id or start, filters).response(follow=follow)


@_get("/{feed}/keys", NearKeys)
def find_keys(feeds: Served, feed: FeedName, row: NamedRow) -> Response:
    """The keys that have the given parts, but for blanks, punctuation, case and accents."""
    with feeds.open(feed, row.epoch) as opened:
        return _json(near_keys(opened.database, opened.epoch, row.scope, row.filled(opened)))


@_get("/{feed}/row", Row)
def get_row(feeds: Served, feed: FeedName, row: NamedRow, as_of: Time = "") -> Response:
    """A row as it is, or was at `as_of`, and its holds."""
    with feeds.open(feed, row.epoch) as opened:
        if answer := answers.row(opened, *row.whole(opened), as_of):
            return _json(answer)
    raise HTTPException(404, f"{feed} has no entry for this key")


@_get("/{feed}/row/history", Page[Version])
def list_versions(
    feeds: Served, feed: FeedName, row: NamedRow, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """A row's entries, newest first. One that does not verify has a `flaw`."""
    with feeds.open(feed, row.epoch) as opened:
        named = opened.database, opened.epoch, *row.whole(opened)
        return _json(history(*named, newest_first=True, cursor=cursor or None, limit=limit))


@_get("/{feed}/row/proof", ProvenRow)
def prove_row(feeds: Served, feed: FeedName, row: NamedRow) -> Response:
    """The ledger's head as of now, and the proof that it covers the row's entries."""
    with feeds.open(feed, row.epoch) as opened:
        return _json(answers.proven(opened, *row.whole(opened)))


@_get("/{feed}/reviews/{kind}", Page[Waiting])
def list_reviews(
    feeds: Served, feed: FeedName, kind: Kind, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """The scopes whose deletes are withheld, or whose poll is held back."""
    with feeds.open(feed) as opened:
        return _json(
            waiting(opened.database, opened.epoch, kind, cursor=cursor or None, limit=limit)
        )


@_get("/{feed}/withheld", Page[WithheldKey])
def list_withheld(
    feeds: Served, feed: FeedName, scope: ScopeName = "", cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """The keys that an approval would delete in one scope, each with its last row."""
    with feeds.open(feed) as opened:
        return _json(answers.withheld(opened, scope, cursor, limit))


@_get("/{feed}/quarantine", Page[Cause])
def list_quarantine(
    feeds: Served, feed: FeedName, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """Up to `limit` of the rows that are set aside, grouped by cause."""
    with feeds.open(feed) as opened:
        return _json(by_cause(quarantine(*opened, cursor=cursor or None, limit=limit)))


@_get("/{feed}/dead-letters", Page[Letter])
def list_dead_letters(
    feeds: Served, feed: FeedName, cursor: Cursor = "", limit: Limit = 50
) -> Response:
    """The deltas that a sink has given up, or that were skipped."""
    with feeds.open(feed) as opened:
        return _json(dead_letters(opened.database, feed, cursor=cursor or None, limit=limit))


@_get("/{feed}/stuck-sinks", Page[StuckSink])
def list_stuck_sinks(feeds: Served, feed: FeedName) -> Response:
    """The sinks whose last try failed, each with the delta that it waits at."""
    with feeds.open(feed) as opened:
        return _json(Page(stuck_sinks(opened.database, opened.feed)))


@router.post("/{feed}/sinks/{verb}", responses=answering(Done))
def settle(
    request: Request, feeds: Served, feed: FeedName, verb: SinkVerb, order: SinkOrder
) -> Response:
    """Skip the delta that a sink is stuck at, or resend or drop its dead letters."""
    return _json(actions.settle(feeds, feed, order, request.state.person, verb))


@router.post("/{feed}/reviews/{kind}/approve", responses=answering(Approval))
def approve(
    request: Request, feeds: Served, feed: FeedName, kind: Kind, consent: Consent
) -> Response:
    """Let the next poll go ahead with what was listed. 409 if that is no longer what waits."""
    return _json(actions.approve(feeds, feed, consent, request.state.person, kind))


@router.post("/{feed}/reviews/{kind}/withdraw", responses=answering(Done))
def withdraw(
    request: Request, feeds: Served, feed: FeedName, kind: Kind, order: Order | None = None
) -> Response:
    """Take back one scope's approval, if no poll has used it."""
    return _json(actions.withdraw(feeds, feed, order or Order(), request.state.person, kind))


@router.post("/{feed}/quarantine/dismiss", responses=answering(Done))
def dismiss(request: Request, feeds: Served, feed: FeedName, dismissal: Dismissal) -> Response:
    """Give up quarantined rows of a cursor feed."""
    return _json(actions.dismiss(feeds, feed, dismissal, request.state.person))


@router.post("/{feed}/actions/{verb}", responses=answering(Done))
def steer(
    request: Request, feeds: Served, feed: FeedName, verb: Verb, order: Order | None = None
) -> Response:
    """Pause the feed or a scope, end a pause, or ask its poller for a poll now."""
    return _json(actions.steer(feeds, feed, order or Order(), request.state.person, verb))
