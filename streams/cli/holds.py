"""The commands under `streams hold`."""

import getpass
from pathlib import Path
from typing import Annotated, Literal

import typer

from streams.cli.options import FeedFile, Json, KeyParts, Scope
from streams.core.errors import SettingsError

Reason = Annotated[str, typer.Option("--reason", help="Why; it is kept in the ledger's database.")]


def add(feed: FeedFile, key: KeyParts, reason: Reason, scope: Scope = "") -> None:
    """Hold a key: from the next poll on, none of its changes is delivered.

    Example: streams hold add feed.toml 1042 --reason "case 26-114"
    """
    _record("add", feed, key, reason, scope)


def release(feed: FeedFile, key: KeyParts, reason: Reason, scope: Scope = "") -> None:
    """Release a key: the next poll delivers its latest state.

    Example: streams hold release feed.toml 1042 --reason "case closed"
    """
    _record("release", feed, key, reason, scope)


def _record(
    action: Literal["add", "release"], path: Path, parts: list[str], reason: str, scope: str
) -> None:
    from streams.cli.keys import named_key
    from streams.cli.output import key_label, say
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import entries, holds, open_database

    feed = load_feed(path)
    key = named_key(feed, scope, parts)
    if not reason.strip():
        raise SettingsError("give a reason with --reason")
    event = holds.HoldEvent(
        action=action, scope=scope, key=key, reason=reason, by=getpass.getuser()
    )
    with open_database(Connections.from_environment(), create=True) as database:
        holds.record(database, feed.name, event)
        known = entries.knows(database, feed.name, scope, key)
    say(f"{feed.name}: {key_label(scope, key)} is {'held' if action == 'add' else 'released'}")
    if not known and action == "add":
        say(("  the ledger has no row with this key yet: check its spelling", "yellow"))


def show(
    feed: FeedFile,
    history: Annotated[bool, typer.Option("--history", help="Every add and release.")] = False,
    json: Json = False,
) -> None:
    """List the holds in force.

    Example: streams hold list feed.toml
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import brief, key_label, print_table
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import holds, open_database

    name = load_feed(feed).name
    with open_database(Connections.from_environment()) as database:
        events = holds.events(database, name)
    events = events if history else list(holds.in_force(events).values())
    if json:
        return print_json(events)
    print_table(
        ("key", "action", "at", "by", "reason"),
        ((key_label(e.scope, e.key), e.action, brief(e.at), e.by, e.reason) for e in events),
    )
