"""What the pages' forms post to. Each leads back to its page, with a notice of what happened."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Self, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ValidationError

from streams.core.errors import StreamsError
from streams.store.tables.reviews import Kind
from streams.web import actions, gate
from streams.web.access import Person
from streams.web.actions import Consent, Dismissal, Done, Order, SinkOrder, SinkVerb, Verb
from streams.web.feeds import Feeds
from streams.web.gate import Form
from streams.web.rendering import explained, redirect

router = APIRouter(include_in_schema=False)
Posted = Annotated[Form, Depends(gate.read_form)]
Given = TypeVar("Given", bound=BaseModel)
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
    items: Sequence[str] = ()
    shown_at: float | None = field(default=None, init=False)

    @classmethod
    def keeping(cls, form: Form, tone: str, message: str) -> Self:
        reason, scope = (form.fields.get(name, "") for name in ("reason", "scope"))
        return cls(tone, message, form.about, reason, scope, form.items)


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


def _answer(
    request: Request,
    form: Form,
    act: Callable[[Feeds, str, Given, Person], Done],
    model: type[Given],
    **chosen: list[str],
) -> Response:
    """Carry out an action with what the form holds, and lead back to the form's page."""
    name, state = request.path_params["name"], request.app.state
    try:
        done = act(
            state.feeds, name, model.model_validate(form.fields | chosen), request.state.person
        )
        notice = Notice("good" if done.changed else "warn", done.message, form.about)
    except (StreamsError, ValidationError) as error:
        notice = Notice.keeping(form, "bad", explained(error))
    return _back(request, form.back or f"feeds/{quote(name)}", notice)


def _back(request: Request, page: str, notice: Notice) -> Response:
    done = request.app.state.notices.add(notice)
    return redirect(request, f"{page}{'&' if '?' in page else '?'}done={done}#done")


@router.post("/feeds/{name}/actions/{verb}")
def steer(request: Request, verb: Verb, form: Posted) -> Response:
    return _answer(request, form, partial(actions.steer, verb=verb), Order)


@router.post("/feeds/{name}/approve/{kind}")
def approve(request: Request, kind: Kind, form: Posted) -> Response:
    return _answer(request, form, partial(actions.approve_and_say, kind=kind), Consent)


@router.post("/feeds/{name}/withdraw/{kind}")
def withdraw(request: Request, kind: Kind, form: Posted) -> Response:
    return _answer(request, form, partial(actions.withdraw, kind=kind), Order)


@router.post("/feeds/{name}/dismiss")
def dismiss(request: Request, form: Posted) -> Response:
    return _answer(request, form, actions.dismiss, Dismissal, rows=form.items)


@router.post("/feeds/{name}/sinks/{verb}")
def settle(request: Request, verb: SinkVerb, form: Posted) -> Response:
    return _answer(request, form, partial(actions.settle, verb=verb), SinkOrder, deltas=form.items)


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
