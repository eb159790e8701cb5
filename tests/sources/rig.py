"""Reads a source as the poller does, and serves scripted replies on loopback."""

import json
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from streams.core.errors import BadRow
from streams.core.rows.canonical import decode_exact, parse
from streams.feed.file import Feed, load_feed
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Item, ReadRequest, Source
from streams.sources.registry import open_source


def make_feed(folder: Path, settings: str, key: str = "id") -> Feed:
    path = folder / "feed.toml"
    path.write_text(f'name = "test"\nkey = ["{key}"]\n{settings}', encoding="utf-8")
    return load_feed(path)


def reading(scope: str = "", seconds: float = 60, **rest: Any) -> ReadRequest:
    return ReadRequest(scope, time.monotonic() + seconds, **rest)


@dataclass
class Poll:
    items: list[Item | bytes]
    """With each block taken apart into its rows."""

    @property
    def rows(self) -> list[Any]:
        return [decode_exact(row) for row in self.of(bytes)]

    @property
    def ids(self) -> list[Any]:
        return [row["id"] for row in self.rows]

    def of(self, kind: type) -> list[Any]:
        return [item for item in self.items if isinstance(item, kind)]


def drain(source: Source, **asked: Any) -> Poll:
    poll = Poll([])
    for item in source.read(reading(**asked)):
        if not isinstance(item, RowBlock):
            poll.items.append(item)
            continue
        for index, row in enumerate(item.rows()):
            assert b"\n" not in row
            try:
                parse(row)
            except BadRow as error:
                row = item.unreadable(index, error)
            poll.items.append(row)
    return poll


def read(feed: Feed, **asked: Any) -> Poll:
    with closing(open_source(feed)) as source:
        return drain(source, **asked)


def read_file(folder: Path, name: str, content: bytes | str, more: str = "") -> Poll:
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(make_feed(folder, f'[source]\ntype = "file"\npath = "{name}"\n{more}'))


@dataclass
class Reply:
    body: Any = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes


class Server(ThreadingHTTPServer):
    """Answers each target with its replies in turn, and then with the last again."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.script: dict[str, list[Reply | Callable[[Request], Reply]]] = {}
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def on(self, target: str, *replies: Any) -> None:
        self.script[target] = [
            reply if isinstance(reply, Reply) or callable(reply) else Reply(reply)
            for reply in replies
        ]

    @property
    def targets(self) -> list[str]:
        return [request.target for request in self.requests]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up on purpose in these tests."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, sent)
        self.server.requests.append(request)
        replies = self.server.script.get(self.path, [Reply(status=404)])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        reply = reply(request) if callable(reply) else reply
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in ({"Content-Length": str(len(body))} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet."""


def http_feed(folder: Path, server: Server, more: str = "", path: str = "/rows") -> Feed:
    return make_feed(folder, f'[source]\ntype = "http"\nurl = "{server.url}{path}"\n{more}')
