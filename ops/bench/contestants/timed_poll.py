"""Times one call: `streams.poll` of FEED, or `streams.push` to it of a PARQUET file's frame."""

import json
import sys
import time

import polars

import streams

feed, *files = sys.argv[1:]
frames = list(map(polars.read_parquet, files))
began = time.monotonic()
report = streams.push(feed, *frames) if frames else streams.poll(feed)
seconds = time.monotonic() - began
print(json.dumps({"seconds": seconds, "new": report.new, "changed": report.changed}))
