"""Pass over the one delta that a sink, or a stopped group, cannot get past.

It is kept as a dead letter.

Example: streams subscriber skip feed.toml --group pricing --reason "rate is not a number"
"""

from typing import Annotated

import typer

from streams.admin.subscribers import skip
from streams.cli.options import FeedFile, Json, Why
from streams.cli.output import key_label, print_json, say
from streams.cli.subscriber_options import GroupName
from streams.core.protocol.records import delta_object
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile,
    group: GroupName,
    delta: Annotated[
        str | None,
        typer.Option("--delta", metavar="ID", help="Which, if several partitions are behind."),
    ] = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    skipped = skip(load_feed(feed), group, choose_mode(), delta_id=delta, reason=reason)
    if json:
        return print_json([{"group": group, "skipped": delta_object(skipped)}])
    what = f"{skipped.id[:12]} ({skipped.op} {key_label(skipped.scope, skipped.key)})"
    say((skipped.feed, "bold"), f": {group} skips {what}")
