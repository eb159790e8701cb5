"""The pages. One that cannot read the ledger says so, and shows the rest."""

import io
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.guard.columns import is_compared
from streams.queries.changes import busiest_fields, changes
from streams.queries.columns import column_events, columns
from streams.queries.history import history
from streams.queries.lookup import field_names, near_keys
from streams.queries.page import Page
from streams.queries.polls import Poll, polls
from streams.queries.quarantine import by_cause, dead_letters, quarantine, stuck_sinks
from streams.queries.reviews import Waiting, WithheldKey, waiting, withheld_keys
from streams.queries.status import feeds_page, scopes_page
from streams.store.ledger import epochs
from streams.web import answers
from streams.web.feeds import Feeds, NeverRun, OpenFeed
from streams.web.parameters import Filtered, NamedRow, RowName, Served
from streams.web.rendering import render, root_of, status_of

router = APIRouter(include_in_schema=False)
LOOK_SECONDS = 0.15
_LOOK_AFTER_ACTION_SECONDS = 2
_FEEDS, _CHANGES, _LISTED, _REVIEWS, _QUARANTINED = 20, 50, 10, 5, 200
_CHART_POLLS = 60
_KEYS_AT_FIRST, _KEYS = 8, 50
_DEFAULT_SINCE = "7d"
_Context = dict[str, Any]


def _feed_page(
    request: Request,
    feeds: Feeds,
    name: str,
    page: str,
    read: Callable[[OpenFeed], _Context],
    row: RowName | None = None,
) -> Response:
    """Render a feed's page. What was typed into its form is kept, whatever goes wrong."""
    feed, code, status, row = feeds.feed(name), 200, None, row or RowName()
    notice = request.app.state.notices.get(request.query_params.get("done", ""))
    wait = LOOK_SECONDS + _LOOK_AFTER_ACTION_SECONDS * bool(notice)
    with suppress(Unavailable):
        status = feeds.status(name, wait if page in ("feed", "review") else 0)
    context: _Context = {
        "feed": feed,
        "home": f"{root_of(request)}feeds/{name}",
        "tab": page,
        "status": status,
        "notice": notice,
        "noticed": [],
        "trouble": None,
        "key_fields": feed.key,
        "typed": dict(zip(feed.key, row.part, strict=False)),
        "epoch": row.epoch,
        "field_names": [],
        "default_since": _DEFAULT_SINCE,
        "to_review": 0,
    }
    try:
        with feeds.open(name, row.epoch) as opened:
            database, _, epoch = opened
            context["to_review"] = 0 if row.epoch else answers.to_review(opened, status)
            context["earlier"] = answers.before_fresh_start(database, epoch)
            context |= {"key_fields": epoch.key_fields, "typed": row.typed(epoch.key_fields)}
            if page in ("net", "changes"):
                names = field_names(database, epoch)
                context["field_names"] = [one for one in names if is_compared(one, feed.policy)]
            context |= read(opened)
    except NeverRun:
        context["trouble"] = {"code": code, "never_run": True}
    except StreamsError as error:
        code = status_of(error)
        context["trouble"] = {"code": code, "never_run": False, "message": str(error)}
    return render(request, f"{page}.html", context, code)


@router.get("/")
def all_feeds(request: Request, feeds: Served, cursor: str = "") -> Response:
    served = feeds.served
    try:
        statuses = feeds.statuses(LOOK_SECONDS)
    except Unavailable:
        return render(request, "feeds.html", {"statuses": None, "names": sorted(served)[:_FEEDS]})
    page, trouble = feeds_page(statuses, cursor or None, _FEEDS), None
    recent: dict[str, list[Poll]] = {}
    try:
        for status in page.items:
            if status.polls and status.feed in served:
                with feeds.open(status.feed) as (database, _, epoch):
                    recent[status.feed] = polls(database, epoch, limit=30).items
    except StreamsError as error:  # which the last look may have come too early to find
        trouble = str(error)
    context = {"statuses": statuses, "page": page, "recent": recent, "trouble": trouble}
    return render(request, "feeds.html", context | {"served": served})


@router.get("/api")
def explain_api(request: Request, feeds: Served) -> Response:
    have_run = []
    with suppress(Unavailable):
        have_run = [one.feed for one in feeds.statuses(0) if one.polls]
    example = min(have_run or feeds.served, default="FEED")
    context = {"document": request.app.openapi(), "name": example}
    return render(request, "api.html", context)


@router.get("/feeds/{name}")
def overview(
    request: Request, feeds: Served, name: str, polls_after: str = "", scopes_after: str = ""
) -> Response:
    def read(opened: OpenFeed) -> _Context:
        ledger, scopes = (opened.database, opened.epoch), None
        with suppress(Unavailable):
            scopes = scopes_page(feeds.status(name, 0), scopes_after or None, _LISTED)
        return {
            "recent": polls(*ledger, limit=_CHART_POLLS).items,
            "polls": polls(*ledger, cursor=polls_after or None, limit=_LISTED),
            "fields": busiest_fields(*ledger, limit=8),
            "scopes": scopes,
            "withholding": [
                one.scope
                for one in (scopes.items if scopes else [])
                if waiting(*ledger, "deletes", scope=one.scope).items
            ],
        }

    return _feed_page(request, feeds, name, "feed", read)


@router.get("/feeds/{name}/net")
def net_changes(
    request: Request, feeds: Served, name: str, filters: Filtered, cursor: str = ""
) -> Response:
    def read(opened: OpenFeed) -> _Context:
        only = replace(filters, since=filters.since.strip() or _DEFAULT_SINCE).between(opened)
        page = answers.net(feeds, opened, only, cursor, _CHANGES)
        earlier = answers.before_fresh_start(opened.database, opened.epoch, page.since)
        return {"page": page, "only": only, "earlier": earlier}

    return _feed_page(request, feeds, name, "net", read, filters)


@router.get("/feeds/{name}/changes")
def every_change(
    request: Request, feeds: Served, name: str, filters: Filtered, cursor: str = ""
) -> Response:
    def read(opened: OpenFeed) -> _Context:
        only = answers.checked(opened, filters.only(opened, after_since=True))
        page = changes(opened.database, opened.epoch, only, cursor=cursor or None, limit=_CHANGES)
        return {"page": page, "only": only}

    return _feed_page(request, feeds, name, "changes", read, filters)


@router.get("/feeds/{name}/row")
def one_row(
    request: Request, feeds: Served, name: str, row: NamedRow, as_of: str = "", cursor: str = ""
) -> Response:
    def read(opened: OpenFeed) -> _Context:
        database, _, epoch = opened
        named = row.whole(opened) if row.is_whole(opened) else None
        if not (named and (answer := answers.row(opened, *named, as_of))):
            parts = row.filled(opened)
            return {"row": None, "near": parts and near_keys(database, epoch, row.scope, parts)}
        shown = epochs.required(database, name, answer.epoch)
        page = history(
            database, shown, *named, newest_first=True, cursor=cursor or None, limit=_CHANGES
        )
        return {"row": answer, "page": page, "is_earlier": shown != epoch}

    return _feed_page(request, feeds, name, "row", read, row)


@router.get("/feeds/{name}/row/proof.zip")
def download_proof(feeds: Served, name: str, row: NamedRow) -> Response:
    with feeds.open(name, row.epoch) as opened:
        scope, key = row.whole(opened)
        proven = answers.proven(opened, scope, key)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("proof.json", answers.as_json(proven.proof) + b"\n")
        archive.writestr("head.json", answers.as_json(proven.head) + b"\n")
    label = "-".join(re.findall(r"\w+", " ".join([scope, *key.values()]), re.ASCII))[:60]
    file = f"{name}-{label}-proof-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.zip"
    saved = {"Content-Disposition": f'attachment; filename="{file}"'}
    return Response(content.getvalue(), headers=saved, media_type="application/zip")


@router.get("/feeds/{name}/columns")
def list_columns(request: Request, feeds: Served, name: str) -> Response:
    def read(opened: OpenFeed) -> _Context:
        database, _, epoch = opened
        return {"columns": columns(database, epoch), "events": column_events(database, name)}

    return _feed_page(request, feeds, name, "columns", read)


@router.get("/feeds/{name}/review")
def review(request: Request, feeds: Served, name: str, scope: str | None = None) -> Response:
    """Show what waits for a person. With `scope`, that scope's withheld keys are paged."""

    def after(section: str) -> str | None:
        return request.query_params.get(f"{section}_after") or None

    def keys(opened: OpenFeed, one: Waiting) -> Page[WithheldKey]:
        given = opened.database, opened.epoch, one.review
        with suppress(SettingsError):  # the cursor is of a review that has been replaced
            if scope is not None:
                return withheld_keys(*given, cursor=after("keys"), limit=_KEYS)
        return withheld_keys(*given, limit=_KEYS_AT_FIRST if scope is None else _KEYS)

    def read(opened: OpenFeed) -> _Context:
        database, feed, epoch = opened
        deletes = waiting(
            database, epoch, "deletes", scope=scope, cursor=after("deletes"), limit=_REVIEWS
        )
        held = waiting(
            database, epoch, "changes", scope=scope, cursor=after("held"), limit=_REVIEWS
        )
        return {
            "deletes": deletes,
            "held": held,
            "keys": {one.seen: keys(opened, one) for one in deletes.items + held.items},
            "causes": by_cause(quarantine(*opened, cursor=after("causes"), limit=_QUARANTINED)),
            "stuck": stuck_sinks(database, feed),
            "letters": dead_letters(database, name, cursor=after("letters"), limit=_KEYS),
        }

    return _feed_page(request, feeds, name, "review", read)
