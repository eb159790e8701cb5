"""A 304 means that nothing changed, and is not asked for while work is pending."""

import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import counts


class Portal(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps([{"id": n} for n in range(self.server.rows)]).encode()
        etag = f'"{sha256(body).hexdigest()}"'
        same = self.headers["If-None-Match"] == etag
        self.send_response(304 if same else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if same else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def portal():
    with ThreadingHTTPServer(("127.0.0.1", 0), Portal) as server:
        server.rows = 50
        server.source = (
            f'[source]\ntype = "http"\nurl = "http://127.0.0.1:{server.server_port}/a.json"'
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def outcomes(project, count):
    return [project.poll()["outcome"] for _ in range(count)]


def test_a_304_deletes_nothing_and_withheld_deletes_ask_for_none(project, portal):
    project.configure(source=portal.source)
    assert outcomes(project, 3) == ["finished", "not_modified", "not_modified"]
    portal.rows = 10
    assert outcomes(project, 2) == ["finished", "finished"]
    assert counts(project.poll(allow_deletes=True)) == {"unchanged": 10, "deleted": 40}


def test_a_new_policy_schema_or_hold_reads_everything_once(embedded, portal):
    embedded.configure(source=portal.source)
    embedded.poll()
    embedded.configure('[policy]\nignore = ["x"]', source=portal.source)
    assert outcomes(embedded, 2) == ["finished", "not_modified"]
    (embedded.folder / "row.json").write_text("{}")
    embedded.configure('[policy]\nignore = ["x"]', source=portal.source, top='schema = "row.json"')
    assert outcomes(embedded, 2) == ["finished", "not_modified"]
    for action in ("add", "release"):
        embedded.call(f"hold {action}", 1, "--reason", "r")
        assert outcomes(embedded, 2) == ["finished", "not_modified"]
