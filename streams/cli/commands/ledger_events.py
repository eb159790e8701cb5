"""List the chained decisions: holds, approvals, erasures, epochs, policies and the like.

Give the output of --json to `ledger verify --file`, beside an export.

Example: streams ledger events feed.toml
"""

from typing import Annotated

import msgspec
import typer

from streams.cli.options import FeedFile, Json
from streams.cli.output import brief, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.audit import archive
from streams.store.ledger import decisions, epochs


def command(
    feed: FeedFile,
    kind: Annotated[
        str, typer.Option("--kind", help="Only the kinds that begin so, such as hold.")
    ] = "",
    json: Json = False,
) -> None:
    name = load_feed(feed).name
    with choose_mode().open_database() as database:
        epochs.required(database, name)
        found = (it for it in decisions.listed(database, name) if it.kind.startswith(kind))
        if json:
            return print_json(map(archive.decision_line, found))
        for decision in found:
            said = decision.statement
            who = f"{said.by} (role {decision.role})" if decision.role else said.by
            say(
                f"{decision.number:>4}  ",
                (decision.kind, "bold"),
                (f"  {brief(said.at)} {who}", "dim"),
            )
            detail = {name: it for name, it in said.detail.items() if name != "row_sha256"}
            for text in filter(
                None, [said.reason, detail and msgspec.json.encode(detail).decode()]
            ):
                say(f"      {text}")
