"""Move a sink, or a stopped subscriber, back, so that it receives those deltas again.

Example: streams replay feed.toml --group pricing --from 2h
"""

from typing import Annotated

import typer

from streams.admin.subscribers import replay
from streams.cli.options import DryRun, FeedFile, Json
from streams.cli.output import print_json, say
from streams.cli.subscriber_options import GroupName
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import typed_time


def command(
    feed: FeedFile,
    group: GroupName,
    since: Annotated[
        str, typer.Option("--from", metavar="start|TIME", help="Such as start, 2026-03-01 or 2h.")
    ],
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    name, time = loaded.name, None if since == "start" else typed_time(since)
    moves = replay(loaded, group, time, choose_mode(), dry_run=dry_run)
    count = sum(move.from_seq - move.to_seq for move in moves)
    if json:
        what = {"feed": name, "group": group, "dry_run": dry_run}
        return print_json([what | {"deltas": count, "partitions": moves}])
    say((name, "bold"), f": {group} {'would' if dry_run else 'will'} get {count:,} deltas again")
