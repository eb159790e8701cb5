"""Forget a stopped group's or sink's position and dead letters.

Example: streams subscriber remove feed.toml --group pricing --reason "service retired"
"""

from streams.admin.subscribers import remove
from streams.cli.options import FeedFile, Json, Why
from streams.cli.output import print_json, say
from streams.cli.subscriber_options import GroupName
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(feed: FeedFile, group: GroupName, reason: Why = "", json: Json = False) -> None:
    loaded = load_feed(feed)
    remove(loaded, group, choose_mode(), reason=reason)
    if json:
        return print_json([{"feed": loaded.name, "group": group, "removed": True}])
    say((loaded.name, "bold"), f": {group} is removed")
