"""A user's program: one line for each delta that it is given."""

import os
import sys

import streams

for delta in streams.subscribe(sys.argv[1], group="chaos"):
    os.write(1, f"{delta.partition} {delta.seq} {delta.id} {delta.polled_at}\n".encode())
