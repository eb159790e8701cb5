"""Erase one key's content, and keep the chain valid. It cannot be undone.

The key is deleted for subscribers, and kept out of later polls until `--lift`. It ends by saying
what remains. If it is stopped, run it again.

Example: streams ledger erase feed.toml 1042 --reason "request 26-31"
"""

from typing import Annotated

import typer

from streams.admin.erase import erase, lift
from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import FeedFile, Json, KeyParts, Scope, Why
from streams.cli.output import key_label, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import named_key
from streams.service.log import hushed
from streams.service.poll_log import POLL_EVENTS
from streams.store.ledger.erasures import Exclusion


def command(
    feed: FeedFile,
    key: KeyParts,
    reason: Why = "",
    scope: Scope = "",
    lifting: Annotated[
        bool, typer.Option("--lift", help="Erase nothing, and let the key into polls again.")
    ] = False,
    json: Json = False,
) -> None:
    hushed.update(POLL_EVENTS)
    loaded = load_feed(feed)
    it = Exclusion(scope, named_key(loaded, scope, key), reason=reason)
    name, label = (loaded.name, "bold"), key_label(scope, it.key)
    if lifting:
        lift(loaded, choose_mode(), it)
        if json:
            return print_json(
                [{"feed": loaded.name, "scope": scope, "key": it.key, "lifted": True}]
            )
        return say(name, f": {label} is polled again. A cursor feed needs one poll with --rewind")
    done = erase(loaded, choose_mode(), it, stop_on_signal())
    if json:
        print_json([done])
    else:
        counts = f"{done.entries:,} entries, {done.quarantined:,} quarantined rows"
        say(name, f": {label} is erased from {counts} and {done.documents:,} documents")
        if not (done.entries or done.quarantined):
            say(("  the ledger had no row with this key: check its spelling", "yellow"))
        say("  Subscribers get a delete. " if done.deleted else "  ", "Later polls leave it out.")
        say("  What remains, and until when:")
        for left in done.remains:
            say(f"    {left.what}: ", (left.until, "dim"))
    raise typer.Exit(DONE if done.finished else LOOK)
