"""A made-up booking system. A property whose file is missing from availability/ is down."""

import csv
import json
import re
import sys
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

AVAILABILITY = Path(__file__).with_name("availability")


class Bookings(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        match = re.fullmatch(r"/properties/([\w-]+)/availability", self.path)
        if match is None:
            return self.send_error(404)
        path = AVAILABILITY / f"{match[1]}.csv"
        if not path.exists():
            return self.send_error(503)
        common = {"property_id": match[1], "fetched_at": datetime.now(UTC).isoformat()}
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [common | row for row in csv.DictReader(file)]
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"rows": rows}}).encode())


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8802
    server = ThreadingHTTPServer(("127.0.0.1", port), Bookings)
    print(f"Serving on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
