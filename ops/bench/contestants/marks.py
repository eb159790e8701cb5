"""How a Python contestant says how far it has come."""

import json
import time


def mark(other_cpu=0.0, **counts):
    now = {"wall": time.monotonic(), "cpu": time.process_time() + other_cpu}
    print(json.dumps(now | counts), flush=True)
