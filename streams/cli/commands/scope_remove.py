"""Delete every row of a scope, with a delta for each. Held keys stay.

Example: streams scope remove feed.toml lisbon-02
"""

from typing import Annotated

import typer

from streams.admin.feed_life import remove_scope
from streams.cli.exits import stop_on_signal
from streams.cli.options import FeedFile, Json
from streams.cli.stages import report
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile,
    scope: Annotated[str, typer.Argument(help="A scope that the feed no longer lists.")],
    json: Json = False,
) -> None:
    summary = remove_scope(load_feed(feed), scope, choose_mode(), stop_on_signal())
    raise typer.Exit(report(summary, json))
