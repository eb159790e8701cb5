"""What the pages' forms post to. Each leads back to its page, with a notice of what happened."""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Self

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ValidationError

from streams.core.errors import StreamsError
from streams.store.tables.reviews import Kind
from streams.web import actions, gate
from streams.web.actions import Consent, Dismissal, Done, Order, SinkOrder, SinkVerb, Verb
from streams.web.gate import Form
from streams.web.parameters import Served
from streams.web.rendering import explained, redirect

router = APIRouter(include_in_schema=False)
Posted = Annotated[Form, Depends(gate.read_form)]
_NOTICES_MAX = 1000
_SUCCESS_SECONDS = 15


@dataclass
class Notice:
    """What became of a form. One that failed keeps what was typed."""

    tone: str
    message: str
    about: str
    """The form's id."""
    reason: str = ""
    scope: str = ""
    shown_at: float | None = field(default=None, init=False)

    @classmethod
    def keeping(cls, form: Form, tone: str, message: str) -> Self:
        typed = form.fields
        return cls(tone, message, form.about, typed.get("reason", ""), typed.get("scope", ""))


class Notices:
    """An address holds only a notice's id, so that no link can put words on a page."""

    def __init__(self) -> None:
        self._notices: dict[str, Notice] = {}
        self._lock = threading.Lock()

    def add(self, notice: Notice) -> str:
        with self._lock:
            if len(self._notices) >= _NOTICES_MAX:
                del self._notices[next(iter(self._notices))]
            self._notices[name := secrets.token_hex(8)] = notice
        return name

    def get(self, name: str) -> Notice | None:
        if notice := self._notices.get(name):
            notice.shown_at = notice.shown_at or time.monotonic()
            if notice.tone == "good" and time.monotonic() - notice.shown_at > _SUCCESS_SECONDS:
                return None
        return notice


def _answer(request: Request, name: str, form: Form, act: Callable[[], Done]) -> Response:
    try:
        done = act()
        notice = Notice("good" if done.changed else "warn", done.message, form.about)
    except (StreamsError, ValidationError) as error:
        notice = Notice.keeping(form, "bad", explained(error))
    return _back(request, form.back or f"feeds/{name}", notice)


def _back(request: Request, page: str, notice: Notice) -> Response:
    done = request.app.state.notices.add(notice)
    return redirect(request, f"{page}{'&' if '?' in page else '?'}done={done}#done")


@router.post("/feeds/{name}/actions/{verb}")
def steer(request: Request, feeds: Served, name: str, verb: Verb, form: Posted) -> Response:
    def act() -> Done:
        order = Order.model_validate(form.fields)
        return actions.steer(feeds, name, verb, order, request.state.person)

    return _answer(request, name, form, act)


@router.post("/feeds/{name}/approve/{kind}")
def approve(request: Request, feeds: Served, name: str, kind: Kind, form: Posted) -> Response:
    def act() -> Done:
        consent = Consent.model_validate(form.fields)
        approval = actions.approve(feeds, name, kind, consent, request.state.person)
        return actions.approved(approval, kind, consent.scope)

    return _answer(request, name, form, act)


@router.post("/feeds/{name}/withdraw/{kind}")
def withdraw(request: Request, feeds: Served, name: str, kind: Kind, form: Posted) -> Response:
    def act() -> Done:
        order = Order.model_validate(form.fields)
        return actions.withdraw(feeds, name, kind, order, request.state.person)

    return _answer(request, name, form, act)


@router.post("/feeds/{name}/dismiss")
def dismiss(request: Request, feeds: Served, name: str, form: Posted) -> Response:
    def act() -> Done:
        dismissal = Dismissal.model_validate(form.fields | {"rows": form.items})
        return actions.dismiss(feeds, name, dismissal, request.state.person)

    return _answer(request, name, form, act)


@router.post("/feeds/{name}/sinks/{verb}")
def settle(request: Request, feeds: Served, name: str, verb: SinkVerb, form: Posted) -> Response:
    def act() -> Done:
        order = SinkOrder.model_validate(form.fields | {"deltas": form.items})
        return actions.settle(feeds, name, verb, order, request.state.person)

    return _answer(request, name, form, act)


@router.get("/sign-in")
def ask_for_token(request: Request, back: str = "") -> Response:
    form = Form.of([("back", back)])
    return redirect(request, form.back) if request.state.person else gate.ask(request, form)


@router.post("/sign-in")
def sign_in(request: Request, form: Posted) -> Response:
    response = redirect(request, form.back)
    if form.back and form.about:
        message = "nothing was done, since you were signed out. Press the button again"
        notice = Notice.keeping(form, "warn", message)
        response = _back(request, form.back, notice)
    return gate.admit(request, request.app.state.access, form, response)


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    name, response = gate.cookie_name(request), redirect(request, "sign-in")
    request.app.state.access.sign_out(request.cookies.get(name))
    response.delete_cookie(name, path="")
    return response
