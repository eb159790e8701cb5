"""Print one key's entries with proofs that a head covers them, and nothing of any other row.

With no key and two heads, it proves that the later head extends the earlier.
`ledger verify --proof` checks either without a database.

Example: streams ledger prove feed.toml 1042 --head head.json > proof.json
"""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from streams.cli.options import AlwaysJson, EpochNumber, FeedFile, Scope, file_option
from streams.cli.output import print_json
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import named_key
from streams.store.audit import heads, proofs
from streams.store.ledger import epochs


def command(
    feed: FeedFile,
    head: Annotated[list[Path], file_option("--head", "The head; or two, the earlier first.")],
    key: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY...]", help="Each key field's value, or name=value."),
    ] = None,
    scope: Scope = "",
    epoch: EpochNumber = None,
    json: AlwaysJson = False,
) -> None:
    if len(head) != (1 if key else 2):
        raise SettingsError("give a key and one --head, or no key and two")
    loaded, kept = load_feed(feed), list(map(heads.read, head))
    with choose_mode().open_database() as database:
        if not key:
            return print_json([proofs.prove_extension(database, loaded.name, *kept)])
        chosen = epochs.required(database, loaded.name, epoch)
        named = named_key(replace(loaded, key=chosen.key_fields), scope, key)
        print_json([proofs.prove_key(database, chosen, scope, named, kept[0])])
