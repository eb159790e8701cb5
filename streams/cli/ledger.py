"""The commands under `streams ledger`, apart from the writer."""

import typer

from streams.cli.exits import DONE, FAILED
from streams.cli.options import FeedFile, Json


def verify(feed: FeedFile, json: Json = False) -> None:
    """Check each chain, and each row against its hash. Exits 1 if anything is broken.

    Example: streams ledger verify feed.toml
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import open_database
    from streams.ledger.verify import verify

    name = load_feed(feed).name
    with open_database(Connections.from_environment()) as database:
        found = verify(database, name)
    if json:
        print_json(
            [{"feed": name, "ok": found.ok, "entries": found.entries, "breaks": found.breaks}]
        )
    elif found.ok:
        say((name, "bold"), ": the ledger is ", ("intact", "green"), f": {found.entries:,} entries")
    for bad in [] if json else found.breaks:
        where = f"epoch {bad.epoch}, partition {bad.partition}, seq {bad.seq}"
        say((name, "bold"), ": ", ("broken", "red"), f" at {where}: {bad.reason}")
    raise typer.Exit(DONE if found.ok else FAILED)


def migrate() -> None:
    """Create the ledger's tables, or bring them up to date. Stages do so too, if they may.

    Example: streams ledger migrate
    """
    from streams.connections import Connections
    from streams.ledger import open_database

    open_database(Connections.from_environment(), create=True).close()
    print("the ledger's tables are up to date")
