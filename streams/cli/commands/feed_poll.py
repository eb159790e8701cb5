"""Ask the running poller for a poll now, of one scope or of all.

Example: streams feed poll feed.toml --scope lisbon-02
"""

from streams.admin.feed_life import request_poll
from streams.cli.options import FeedFile, Json, OnlyScope, Why
from streams.cli.output import print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(feed: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        request_poll(database, loaded, scope or "", reason=reason)
    if json:
        return print_json([{"feed": loaded.name, "scope": scope, "requested": True}])
    say(
        f"{loaded.name} {scope or ''}".strip(),
        ": a poll is requested; `streams polls` will list it",
    )
