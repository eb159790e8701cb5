"""A subscriber that notes how long after its poll's start each delta arrives: FEED COUNT."""

import json
import sys
from datetime import UTC, datetime
from itertools import islice

import streams

WARM_UP = 20
with streams.subscribe(sys.argv[1], group=f"{sys.argv[1]}.delays") as subscription:
    changes = (delta for delta in subscription if delta.op == "changed")
    delays = [
        (datetime.now(UTC) - delta.polled_at).total_seconds()
        for delta in islice(changes, WARM_UP, WARM_UP + int(sys.argv[2]))
    ]
print(json.dumps({"delays": delays}))
