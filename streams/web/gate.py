"""What every request passes first: its host, origin, size and token are checked."""

import asyncio
import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streams.web.access import HOSTS, SESSION_SECONDS, Access
from streams.web.rendering import is_for_a_program, own_address, problem, redirect, render

BODY_BYTES_MAX = 16 << 10
ADDRESS_BYTES_MAX = 16 << 10
STALL_SECONDS = 30
"""For how long a client may keep us waiting for its body, or for it to read ours."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_READING = ("GET", "HEAD")
_SESSION_PATHS = ("/sign-in", "/sign-out")
_OUR_PAGE = re.compile(r"api|feeds/[\w-][\w.-]*(?:/\w+)?(?:\?[!-\"$-~]*)?", re.ASCII)


class Form(NamedTuple):
    """What a page's form has posted."""

    fields: dict[str, str]
    items: list[str]
    """The ids of the things that were chosen."""
    back: str
    """The page that it is on, from the console's root. Empty unless it is one of ours."""
    about: str
    """Its id on that page."""

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> Self:
        given = list(pairs)
        fields = {name: value for name, value in given if name != "item"}
        back, about = fields.pop("back", ""), re.sub(r"[^a-z0-9-]", "", fields.pop("about", ""))
        items = [value for name, value in given if name == "item"]
        return cls(fields, items, back if _OUR_PAGE.fullmatch(back) else "", about)


async def read_form(request: Request) -> Form:
    text = (await request.body()).decode(errors="replace")
    return Form.of(parse_qsl(text, keep_blank_values=True))


def cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, and two consoles must not sign each other out."""
    port = re.search(r":(\d+)$", request.headers["host"])
    return f"streams_console_{port[1]}" if port else "streams_console"


def ask(request: Request, form: Form, status: int = 200) -> Response:
    """Ask for a token, and carry along what the form held."""
    return render(request, "sign_in.html", {"form": form}, status)


def admit(request: Request, access: Access, form: Form, response: Response) -> Response:
    """Give `response` with a new session's cookie, or ask again if the form's token is unknown."""
    if not (cookie := access.sign_in(form.fields.get("token", ""))):
        return ask(request, form, 403)
    access.sign_out(request.cookies.get(name := cookie_name(request)))
    scheme = request.headers.get("origin") or request.headers.get("x-forwarded-proto", "")
    # Without a path it is for the folder of this address, which is our root behind a proxy too.
    secure = scheme.startswith("https")
    response.set_cookie(name, cookie, SESSION_SECONDS, path=None, httponly=True, secure=secure)
    return response


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        async def receive_in_time() -> Message:
            limit = None if scope["method"] in _READING else STALL_SECONDS
            try:
                return await asyncio.wait_for(receive(), limit)
            except TimeoutError:
                raise HTTPException(408, "the request's body did not arrive") from None

        request = Request(scope, receive_in_time)
        request.state.is_head = scope["method"] == "HEAD"
        answer = self._malformed(request) or await self._unauthorised(request) or self._app
        # The server still knows of the HEAD, and sends no body.
        as_routed = {**scope, "method": "GET"} if request.state.is_head else scope
        await answer(as_routed, receive_in_time, send_guarded)

    def _malformed(self, request: Request) -> Response | None:
        headers, query = request.headers, request.scope["query_string"]
        if not self._access.knows_host(headers.get("host", "")):
            return problem(request, 421, f"the console has no such host name: add it to {HOSTS}")
        if len(request.scope["path"]) + len(query) > ADDRESS_BYTES_MAX:
            return problem(request, 414, f"an address has at most {ADDRESS_BYTES_MAX:,} bytes")
        if b"%00" in query:
            return problem(request, 400, "an address holds no NUL")
        if "transfer-encoding" in headers:
            return problem(request, 411, "send the body with a Content-Length")
        if int(headers.get("content-length", 0)) > BODY_BYTES_MAX:
            return problem(request, 413, f"a body has at most {BODY_BYTES_MAX:,} bytes")
        if request.method not in _READING and _is_cross_site(request):
            return problem(request, 403, "another site sent this request, so nothing was done")
        return None

    async def _unauthorised(self, request: Request) -> Response | None:
        path, cookie = request.scope["path"], request.cookies.get(cookie_name(request))
        request.state.who = partial(
            self._access.person, request.headers.get("authorization"), cookie
        )
        request.state.person = person = request.state.who()
        if path == "/" and "token" in request.query_params:
            form = Form.of([("token", request.query_params["token"])])
            return admit(request, self._access, form, redirect(request, ""))
        if path in _SESSION_PATHS or path.startswith("/static/"):
            return None
        if person is None and is_for_a_program(request):
            advice = "send a token, as `Authorization: Bearer TOKEN`"
            return problem(request, 401, advice, {"WWW-Authenticate": "Bearer"})
        if person is None and request.method in _READING:
            return redirect(request, f"sign-in?{urlencode({'back': own_address(request)})}")
        if person is None:
            try:
                return ask(request, await read_form(request), 403)
            except HTTPException as error:
                return problem(request, error.status_code, error.detail)
        if request.method not in _READING and not person.may_act:
            return problem(request, 403, f"{person.name} is a viewer: this needs an operator")
        return None


def _is_cross_site(request: Request) -> bool:
    """A browser sends one of these two headers with each POST, and no page can forge them."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    try:
        return origin is not None and urlsplit(origin).netloc != request.headers["host"]
    except ValueError:
        return True
