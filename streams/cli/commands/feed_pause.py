"""Begin no more polls until `feed resume`. The other stages finish their work.

Example: streams feed pause feed.toml --reason "the source is being migrated"
"""

from streams.admin.feed_life import pause
from streams.cli.options import FeedFile, Json, OnlyScope, Why
from streams.cli.output import print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(feed: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        changed = pause(database, loaded, scope or "", reason=reason)
    if json:
        return print_json(
            [{"feed": loaded.name, "scope": scope, "paused": True, "changed": changed}]
        )
    say(f"{loaded.name} {scope or ''}".strip(), " is paused" if changed else " was paused already")
