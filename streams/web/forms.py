"""What the pages' forms post to. Each leads back to a page, so that reloading repeats nothing."""

import re
from typing import Annotated, Literal
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from streams.store.tables.reviews import Kind
from streams.web import actions
from streams.web.access import COOKIE, SESSION_SECONDS
from streams.web.actions import Consent, Order, Verb
from streams.web.parameters import Served
from streams.web.rendering import render

router = APIRouter(include_in_schema=False)
_OUR_PAGE = re.compile(r"/feeds/[!-~]*")


async def _fields(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True))


Form = Annotated[dict[str, str], Depends(_fields)]


@router.post("/feeds/{name}/actions/{verb}")
def steer(
    request: Request,
    feeds: Served,
    name: str,
    verb: Verb,
    form: Form,
    back: Literal["feed", "review"] = "feed",
) -> Response:
    actions.steer(feeds, name, verb, Order.model_validate(form), request.state.person)
    page = "/review" if back == "review" else ""
    return RedirectResponse(f"/feeds/{name}{page}?done={verb}", 303)


@router.post("/feeds/{name}/approve/{kind}")
def approve(request: Request, feeds: Served, name: str, kind: Kind, form: Form) -> Response:
    done = actions.approve(feeds, name, kind, Consent.model_validate(form), request.state.person)
    outcome = "outdated" if done.outdated else "approve"
    return RedirectResponse(f"/feeds/{name}/review?done={outcome}", 303)


@router.get("/sign-in")
def ask_for_token(request: Request, back: str = "/") -> Response:
    if request.state.person:
        return RedirectResponse("/", 303)
    return render(request, "sign_in.html", {"back": back, "refused": False})


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    back, session = (
        form.get("back", ""),
        request.app.state.access.session_for(form.get("token", "")),
    )
    if not session:
        return render(request, "sign_in.html", {"back": back, "refused": True}, 403)
    response = RedirectResponse(back if _OUR_PAGE.fullmatch(back) else "/", 303)
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, session, SESSION_SECONDS, httponly=True, secure=secure)
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE)
    return response
