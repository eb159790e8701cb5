"""The commands under `streams ledger`, apart from the writer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streams.cli.exits import DONE, FAILED
from streams.cli.options import EpochNumber, FeedFile, Json, KeyParts, Scope
from streams.core.errors import SettingsError, StreamsError

OneEpoch = Annotated[int | None, typer.Option("--epoch", help="Only this epoch, instead of all.")]


def _file(flag: str, purpose: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=purpose)


def verify(
    feed: Annotated[
        Path | None, typer.Argument(metavar="FEED", help="A feed file; not needed with --file.")
    ] = None,
    head: Annotated[
        list[Path] | None, _file("--head", "Catch a cut or a rewrite by this earlier head.")
    ] = None,
    public_key: Annotated[
        Path | None, _file("--public-key", "Require this key's signature on each head.")
    ] = None,
    file: Annotated[
        list[Path] | None, _file("--file", "Check an export instead; repeat it, oldest first.")
    ] = None,
    epoch: OneEpoch = None,
    json: Json = False,
) -> None:
    """Check each chain, and each row against its hash. Exits 1 if anything is broken.

    Example: streams ledger verify feed.toml --head head.json
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import archive, heads, open_database
    from streams.ledger.verify import verify
    from streams.log import log

    if public_key and not head:
        raise SettingsError("--public-key checks a head's signature: pass --head too")
    name = load_feed(feed).name if feed else None
    kept = [heads.read(path, public_key) for path in head or []]
    if not public_key and any(item.signature for item in kept):
        log.warning("head.unchecked", reason="the head is signed: pass --public-key to check that")
    if file:
        found = archive.verify_files(file, name, kept, epoch)
    elif name:
        with open_database(Connections.from_environment()) as database:
            found = verify(database, name, kept, epoch)
    else:
        raise SettingsError("name a feed file, or an export with --file")
    name = found.feed
    if json:
        print_json(
            [{"feed": name, "ok": found.ok, "entries": found.entries, "breaks": found.breaks}]
        )
    elif found.ok:
        say((name, "bold"), ": the ledger is ", ("intact", "green"), f": {found.entries:,} entries")
    for bad in [] if json else found.breaks:
        where = f"epoch {bad.epoch}, partition {bad.partition}, seq {bad.seq}"
        say((name, "bold"), ": ", ("broken", "red"), f" at {where}: {bad.reason}")
    raise typer.Exit(DONE if found.ok else FAILED)


def history(
    feed: FeedFile, key: KeyParts, scope: Scope = "", epoch: EpochNumber = None, json: Json = False
) -> None:
    """Show one row's life, field by field, and when it was last seen.

    Example: streams ledger history feed.toml 1042
    """
    from msgspec.structs import replace

    from streams.cli.json_lines import delta_object, print_json
    from streams.cli.keys import named_key
    from streams.cli.output import brief, key_label, say
    from streams.cli.views import print_delta
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import epochs, open_database, timeline

    loaded = load_feed(feed)
    with open_database(Connections.from_environment()) as database:
        chosen = epochs.required(database, loaded.name, epoch)
        named = named_key(replace(loaded, key=chosen.key_fields), scope, key)
        seen = None
        for entry, last_seen in timeline.history(database, chosen, scope, named):
            seen = last_seen
            if json:
                more = {"hash": entry.hash} | ({"last_seen_at": seen} if seen else {})
                print_json([delta_object(entry.delta) | more])
            else:
                print_delta(entry.delta)
    if seen is None:
        label = key_label(scope, named)
        raise StreamsError(f"{loaded.name} has no entry for {label} in epoch {chosen.number}")
    if not json:
        say(f"last seen at the source: {brief(seen)}")


def head(
    feed: FeedFile,
    sign: Annotated[Path | None, _file("--sign", "Sign with this Ed25519 private key.")] = None,
) -> None:
    """Print the ends of the chains, to keep elsewhere for `verify --head`.

    Example: streams ledger head feed.toml --sign private.pem > head.json
    """
    from streams.cli.json_lines import print_json
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import heads, open_database

    name = load_feed(feed).name
    with open_database(Connections.from_environment()) as database:
        print_json([heads.take(database, name, sign)])


def export(
    feed: FeedFile,
    after: Annotated[Path | None, _file("--after", "Only what came after this head.")] = None,
    until: Annotated[Path | None, _file("--until", "Only up to this head.")] = None,
    epoch: OneEpoch = None,
) -> None:
    """Write the entries as JSON Lines, which `verify --file` checks without a database.

    Example: streams ledger export feed.toml > ledger.jsonl
    """
    from streams.cli.json_lines import print_json
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import archive, heads, open_database

    name = load_feed(feed).name
    first, last = (heads.read(path) if path else None for path in (after, until))
    with open_database(Connections.from_environment()) as database:
        print_json(archive.lines(database, name, epoch, first, last))


def migrate() -> None:
    """Create the ledger's tables, or bring them up to date. Stages do so too, if they may.

    Example: streams ledger migrate
    """
    from streams.connections import Connections
    from streams.ledger import open_database

    open_database(Connections.from_environment(), create=True).close()
    print("the ledger's tables are up to date")
