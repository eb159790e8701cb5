"""The console as an ASGI application: its routes, and the answer to each kind of error."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from streams.core.errors import StreamsError
from streams.web import api, forms, pages
from streams.web.access import Access
from streams.web.api import describe
from streams.web.feeds import Feeds
from streams.web.gate import Gate
from streams.web.rendering import compile_templates, explained, problem, status_of


def build(feeds: Feeds, access: Access) -> ASGIApp:
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.feeds, app.state.access, app.state.streams = feeds, access, 0
    app.state.notices = forms.Notices()
    for module in (api, pages, forms):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(packages=[("streams.web", "static")]))
    for kind in (StreamsError, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    vars(app)["openapi"] = cache(partial(describe, app))
    compile_templates()
    return Gate(app, access)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, StreamsError):
        return problem(request, status_of(error), str(error))
    if isinstance(error, HTTPException):
        return problem(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError | ValidationError):
        return problem(request, 400, explained(error))
    return problem(request, 500, "the console has a fault here: its log says which")
