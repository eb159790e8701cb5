"""One of the package's functions, which prints how much it gave: FUNCTION ARGUMENT..."""

import json
import sys

import streams

function, first, *others = sys.argv[1:]
if function == "push":
    with open(others[0], encoding="utf-8") as lines:
        count = streams.push(first, map(json.loads, lines), key="id").new
else:
    given = {
        "subscribe": lambda: streams.subscribe(first, follow=False),
        "export": lambda: streams.export(first),
        "changes": lambda: streams.changes(first, since="1d"),
        "compare": lambda: streams.compare(first, *others, key="id"),
    }
    count = sum(1 for _ in given[function]())
print(json.dumps({"count": count}))
