"""The five pages. One that cannot read the ledger says so, and shows the rest."""

import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from streams.core.errors import StreamsError, Unavailable
from streams.queries.changes import busiest_fields, changes
from streams.queries.history import history
from streams.queries.polls import Poll, polls
from streams.queries.quarantine import by_cause, dead_letters, quarantine
from streams.queries.reviews import waiting, withheld_keys
from streams.queries.status import feeds_page, scopes_page
from streams.web import answers
from streams.web.feeds import Feeds, NeverRun, OpenFeed
from streams.web.parameters import Filtered, NamedRow, Served
from streams.web.rendering import render, status_of

router = APIRouter(include_in_schema=False)
LOOK_SECONDS = 0.15
_LOOK_AFTER_ACTION_SECONDS = 2
_FEEDS, _CHANGES, _LISTED, _REVIEWS, _QUARANTINED = 20, 50, 10, 5, 200
_CHART_POLLS = 60
_KEYS_AT_FIRST, _KEYS = 8, 50
_Context = dict[str, Any]


def _feed_page(
    request: Request, feeds: Feeds, name: str, page: str, read: Callable[[OpenFeed], _Context]
) -> Response:
    feed, code = feeds.feed(name), 200
    context: _Context = {"feed": feed, "tab": page, "status": None, "trouble": None}
    patience = LOOK_SECONDS + _LOOK_AFTER_ACTION_SECONDS * ("done" in request.query_params)
    with suppress(Unavailable):
        context["status"] = feeds.status(name, patience if page in ("feed", "review") else 0)
    try:
        with feeds.open(name) as it:
            context |= read(it)
    except NeverRun:
        context["trouble"] = {"never_run": True}
    except StreamsError as error:
        code = status_of(error)
        context["trouble"] = {"never_run": False, "code": code, "message": str(error)}
    return render(request, f"{page}.html", context, code)


@router.get("/")
def all_feeds(request: Request, feeds: Served, cursor: str = "") -> Response:
    try:
        statuses = feeds.statuses(LOOK_SECONDS)
    except Unavailable:
        return render(request, "feeds.html", {"statuses": None, "names": feeds.names[:_FEEDS]})
    page = feeds_page(statuses, cursor or None, _FEEDS)
    recent: dict[str, list[Poll]] = {}
    context: _Context = {"statuses": statuses, "page": page, "recent": recent, "trouble": None}
    try:
        for status in page.items:
            if status.polls and status.feed in feeds.names:
                with feeds.open(status.feed) as it:
                    recent[status.feed] = polls(it.database, it.epoch, limit=30).items
    except StreamsError as error:  # which the last look may have come too early to find
        context["trouble"] = str(error)
    return render(request, "feeds.html", context)


@router.get("/feeds/{name}")
def one_feed(
    request: Request, feeds: Served, name: str, polls_after: str = "", scopes_after: str = ""
) -> Response:
    def read(it: OpenFeed) -> _Context:
        ledger, scopes = (it.database, it.epoch), None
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


@router.get("/feeds/{name}/changes")
def its_changes(
    request: Request, feeds: Served, name: str, filters: Filtered, cursor: str = ""
) -> Response:
    def read(it: OpenFeed) -> _Context:
        only = filters.only(it)
        page = changes(it.database, it.epoch, only, cursor=cursor or None, limit=_CHANGES)
        return {"page": page, "typed": filters.typed(it.epoch.key_fields)}

    return _feed_page(request, feeds, name, "changes", read)


@router.get("/feeds/{name}/row")
def one_row(
    request: Request, feeds: Served, name: str, row: NamedRow, as_of: str = "", cursor: str = ""
) -> Response:
    def read(it: OpenFeed) -> _Context:
        found: _Context = {"typed": row.typed(it.epoch.key_fields), "is_whole": row.is_whole(it)}
        if not found["is_whole"]:
            return found
        named = row.whole(it)
        page = history(
            it.database, it.epoch, *named, newest_first=True, cursor=cursor or None, limit=_CHANGES
        )
        return found | {"row": answers.row(it, *named, as_of), "page": page}

    return _feed_page(request, feeds, name, "row", read)


@router.get("/feeds/{name}/row/proof.zip")
def its_proof(feeds: Served, name: str, row: NamedRow) -> Response:
    with feeds.open(name) as it:
        proven = answers.proven(it, *row.whole(it))
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("proof.json", answers.as_json(proven.proof) + b"\n")
        archive.writestr("head.json", answers.as_json(proven.head) + b"\n")
    saved = {"Content-Disposition": f'attachment; filename="{name}-proof.zip"'}
    return Response(content.getvalue(), headers=saved, media_type="application/zip")


@router.get("/feeds/{name}/review")
def its_review(request: Request, feeds: Served, name: str, scope: str | None = None) -> Response:
    """With `scope`, that scope's withheld keys are paged."""

    def after(section: str) -> str | None:
        return request.query_params.get(f"{section}_after") or None

    def read(it: OpenFeed) -> _Context:
        ledger = it.database, it.epoch
        deletes = waiting(*ledger, "deletes", scope=scope, cursor=after("deletes"), limit=_REVIEWS)
        cursor, limit = (None, _KEYS_AT_FIRST) if scope is None else (after("keys"), _KEYS)
        return {
            "deletes": deletes,
            "keys": [
                withheld_keys(*ledger, one.review, cursor=cursor, limit=limit)
                for one in deletes.items
            ],
            "held": waiting(*ledger, "changes", cursor=after("held"), limit=_REVIEWS),
            "causes": by_cause(quarantine(*it, cursor=after("causes"), limit=_QUARANTINED)),
            "letters": dead_letters(it.database, name, cursor=after("letters"), limit=_LISTED),
        }

    return _feed_page(request, feeds, name, "review", read)
