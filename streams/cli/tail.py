"""`streams tail`."""

from typing import Annotated

import typer

from streams.cli.exits import stop_on_signal
from streams.cli.options import FeedFile, Json


def tail(
    feed: FeedFile,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Begin with the first delta, not the next.")
    ] = False,
    no_follow: Annotated[
        bool, typer.Option("--no-follow", help="Exit at the end, instead of waiting for more.")
    ] = False,
    json: Json = False,
) -> None:
    """Print the deltas, each once.

    Example: streams tail feed.toml --from-start --no-follow
    """
    from streams.cli.json_lines import delta_object, print_json
    from streams.cli.views import print_delta
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.stages.tail import tail

    name, connections = load_feed(feed).name, Connections.from_environment()
    stop = stop_on_signal()
    for deltas in tail(name, connections, stop, from_start=from_start, follow=not no_follow):
        if json:
            print_json(map(delta_object, deltas))
        else:
            for delta in deltas:
                print_delta(delta)
