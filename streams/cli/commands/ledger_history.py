"""Show one row's life, field by field, and when it was last seen.

Each entry is checked against its hashes. Exits 1 if one is broken.

Example: streams ledger history feed.toml 1042
"""

from msgspec.structs import replace

from streams.cli.options import EpochNumber, FeedFile, Json, KeyParts, Scope
from streams.cli.output import brief, key_label, print_json, say
from streams.cli.views import print_delta
from streams.core.errors import StreamsError
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.history import whole_history
from streams.queries.page import named_key
from streams.store.ledger import epochs


def command(
    feed: FeedFile, key: KeyParts, scope: Scope = "", epoch: EpochNumber = None, json: Json = False
) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        chosen = epochs.required(database, loaded.name, epoch)
        named = named_key(replace(loaded, key=chosen.key_fields), scope, key)
        seen, flawed = None, 0
        for version in whole_history(database, chosen, scope, named):
            seen = version.last_seen_at or seen
            flawed += bool(version.flaw)
            if json:
                print_json([version.as_json()])
                continue
            print_delta(version.delta)
            if version.flaw:
                say((f"        broken: {version.flaw}", "red"))
            if version.backfilled_at:
                say((f"        backfilled at {brief(version.backfilled_at)}", "dim"))
    if seen is None:
        label = key_label(scope, named)
        raise StreamsError(f"{loaded.name} has no entry for {label} in epoch {chosen.number}")
    if not json:
        say(f"last seen at the source: {brief(seen)}")
    if flawed:
        raise StreamsError(f"{flawed} of these entries are broken: run `streams ledger verify`")
