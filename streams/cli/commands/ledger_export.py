"""Write the entries as JSON Lines, which `verify --file` checks without a database.

Example: streams ledger export feed.toml > ledger.jsonl
"""

from pathlib import Path
from typing import Annotated

from streams.cli.options import AlwaysJson, FeedFile, OneEpoch, file_option
from streams.cli.output import print_json
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.audit import archive, heads


def command(
    feed: FeedFile,
    after: Annotated[Path | None, file_option("--after", "Only what came after this head.")] = None,
    until: Annotated[Path | None, file_option("--until", "Only up to this head.")] = None,
    epoch: OneEpoch = None,
    json: AlwaysJson = False,
) -> None:
    name = load_feed(feed).name
    first, last = (heads.read(path) if path else None for path in (after, until))
    with choose_mode().open_database() as database:
        print_json(archive.lines(database, name, epoch, first, last))
