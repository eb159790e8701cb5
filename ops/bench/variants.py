"""Other feeds and other snapshots, in embedded mode, by CPU time."""

import json
import shutil
from collections import defaultdict
from statistics import median

from ops.bench import workload
from ops.bench.environment import Inventory
from ops.bench.results import Result, Target

NO_SERVERS = True
SCHEMA = {
    "type": "object",
    "required": [*workload.KEY, "rate"],
    "properties": {
        "property_id": {"type": "string", "pattern": "^H[0-9]+$"},
        "stay_date": {"type": "string", "format": "date"},
        "rate": {"type": "number", "minimum": 0},
        "currency": {"enum": ["EUR", "USD"]},
        "available": {"type": "integer", "minimum": 0},
        "fetched_at": {"type": "string", "format": "date-time"},
    },
}
PLAIN, DOTTED, CHECKED = "JSON Lines", "With a dotted path in the policy", "With a `schema`"
FIRST, SECOND, SAME, ALL = "First load", "Second snapshot", "Same bytes", "Every row changed"


def race(_settings: dict[str, str], count: int, repeats: int) -> Result:
    feeds = {
        PLAIN: Inventory({}, count),
        DOTTED: Inventory({}, count, "nested.jsonl"),
        CHECKED: Inventory({}, count, top='schema = "schema.json"'),
    }
    (feeds[CHECKED].folder / "schema.json").write_text(json.dumps(SCHEMA))
    runs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for name, feed in feeds.items():
        runs[name, FIRST].append(feed.run_once(1).cpu)
        shutil.copytree(feed.folder / "home", feed.folder / "loaded")
    for _ in range(repeats):
        for name, feed in feeds.items():
            shutil.rmtree(feed.folder / "home")
            shutil.copytree(feed.folder / "loaded", feed.folder / "home")
            runs[name, SECOND].append(feed.run_once(2).cpu)
            runs[name, SAME].append(feed.run_once(2, expected={"unchanged": count}).cpu)
        fresh = Inventory({}, count)
        runs[PLAIN, FIRST].append(fresh.run_once(1).cpu)
        runs[PLAIN, ALL].append(fresh.run_once(workload.ALL_CHANGED).cpu)
        fresh.discard()
    cpu = {case: median(seconds) for case, seconds in runs.items()}
    columns = (FIRST, SECOND, SAME, ALL)
    lines = [f"| CPU seconds | {' | '.join(columns)} |", "|---|--:|--:|--:|--:|"]
    for name in feeds:
        cells = (f"{cpu[name, it]:.2f}" if (name, it) in cpu else "" for it in columns)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    second, beside = cpu[PLAIN, SECOND], "CPU time, over the plain second snapshot's"
    changed = cpu[PLAIN, ALL] / cpu[PLAIN, FIRST]
    targets = [
        Target(f"A file with the same bytes: {beside}", cpu[PLAIN, SAME] / second, most=0.5),
        Target(f"{DOTTED}: {beside}", cpu[DOTTED, SECOND] / second, most=1.5),
        Target(f"{CHECKED}: {beside}", cpu[CHECKED, SECOND] / second, most=1.8),
        Target(f"{ALL}: CPU time, over the first load's", changed, most=2),
    ]
    return Result("\n".join(lines), targets)
