"""List a feed's epochs.

Example: streams epoch list feed.toml
"""

from streams.cli.options import FeedFile, Json
from streams.cli.output import brief, print_json, print_table
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.ledger import epochs


def command(feed: FeedFile, json: Json = False) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        found = epochs.listed(database, name)
    if json:
        return print_json(found)
    print_table(
        ("epoch", "began", "key", "partitions"),
        ((e.number, brief(e.began_at), ", ".join(e.key_fields), e.partitions) for e in found),
    )
