"""From a template, or from an error, to a response."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from fastapi.exceptions import RequestValidationError
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.web import wording

_templates = Environment(
    loader=PackageLoader("streams.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= wording.FILTERS
_templates.globals |= wording.GLOBALS


def compile_templates() -> None:
    """Spare the first visitor the wait."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(
    request: Request,
    template: str,
    context: Mapping[str, Any],
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    def query_with(**changed: str | int | None) -> str:
        """This page's query with some parameters replaced, or with None, left out."""
        given = request.query_params.multi_items()
        pairs = [pair for pair in given if pair[0] not in (*changed, "done")]
        return "?" + urlencode(pairs + [pair for pair in changed.items() if pair[1] is not None])

    shared = {
        "asked": request.query_params,
        "query_with": query_with,
        "root": root_of(request),
        "here": own_address(request),
        "person": getattr(request.state, "person", None),
    }
    text = _templates.get_template(template).render({**shared, **context})
    return HTMLResponse(text.encode(errors="backslashreplace"), status, headers)


def root_of(request: Request) -> str:
    """Return the way up to the console's root. Links are relative, so a proxy can add a path."""
    return str("../" * (request.scope["raw_path"].count(b"/") - 1) or "./")


def own_address(request: Request) -> str:
    """Return a request's address from the console's root, without its notice."""
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "done"])
    return f"{quote(request.scope['path'][1:])}?{query}".rstrip("?")


def redirect(request: Request, address: str) -> Response:
    return RedirectResponse(root_of(request) + address, 303)


def is_for_a_program(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/api/", "/openapi.json")))


def problem(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    message = str(StreamsError(message))
    if is_for_a_program(request):
        return JSONResponse({"error": message}, status, headers)
    return render(request, "problem.html", {"code": status, "message": message}, status, headers)


def explained(error: StreamsError | ValidationError | RequestValidationError) -> str:
    if isinstance(error, StreamsError):
        return str(error)
    first = error.errors()[0]
    is_pattern = first["type"] == "string_pattern_mismatch"
    return f"{'.'.join(map(str, first['loc']))}: {'type some text' if is_pattern else first['msg']}"


def status_of(error: StreamsError) -> int:
    if isinstance(error, Unavailable):
        return 503
    return 400 if isinstance(error, SettingsError) else 409
