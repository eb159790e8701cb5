"""List the scopes that the feed names, and those that it used to.

Example: streams scope list feed.toml
"""

from streams.cli.options import FeedFile, Json
from streams.cli.output import brief, print_json, print_table
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.stages.poller.scope_list import ScopeList
from streams.store.ledger import epochs
from streams.store.tables import scopes


def command(feed: FeedFile, json: Json = False) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        listed = set(ScopeList(loaded, database).listed())
        polled = scopes.polled(database, epochs.required(database, loaded.name))
    rows = [(scope, scope in listed, polled.get(scope)) for scope in sorted(listed | polled.keys())]
    if json:
        return print_json({"scope": s, "listed": known, "polled_at": at} for s, known, at in rows)
    print_table(
        ("scope", "listed", "last poll began"),
        ((s or '""', "yes" if known else "no", brief(at or "never")) for s, known, at in rows),
    )
