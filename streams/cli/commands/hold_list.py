"""List the holds in force.

Example: streams hold list feed.toml
"""

from typing import Annotated

import typer

from streams.cli.options import FeedFile, Json
from streams.cli.output import brief, key_label, print_json, print_table
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.ledger import holds


def command(
    feed: FeedFile,
    history: Annotated[bool, typer.Option("--history", help="Every add and release.")] = False,
    json: Json = False,
) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        events = holds.events(database, name)
    events = events if history else list(holds.in_force(events).values())
    if json:
        return print_json(events)
    print_table(
        ("key", "action", "at", "by", "reason"),
        ((key_label(e.scope, e.key), e.action, brief(e.at), e.by, e.reason) for e in events),
    )
