"""List the groups and the sinks, with their lag and the deltas that they get next.

Example: streams subscriber list feed.toml
"""

import msgspec

from streams.admin.subscribers import next_deltas
from streams.cli.options import FeedFile, Json
from streams.cli.output import key_label, print_json, print_table, say
from streams.core.errors import Unavailable
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.monitor.watcher import Watcher
from streams.queries.status import feed_status
from streams.store.ledger import epochs

_SHOWN = ("id", "partition", "seq", "op", "scope", "key")


def command(feed: FeedFile, json: Json = False) -> None:
    loaded, mode = load_feed(feed), choose_mode()
    status, objects, rows = Watcher(loaded, mode).look(), [], []
    for finding in (finding for finding in status.findings if finding.code == "server_down"):
        raise Unavailable(finding.cause)
    with mode.open_database() as database:
        epoch = epochs.required(database, loaded.name)
        for group, shown in zip(status.groups, feed_status(status).groups, strict=True):
            if group.role in ("subscriber", "sink"):
                seqs = {lag.partition: lag.done for lag in group.partitions}
                waiting = next_deltas(database, epoch, seqs)
                places = [{name: getattr(delta, name) for name in _SHOWN} for delta in waiting]
                objects.append(msgspec.structs.asdict(shown) | {"next": places})
                first = [group.name, group.role, shown.state, f"{group.messages:,}"]
                labels = [f"{d.id[:12]} {d.op} {key_label(d.scope, d.key)}" for d in waiting]
                for number, label in enumerate(labels or [""]):
                    rows.append([*([""] * len(first) if number else first), label])
    if json:
        print_json(objects)
    elif rows:
        print_table(["name", "kind", "state", "lag", "next"], rows)
    else:
        say((loaded.name, "bold"), ": no subscribers")
