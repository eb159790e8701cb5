"""The commands under `streams epoch`."""

from typing import Annotated

import typer

from streams.cli.options import FeedFile, Json


def show(feed: FeedFile, json: Json = False) -> None:
    """List a feed's epochs.

    Example: streams epoch list feed.toml
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import brief, print_table
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import epochs, open_database

    name = load_feed(feed).name
    with open_database(Connections.from_environment()) as database:
        found = epochs.listed(database, name)
    if json:
        return print_json(found)
    print_table(
        ("epoch", "began", "key", "partitions"),
        ((e.number, brief(e.began_at), ", ".join(e.key_fields), e.partitions) for e in found),
    )


def new(
    feed: FeedFile,
    force: Annotated[
        bool, typer.Option("--force", help="Go on although the topics hold unhandled messages.")
    ] = False,
) -> None:
    """Start afresh under the feed file's key and partition count. Stop the stages first.

    The topics are deleted and created again, and every row comes again as new. The old history
    stays in the ledger.

    Example: streams epoch new feed.toml
    """
    from streams.cli.output import say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.stages.new_epoch import begin_epoch

    epoch = begin_epoch(load_feed(feed), Connections.from_environment(), force=force)
    say(f"{epoch.feed}: epoch {epoch.number} has begun; its first poll gives every row as new")
