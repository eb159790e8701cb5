"""Carry a feed from embedded mode to Kafka, or to another partition count.

Run it with STREAMS_KAFKA and its companions set, and with the subscribers stopped. The history
goes along: an unchanged row gives no delta, and subscribers and sinks go on where they were. If
it is stopped, run it again.

Example: streams feed move feed.toml --reason "it has outgrown one machine"
"""

from typing import Annotated

import typer
from msgspec.structs import replace

from streams.cli.exits import stop_on_signal
from streams.cli.options import FeedFile, Json, Why
from streams.cli.output import print_json, say
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile,
    partitions: Annotated[
        int | None,
        typer.Option(
            "--partitions", min=1, max=1024, metavar="N", help="Unless [topics] names the count."
        ),
    ] = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    if partitions and loaded.topics.partitions not in (None, partitions):
        raise SettingsError(f"{feed}: change `partitions` under [topics], or the stages refuse it")
    topics = replace(loaded.topics, partitions=partitions or loaded.topics.partitions)
    new = choose_mode().move_feed(replace(loaded, topics=topics), reason, stop_on_signal())
    keys = sum(new.inherited or []) if new else 0
    if json:
        to = {"epoch": new.number, "partitions": new.partitions, "keys": keys} if new else {}
        print_json([{"feed": loaded.name, "moved": new is not None, **to}])
    elif new:
        say(
            f"{loaded.name} goes on in epoch {new.number}, with {keys:,} keys on "
            f"{new.partitions} partitions"
        )
    else:
        say(f"{loaded.name} is on Kafka already, with that many partitions: nothing was moved")
