"""A paged HTTP source that changes between reads, and remembers each read."""

import json
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from ops.chaos.oracle import Read
from ops.servers.ports import HOST

_KEYS = 150
_ABSENT_MAX = 15  # so that the delete guard's thresholds are never passed
_PAGES = 3
_PAGE_SECONDS = 0.05  # so that most faults find a poll open
# One differ must keep up alone, and a poll costs it a transaction or two on each partition.
_EVERY = {"at-least-once": "0.3s", "exactly-once": "1s"}

_FEED = """\
name = "{name}"
key = ["id"]
every = "{every}"
delivery = "{delivery}"

[source]
type = "http"
url = "http://{host}:{port}/"
rows_at = "rows"

[source.paging]
type = "cursor"
next_at = "next"
param = "cursor"

[policy]
ignore = ["read"]
"""


class Source:
    """Values come from a small range, so rows often return to what they were.

    Rows change only between polls, so that a poll's second read equals its first. `current_poll`
    names the poll that is under way, or gives [] if that cannot be known.
    """

    def __init__(self, seed: int, current_poll: Callable[[], object]) -> None:
        self._current_poll = current_poll
        self._last_poll: object = None
        self.reads: list[Read] = []
        self._random = random.Random(seed)
        self._values = {f"k{number}": 0 for number in range(_KEYS)}
        self._absent: set[str] = set()
        self._lock = threading.Lock()
        page = self._page

        class Handler(BaseHTTPRequestHandler):
            def handle(self) -> None:
                with suppress(ConnectionError):  # the poller was killed
                    super().handle()

            def do_GET(self) -> None:
                body = page(parse_qs(urlsplit(self.path).query).get("cursor", [""])[0])
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                """Each read is in `reads`."""

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def feed_file(self, name: str, delivery: str) -> str:
        every, port = _EVERY[delivery], self._server.server_port
        return _FEED.format(name=name, every=every, delivery=delivery, host=HOST, port=port)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _page(self, cursor: str) -> bytes:
        number, page = map(int, cursor.split("-")) if cursor else (self._begin_read(), 0)
        time.sleep(_PAGE_SECONDS)
        read, last = self.reads[number], page == _PAGES - 1
        read.complete |= last
        rows = list(read.rows.values())[page::_PAGES]
        return json.dumps({"rows": rows, "next": None if last else f"{number}-{page + 1}"}).encode()

    def _begin_read(self) -> int:
        with self._lock:
            last, self._last_poll = self._last_poll, self._current_poll()
            if last and self._last_poll not in (last, []) and self._random.random() < 0.85:
                self._change()
            number = len(self.reads)
            rows = {
                key: {"id": key, "value": value, "read": number}
                for key, value in self._values.items()
                if key not in self._absent
            }
            self.reads.append(Read(time.time(), rows))
            return number

    def _change(self) -> None:
        keys = self._random.sample(list(self._values), 20)
        for key in keys[2:]:
            self._values[key] = self._random.randrange(4)
        self._absent.update(keys[:2])
        while len(self._absent) > _ABSENT_MAX:
            self._absent.remove(self._random.choice(sorted(self._absent)))
