"""The console's server: its routes and errors, on a port, in threads of its own."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial

from streams.core.errors import SettingsError, StreamsError, needing_extra
from streams.feed.folder import FeedFolder
from streams.modes.mode import Mode
from streams.service.log import log
from streams.web.access import Access

with needing_extra("console", "the console"):
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.exceptions import RequestValidationError
    from fastapi.staticfiles import StaticFiles
    from pydantic import ValidationError
    from starlette.exceptions import HTTPException
    from starlette.types import ASGIApp

    from streams.web import api, forms, pages
    from streams.web.api import describe
    from streams.web.feeds import Feeds
    from streams.web.gate import Gate
    from streams.web.rendering import compile_templates, explained, problem, status_of

CONNECTIONS_MAX = 256
_STOP_SECONDS = 3


@contextmanager
def serving(folder: FeedFolder, mode: Mode, host: str, port: int, access: Access) -> Iterator[str]:
    """Serve until the block ends, and give the address to open. Port 0 is any free one."""
    feeds = Feeds(folder, mode)
    config = uvicorn.Config(
        _application(feeds, access),
        http="h11",
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=CONNECTIONS_MAX,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    server, logger = uvicorn.Server(config), logging.getLogger("uvicorn.error")
    logger.handlers, logger.propagate = [_ToOurLog(logging.WARNING)], False
    with closing(_listen(host, port)) as listener:
        port = listener.getsockname()[1]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        threading.Thread(target=feeds.watch, daemon=True).start()
        thread.start()
        log.info("console.listening", address=address)
        try:
            yield f"{address}/?token={access.own_token}" if access.own_token else address
        finally:
            feeds.close()
            server.should_exit = True
            thread.join(2 * _STOP_SECONDS)


def _application(feeds: Feeds, access: Access) -> ASGIApp:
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


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(
            f"the console cannot listen on {host}:{port}: {cause}; choose another port or host"
        ) from None
    # Connections inherit it. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _ToOurLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = repr(record.exc_info[1]) if record.exc_info else None
        log.warning("console.request_failed", reason=record.getMessage().strip(), cause=cause)
