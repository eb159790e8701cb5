"""Give up a sink's or a group's dead letters. Their deltas stay in the ledger.

Example: streams dead-letters drop feed.toml --sink pricing --reason "entered by hand"
"""

from streams.admin.subscribers import chosen_letters, drop
from streams.cli.options import FeedFile, Json, Why
from streams.cli.output import print_json, say
from streams.cli.subscriber_options import DeltaIds, GroupName
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile, group: GroupName, delta: DeltaIds = None, reason: Why = "", json: Json = False
) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        letters = [letter for letter, _ in chosen_letters(database, name, group, delta or ())]
        drop(database, name, group, letters, reason)
    if json:
        return print_json([{"feed": name, "group": group, "dropped": len(letters)}])
    say((name, "bold"), f": {group}: {len(letters):,} dropped")
