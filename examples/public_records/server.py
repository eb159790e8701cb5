"""A made-up records repository: what changed since a time, and each record's document."""

import json
import re
import sys
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

HERE = Path(__file__).parent
PAGE_ROWS = 2


def position(record: dict[str, Any]) -> tuple[datetime, str]:
    return datetime.fromisoformat(record["modified_at"]), record["record_id"]


def changes(partition: Path, query: dict[str, str]) -> bytes:
    """Records from `since` on, that instant included. A next link also names the last record."""
    start = datetime.fromisoformat(query.get("since", "1900-01-01T00:00Z")), query.get("after", "")
    records = sorted(json.loads(partition.read_bytes()), key=position)
    rest = [record for record in records if position(record) > start]
    link = None
    if len(rest) > PAGE_ROWS:
        last = rest[PAGE_ROWS - 1]
        link = "?" + urlencode({"since": last["modified_at"], "after": last["record_id"]})
    return json.dumps({"records": rest[:PAGE_ROWS], "next": link}).encode()


class Repository(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        try:
            if match := re.fullmatch(r"/partitions/(\w+)/changes", url.path):
                body = changes(HERE / "repository" / f"{match[1]}.json", dict(parse_qsl(url.query)))
            elif match := re.fullmatch(r"/documents/([\w-]+\.txt)", url.path):
                body = (HERE / "documents" / match[1]).read_bytes()
            else:
                return self.send_error(404)
        except FileNotFoundError:
            return self.send_error(404)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8803
    server = ThreadingHTTPServer(("127.0.0.1", port), Repository)
    print(f"Serving on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
