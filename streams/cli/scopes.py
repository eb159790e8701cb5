"""The commands under `streams scope`."""

from typing import Annotated

import typer

from streams.cli.exits import stop_on_signal
from streams.cli.options import FeedFile, Json


def show(feed: FeedFile, json: Json = False) -> None:
    """List the scopes that the feed names, and those that it used to.

    Example: streams scope list feed.toml
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import brief, print_table
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import epochs, open_database, scopes
    from streams.sources import list_scopes

    loaded = load_feed(feed)
    listed = set(list_scopes(loaded))
    with open_database(Connections.from_environment()) as database:
        polled = scopes.polled(database, epochs.required(database, loaded.name))
    rows = [(scope, scope in listed, polled.get(scope)) for scope in sorted(listed | polled.keys())]
    if json:
        return print_json({"scope": s, "listed": known, "polled_at": at} for s, known, at in rows)
    print_table(
        ("scope", "listed", "last poll began"),
        ((s or '""', "yes" if known else "no", brief(at or "never")) for s, known, at in rows),
    )


def remove(
    feed: FeedFile,
    scope: Annotated[str, typer.Argument(help="A scope that the feed no longer lists.")],
    json: Json = False,
) -> None:
    """Delete every row of a scope, with a delta for each. Held keys stay.

    Example: streams scope remove feed.toml lisbon-02
    """
    from streams.cli.stages import report
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.stages.retirement import remove_scope

    summary = remove_scope(load_feed(feed), scope, Connections.from_environment(), stop_on_signal())
    raise typer.Exit(report(summary, json))
