"""List the deltas that sinks have given up, and those that were skipped.

Example: streams dead-letters list feed.toml --json
"""

from typing import Annotated

import typer

from streams.admin.subscribers import chosen_letters
from streams.cli.options import FeedFile, Json
from streams.cli.output import brief, key_label, print_json, print_table, say
from streams.core.protocol.records import delta_object
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile,
    group: Annotated[
        str | None, typer.Option("--group", "--sink", metavar="NAME", help="Only this one's.")
    ] = None,
    json: Json = False,
) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        found = chosen_letters(database, name, group, ())
    if json:
        return print_json(
            {"group": x.subscriber, "at": x.added_at, "reason": x.reason}
            | {"delta": delta and delta_object(delta)}
            for x, delta in found
        )
    if not found:
        return say((name, "bold"), ": no dead letters")
    rows = []
    for letter, delta in found:
        what = f"{delta.id[:12]} {delta.op} {key_label(delta.scope, delta.key)}" if delta else "?"
        rows.append((letter.subscriber, brief(letter.added_at), what, letter.reason))
    print_table(["name", "at", "delta", "reason"], rows)
