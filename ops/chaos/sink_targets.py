"""Where the chaos run's sinks deliver: a SQLite file, files, topics, and a receiver that fails."""

import json
import random
import sqlite3
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from ops.chaos.evidence import seconds
from ops.servers.ports import HOST

_TABLES = """
[[sink]]
name = "table"
type = "sql"
url = "sqlite:///mirror.db"
table = "mirror"
history_table = "history"

[[sink]]
name = "hook"
type = "webhook"
url = "http://{host}:{port}/"
batch = 100
concurrency = 4

[[sink]]
name = "on-call"
type = "webhook"
url = "http://{host}:{port}/"
send = "findings"

[[sink]]
name = "files"
type = "files"
path = "files"
"""
CHANGES_TOPIC, ROWS_TOPIC = "chaos-changes", "chaos-rows"
ON_KAFKA = f"""
[[sink]]
name = "changes"
type = "kafka"
topic = "{CHANGES_TOPIC}"

[[sink]]
name = "rows"
type = "kafka"
topic = "{ROWS_TOPIC}"
format = "rows"
"""
# One statement, so that it sees the two tables at one moment.
_LOOK = """SELECT (SELECT count(*) FROM history), (SELECT count(*) FROM mirror),
    (SELECT count(*) FROM history WHERE valid_to IS NULL),
    (SELECT count(*) FROM history JOIN mirror USING (id, value) WHERE valid_to IS NULL)"""

_LOOK_SECONDS = 0.25


class SinkTargets:
    def __init__(self, folder: Path) -> None:
        self.received: list[str] = []
        self.announced: list[tuple[str, str, str]] = []
        """The id and type of each event about a finding, and which finding that is."""
        self.bad_looks: list[str] = []
        """What a reader of the tables saw that it never should."""
        self.failure_rate = 0.05
        self._folder = folder
        self._closed = threading.Event()
        self._file = folder / "mirror.db"
        self._latest = 0.0
        accept = self._accept

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                with suppress(ConnectionError, ValueError):  # the sender was killed
                    body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    self.send_response(accept(self.headers["webhook-id"], body))
                    self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        threading.Thread(target=self._read_steadily, daemon=True).start()
        self.tables = _TABLES.format(host=HOST, port=self._server.server_port)

    def are_past(self, moment: float) -> bool:
        """Whether both have had a delta of a poll that began after `moment`."""
        last = self._query("SELECT valid_from FROM history ORDER BY rowid DESC LIMIT 1")
        return self._latest > moment and bool(last) and seconds(last[0][0]) > moment

    def table(self) -> dict[str, int]:
        return dict(self._query("SELECT id, value FROM mirror"))

    def history(self) -> list[tuple[str, int, int, bool]]:
        return self._query("SELECT id, _version, value, valid_to IS NULL FROM history")

    def filed(self) -> list[str]:
        """The id of each delta in the files."""
        paths = self._folder.glob("files/date=*/*.jsonl")
        return [json.loads(line)["id"] for path in paths for line in path.read_text().splitlines()]

    def moves(self) -> int:
        """How many replays the tables themselves have been through, rather than their drafts."""
        records = self._query("SELECT record FROM streams_sinks WHERE name = 'mirror'")
        return int(json.loads(records[0][0])["position"]["moves"]) if records else -1

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _read_steadily(self) -> None:
        """The history never shrinks, and its open versions are always the table's rows."""
        most = 0
        while not self._closed.wait(_LOOK_SECONDS):
            for versions, *rows in self._query(_LOOK):
                if versions < most or len(set(rows)) > 1:
                    self.bad_looks.append(f"{versions} versions after {most}, and rows {rows}")
                most = versions

    def _accept(self, message_id: str, body: Any) -> int:
        """Return the status. Half of the failures come after the batch was taken."""
        luck = random.random()
        if luck >= self.failure_rate / 2 and body["type"] != "row.batch":
            about = str([body["data"].get(name) for name in ("code", "group", "since")])
            self.announced.append((message_id, body["type"], about))
        elif luck >= self.failure_rate / 2:
            self.received += [event["data"]["id"] for event in body["data"]]
            self._latest = max(self._latest, seconds(body["timestamp"]))
        return 204 if luck >= self.failure_rate else 503

    def _query(self, sql: str) -> list[Any]:
        """Nothing while the file or the table is not there."""
        try:
            with closing(sqlite3.connect(f"{self._file.as_uri()}?mode=rw", uri=True)) as file:
                return file.execute(sql).fetchall()
        except sqlite3.OperationalError:
            return []
