"""Write the rows as they are, or were, and the position to subscribe from.

Example: streams export feed.toml --format csv --position position.json > rows.csv
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from streams.cli.options import EpochNumber, FeedFile
from streams.cli.output import print_csv, print_json
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.export import Export
from streams.queries.page import typed_time
from streams.service.log import log
from streams.store.ledger import epochs


class RowFormat(StrEnum):
    jsonl = "jsonl"
    csv = "csv"


def command(
    feed: FeedFile,
    as_of: Annotated[
        str | None,
        typer.Option("--as-of", metavar="TIME", help="After the polls that had begun by then."),
    ] = None,
    format: Annotated[RowFormat, typer.Option("--format", help="Of the rows.")] = RowFormat.jsonl,
    position: Annotated[
        Path | None,
        typer.Option("--position", metavar="FILE", help="Write the position to go on from here."),
    ] = None,
    epoch: EpochNumber = None,
) -> None:
    name = load_feed(feed).name
    time = None if as_of is None else typed_time(as_of, just_after=True)
    with choose_mode().open_database() as database:
        found = Export(database, epochs.required(database, name, epoch), time)
        if format is RowFormat.jsonl:
            print_json(map(msgspec.Raw, found.rows(database)))
        else:
            print_csv(found.table(database))
    try:
        if position:
            position.write_text(found.position.text + "\n", encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{position}: cannot write the position: {error.strerror}") from None
    log.info("export.finished", feed=name, rows=len(found), position=found.position.text)
