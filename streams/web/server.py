"""The console's port, served from threads of its own."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from streams.core.errors import SettingsError, needing_extra
from streams.feed.folder import FeedFolder
from streams.modes.mode import Mode
from streams.service.log import log
from streams.web.access import Access

with needing_extra("console", "the console"):
    import uvicorn

    from streams.web.app import build
    from streams.web.feeds import Feeds

CONNECTIONS_MAX = 256
_STOP_SECONDS = 3


@contextmanager
def serving(folder: FeedFolder, mode: Mode, host: str, port: int, access: Access) -> Iterator[str]:
    """Serve until the block ends, and give the address to open. Port 0 is any free one."""
    feeds = Feeds(folder, mode)
    config = uvicorn.Config(
        build(feeds, access),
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
