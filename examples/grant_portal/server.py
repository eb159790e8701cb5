"""A made-up grant portal. It serves awards.json in pages, and never the same bytes twice."""

import json
import os
import random
import sys
import uuid
from datetime import UTC, datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

AWARDS = Path(__file__).with_name("awards.json")
PAGE_ROWS = 2


def with_noise(award: dict[str, Any]) -> dict[str, Any]:
    zone = timezone(timedelta(hours=random.randint(-8, 9)))
    return award | {
        "report_due": datetime.fromisoformat(award["report_due"]).astimezone(zone).isoformat(),
        "topics": random.sample(award["topics"], len(award["topics"])),
        "etag": uuid.uuid4().hex,
        "retrieved_at": datetime.now(UTC).isoformat(),
    }


class Portal(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.headers["Authorization"] != f"Bearer {os.environ['PORTAL_TOKEN']}":
            return self.send_error(401)
        after = dict(parse_qsl(urlsplit(self.path).query)).get("cursor", "")
        awards = sorted(json.loads(AWARDS.read_bytes()), key=lambda award: award["award_id"])
        rest = [award for award in awards if award["award_id"] > after]
        page = {
            "total": len(awards),
            "records": [with_noise(award) for award in rest[:PAGE_ROWS]],
            "next_cursor": rest[PAGE_ROWS - 1]["award_id"] if len(rest) > PAGE_ROWS else None,
        }
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8801), Portal)
    print(f"Serving on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
