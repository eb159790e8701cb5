"""A stateful dedup in Quix Streams, on RocksDB with a changelog. BOOTSTRAP TOPIC ROWS FOLDER."""

import sys
from hashlib import sha256

import orjson
from marks import mark
from quixstreams import Application

bootstrap, topic, rows, folder = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
app = Application(
    bootstrap,
    consumer_group=f"{topic}.quix",
    auto_offset_reset="earliest",
    state_dir=f"{folder}/quix",
    consumer_extra_config={"fetch.queue.backoff.ms": 5},
    producer_extra_config={"compression.type": "lz4", "linger.ms": 20},
    loglevel="WARNING",
)
counts = {"new": 0, "changed": 0}
seen = 0


def has_changed(row, state):
    global seen
    if seen == 0:
        mark()
    compared = {name: value for name, value in row.items() if name != "fetched_at"}
    fingerprint = sha256(orjson.dumps(compared, option=orjson.OPT_SORT_KEYS)).hexdigest()
    last = state.get("fingerprint")
    if last != fingerprint:
        state.set("fingerprint", fingerprint)
        counts["changed" if last else "new"] += 1
    seen += 1
    if seen % rows == 0:
        mark(**counts)
        counts.update(new=0, changed=0)
    if seen == 2 * rows:
        app.stop()
    return last != fingerprint


changes = app.dataframe(app.topic(topic)).filter(has_changed, stateful=True)
changes.to_topic(app.topic(f"{topic}.out"))
app.run()
