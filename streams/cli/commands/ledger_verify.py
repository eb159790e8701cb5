"""Check each chain, and each row against its hash. Exits 1 if anything is broken.

Example: streams ledger verify feed.toml --head head.json
"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from streams.cli.exits import DONE, FAILED
from streams.cli.options import Json, OneEpoch, file_option
from streams.cli.output import print_json, say
from streams.core.errors import SettingsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.service.log import log
from streams.store.audit import archive, heads, proofs
from streams.store.audit.verify import UNCOVERED, verify


def command(
    feed: Annotated[
        Path | None,
        typer.Argument(metavar="FEED", help="A feed file; not needed with --file or --proof."),
    ] = None,
    head: Annotated[
        list[Path] | None, file_option("--head", "Catch a cut or a rewrite by this earlier head.")
    ] = None,
    public_key: Annotated[
        Path | None, file_option("--public-key", "Require this key's signature on each head.")
    ] = None,
    file: Annotated[
        list[Path] | None,
        file_option("--file", "Check an export or a sink's folder; repeat it, oldest first."),
    ] = None,
    proof: Annotated[
        Path | None, file_option("--proof", "Check what `ledger prove` wrote instead.")
    ] = None,
    epoch: OneEpoch = None,
    json: Json = False,
) -> None:
    if public_key and not head:
        raise SettingsError("--public-key checks a head's signature: pass --head too")
    name = load_feed(feed).name if feed else None
    kept = [heads.read(path, public_key) for path in head or []]
    if not public_key and any(item.signature for item in kept):
        log.warning("head.unchecked", reason="the head is signed: pass --public-key to check that")
    if proof:
        found = proofs.check(proofs.read(proof), kept)
        if name not in (None, found.feed):
            raise SettingsError(f"the proof is of {found.feed}, not of {name}")
    elif file:
        found = archive.verify_files(_files_in(file), name, kept, epoch)
    elif name:
        with choose_mode().open_database() as database:
            found = verify(database, name, kept, epoch)
    else:
        raise SettingsError("name a feed file, or an export with --file")
    name = found.feed
    if json:
        print_json([{"feed": name, "ok": found.ok, **msgspec.structs.asdict(found)}])
    elif found.ok:
        what = (
            (": the proof is ", ("sound", "green"))
            if proof
            else (": the ledger is ", ("intact", "green"))
        )
        counts = {
            "entries": found.entries,
            "of them erased": found.erased,
            "decisions": found.decisions,
        }
        listed = ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n or kind == "entries")
        say((name, "bold"), *what, f": {listed}")
    for bad in [] if json else found.breaks:
        advice = ": pass `ledger events --json` as another --file" * bool(
            file and bad.reason == UNCOVERED
        )
        say((name, "bold"), ": ", ("broken", "red"), f" at {bad}{advice}")
    raise typer.Exit(DONE if found.ok else FAILED)


def _files_in(paths: list[Path]) -> list[Path]:
    """Replace each folder by its .jsonl files, whose names a `files` sink makes sort in order."""
    return [
        found
        for path in paths
        for found in (
            sorted(path.rglob("*.jsonl"), key=lambda p: p.name) if path.is_dir() else [path]
        )
    ]
