"""From a template, or from an error, to a response."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.web import values

_templates = Environment(
    loader=PackageLoader("streams.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= values.FILTERS
_templates.globals |= values.GLOBALS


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
    def query_with(**changed: str | None) -> str:
        """This page's query with some parameters replaced, or with None, left out."""
        given = request.query_params.multi_items()
        kept = [pair for pair in given if pair[0] not in (*changed, "done")]
        return "?" + urlencode(kept + [pair for pair in changed.items() if pair[1] is not None])

    text = _templates.get_template(template).render(
        context,
        asked=request.query_params,
        query_with=query_with,
        person=getattr(request.state, "person", None),
        has_tokens=getattr(request.state, "has_tokens", False),
    )
    return HTMLResponse(text.encode(errors="backslashreplace"), status, headers)


def is_for_a_program(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/api/", "/openapi.json")))


def problem(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    message = str(StreamsError(message))
    if is_for_a_program(request):
        return JSONResponse({"error": message}, status, headers)
    return render(request, "problem.html", {"code": status, "message": message}, status, headers)


def status_of(error: StreamsError) -> int:
    if isinstance(error, Unavailable):
        return 503
    return 400 if isinstance(error, SettingsError) else 409
