"""End a pause. A poll that is overdue begins at once.

Example: streams feed resume feed.toml
"""

from streams.admin.feed_life import resume
from streams.cli.options import FeedFile, Json, OnlyScope, Why
from streams.cli.output import print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(feed: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        changed = resume(database, loaded, scope or "", reason=reason)
    if json:
        return print_json(
            [{"feed": loaded.name, "scope": scope, "paused": False, "changed": changed}]
        )
    say(f"{loaded.name} {scope or ''}".strip(), " is resumed" if changed else " was not paused")
