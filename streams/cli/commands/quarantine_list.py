"""List the quarantined rows and why, each once however many polls brought it.

Example: streams quarantine list feed.toml
"""

from functools import partial
from typing import Annotated

import typer

from streams.cli.options import EpochNumber, FeedFile, Json
from streams.cli.output import brief, key_label, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import every_item
from streams.queries.quarantine import QuarantinedRow, quarantine
from streams.store.ledger import epochs

_EXCERPT_CHARS = 200


def command(
    feed: FeedFile,
    everything: Annotated[
        bool, typer.Option("--all", help="Also the rows that later snapshots no longer had.")
    ] = False,
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    loaded, count = load_feed(feed), 0
    with choose_mode().open_database() as database:
        chosen = epochs.required(database, loaded.name, epoch)
        pages = partial(quarantine, database, loaded, chosen, with_fixed=everything)
        for item in every_item(lambda cursor: pages(cursor=cursor)):
            count += 1
            if json:
                print_json([item])
            else:
                _print(item)
    if not count and not json:
        say(f"{loaded.name}: no row is in quarantine")


def _print(item: QuarantinedRow) -> None:
    label = key_label(item.scope, item.key) + ("" if item.key else " (no key)")
    when = f"  {item.times}× since {brief(item.first_at)}, last {brief(item.last_at)}"
    say((label.strip(), "bold"), (when + (", fixed" if item.fixed else ""), "dim"))
    say("  ", (f"line {item.line}: " if item.line else "") + item.reason)
    say("  ", (item.row[:_EXCERPT_CHARS], "dim"))
