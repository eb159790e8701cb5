"""Print the ends of the chains, to keep elsewhere for `verify --head`.

Example: streams ledger head feed.toml --sign private.pem > head.json
"""

from pathlib import Path
from typing import Annotated

from streams.cli.options import AlwaysJson, FeedFile, file_option
from streams.cli.output import print_json
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.audit import heads


def command(
    feed: FeedFile,
    sign: Annotated[
        Path | None, file_option("--sign", "Sign with this Ed25519 private key.")
    ] = None,
    json: AlwaysJson = False,
) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        print_json([heads.take(database, name, sign)])
