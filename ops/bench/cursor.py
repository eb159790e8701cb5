"""A small cursor poll of a large feed, beside the last release's.

The last release loads the feed and polls it. Today's then takes the same feed over, so its first
poll is an upgrade, and is not counted.
"""

import json
from statistics import median

from ops.bench.baseline import judged
from ops.bench.environment import Inventory, last_release
from ops.bench.measure import check
from ops.bench.results import Result

_ROWS = 100


def race(settings: dict[str, str], count: int, repeats: int) -> Result:
    earlier, name = last_release(settings), f"A cursor poll of {_ROWS} rows, {10 * count:,} keys, s"
    modes = {"Embedded": {"PYTHONPATH": earlier["PYTHONPATH"]}, "Kafka mode": earlier}
    return judged(
        {mode: {name: _polls(servers, 10 * count, repeats)} for mode, servers in modes.items()}
    )


def _polls(settings: dict[str, str], keys: int, repeats: int) -> tuple[float, float]:
    feed = Inventory(settings, keys)
    feed.configure('[source]\ntype = "file"\npath = "rows.jsonl"\n[cursor]\norder = "n"', ["id"])

    def poll(turn: int, numbers: range) -> float:
        with (feed.folder / "rows.jsonl").open("w") as file:
            for number in numbers:
                row = {"id": f"k{number}", "n": turn * keys + number, "state": turn}
                file.write(json.dumps(row) + "\n")
        usage, (report,) = feed.call("run", "--once")
        check("a cursor poll", report, {"changed" if turn else "new": len(numbers)})
        return usage.wall

    poll(0, range(keys))
    some, turns = range(0, keys, keys // _ROWS), iter(range(1, 100))
    then = median(poll(next(turns), some) for _ in range(repeats))
    del feed.environment["PYTHONPATH"]
    poll(next(turns), some)
    now = median(poll(next(turns), some) for _ in range(repeats))
    feed.discard()
    return then, now
