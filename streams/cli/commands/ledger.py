"""The commands that check and read the ledger."""

from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from streams.admin.erase import Erased, erase, lift
from streams.cli.commands.stages import serve_stages
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.exits import DONE, FAILED, LOOK, stop_on_signal
from streams.cli.options import (
    LOOPBACK,
    AlwaysJson,
    EpochNumber,
    FeedFiles,
    Json,
    KeyParts,
    MetricsHost,
    MetricsPort,
    OneEpoch,
    Scope,
    Why,
    file_option,
)
from streams.cli.output import brief, print_delta, print_heading, print_json, say
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.erasure import Exclusion
from streams.core.rows.keys import key_label
from streams.modes import choose_mode, open_ledger
from streams.queries.history import whole_history
from streams.queries.page import named_key
from streams.service.log import hushed, log
from streams.service.poll_log import POLL_EVENTS
from streams.store.audit import archive, heads, proofs
from streams.store.audit.verify import UNCOVERED, verify
from streams.store.ledger import decisions


@for_each_feed
def ledger_verify_command(
    context: FeedOrName | None = None,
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
    """Check each chain, and each row against its hash. Exits 1 if anything is broken.

    With --file or --proof, it needs no FEED.

    Example: streams ledger verify feed.toml --head head.json
    """
    if public_key and not head:
        raise SettingsError("--public-key checks a head's signature: pass --head too")
    if context and context.is_one_of_several and (head or file or proof):
        raise SettingsError("--head, --file and --proof are for one feed: name that alone")
    name = context.name if context else None
    kept = [heads.read(path, public_key) for path in head or []]
    if not public_key and any(item.signature for item in kept):
        log.warning("head.unchecked", reason="the head is signed: pass --public-key to check that")
    if proof:
        result = proofs.check(proofs.read(proof), kept)
        if name not in (None, result.feed):
            raise SettingsError(f"the proof is of {result.feed}, not of {name}")
    elif file:
        result = archive.verify_files(_files_in(file), name, kept, epoch)
    elif context:
        reopen = partial(open_ledger, context.mode.connections)
        result = verify(context.database, context.name, kept, epoch, reopen)
    else:
        raise SettingsError("name a feed, or an export with --file")
    name = result.feed
    if json:
        print_json([{"feed": name, "ok": result.ok, **msgspec.structs.asdict(result)}])
    elif result.ok:
        what = (
            (": the proof is ", ("sound", "green"))
            if proof
            else (": the ledger is ", ("intact", "green"))
        )
        counts = {
            "entries": result.entries,
            "of them erased": result.erased,
            "decisions": result.decisions,
        }
        listed = ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n or kind == "entries")
        say((name, "bold"), *what, f": {listed}")
    for bad in [] if json else result.breaks:
        advice = ": pass `ledger events --json` as another --file" * bool(
            file and bad.reason == UNCOVERED
        )
        say((name, "bold"), ": ", ("broken", "red"), f" at {bad}{advice}")
    raise typer.Exit(DONE if result.ok else FAILED)


def _files_in(paths: list[Path]) -> list[Path]:
    """Replace each folder by its .jsonl files, whose names a `files` sink makes sort in order."""
    return [
        file
        for path in paths
        for file in (
            sorted(path.rglob("*.jsonl"), key=lambda p: p.name) if path.is_dir() else [path]
        )
    ]


def ledger_history_command(
    context: FeedOrName,
    key: KeyParts,
    scope: Scope = "",
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    """Show one row's life, field by field, and when it was last seen.

    Each entry is checked against its hashes. Exits 1 if one is broken.

    Example: streams ledger history feed.toml 1042
    """
    feed = context.feed
    chosen = context.epoch(epoch)
    named = named_key(replace(feed, key=chosen.key_fields), scope, key)
    seen, flawed = None, 0
    for version in whole_history(context.database, chosen, scope, named):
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
        raise StreamsError(f"{feed.name} has no entry for {label} in epoch {chosen.number}")
    if not json:
        say(f"last seen at the source: {brief(seen)}")
    if flawed:
        raise StreamsError(f"{flawed} of these entries are broken: run `streams ledger verify`")


@for_each_feed
def ledger_head_command(
    context: FeedOrName,
    sign: Annotated[
        Path | None, file_option("--sign", "Sign with this Ed25519 private key.")
    ] = None,
    json: AlwaysJson = False,
) -> None:
    """Print the ends of the chains, to keep elsewhere for `verify --head`.

    Example: streams ledger head feed.toml --sign private.pem > head.json
    """
    name = context.name
    print_json([heads.take(context.database, name, sign)])


def ledger_export_command(
    context: FeedOrName,
    after: Annotated[Path | None, file_option("--after", "Only what came after this head.")] = None,
    until: Annotated[Path | None, file_option("--until", "Only up to this head.")] = None,
    epoch: OneEpoch = None,
    json: AlwaysJson = False,
) -> None:
    """Write the entries as JSON Lines, which `verify --file` checks without a database.

    Example: streams ledger export feed.toml > ledger.jsonl
    """
    name = context.name
    first, last = (heads.read(path) if path else None for path in (after, until))
    print_json(archive.lines(context.database, name, epoch, first, last))


@for_each_feed
def ledger_events_command(
    context: FeedOrName,
    kind: Annotated[
        str, typer.Option("--kind", help="Only the kinds that begin so, such as hold.")
    ] = "",
    json: Json = False,
) -> None:
    """List the chained decisions: holds, approvals, erasures, epochs, policies and the like.

    Give the output of --json to `ledger verify --file`, beside an export.

    Example: streams ledger events feed.toml
    """
    name = context.name
    context.epoch()
    if not json:
        print_heading()
    chosen = (one for one in decisions.listed(context.database, name) if one.kind.startswith(kind))
    if json:
        return print_json(map(archive.decision_line, chosen))
    for decision in chosen:
        said = decision.statement
        who = f"{said.by} (role {decision.role})" if decision.role else said.by
        say(
            f"{decision.number:>4}  ",
            (decision.kind, "bold"),
            (f"  {brief(said.at)} {who}", "dim"),
        )
        detail = {name: one for name, one in said.detail.items() if name != "row_sha256"}
        for text in filter(None, [said.reason, detail and msgspec.json.encode(detail).decode()]):
            say(f"      {text}")


def ledger_prove_command(
    context: FeedOrName,
    head: Annotated[list[Path], file_option("--head", "The head; or two, the earlier first.")],
    key: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY...]", help="Each key field's value, or name=value."),
    ] = None,
    scope: Scope = "",
    epoch: EpochNumber = None,
    json: AlwaysJson = False,
) -> None:
    """Print one key's entries with proofs that a head covers them, and nothing of any other row.

    With no key and two heads, it proves that the later head extends the earlier.
    `ledger verify --proof` checks either without a database.

    Example: streams ledger prove feed.toml 1042 --head head.json > proof.json
    """
    if len(head) != (1 if key else 2):
        raise SettingsError("give a key and one --head, or no key and two")
    feed, kept = context.feed, list(map(heads.read, head))
    if not key:
        return print_json([proofs.prove_extension(context.database, feed.name, *kept)])
    chosen = context.epoch(epoch)
    named = named_key(replace(feed, key=chosen.key_fields), scope, key)
    print_json([proofs.prove_key(context.database, chosen, scope, named, kept[0])])


def ledger_erase_command(
    context: FeedFile,
    key: KeyParts,
    reason: Why = "",
    scope: Scope = "",
    lifting: Annotated[
        bool, typer.Option("--lift", help="Erase nothing, and let the key into polls again.")
    ] = False,
    json: Json = False,
) -> None:
    """Erase one key's content, and keep the chain valid. It cannot be undone.

    The key is deleted for subscribers, and kept out of later polls until `--lift`. It ends by
    saying what remains, and exits 3 if it found nothing, or could not clear a place that it
    names. If it is stopped, run it again.

    Example: streams ledger erase feed.toml 1042 --reason "request 26-31"
    """
    hushed.update(POLL_EVENTS)
    feed = context.feed
    exclusion = Exclusion(scope, named_key(feed, scope, key), reason=reason)
    if lifting:
        lift(feed, context.mode, exclusion, stop_on_signal())
        if json:
            lifted = {"feed": feed.name, "scope": scope, "key": exclusion.key, "lifted": True}
            return print_json([lifted])
        label = key_label(scope, exclusion.key)
        rewind = "A cursor feed needs one poll with --rewind"
        return say((feed.name, "bold"), f": {label} is polled again. {rewind}")
    done = erase(feed, context.mode, exclusion, stop_on_signal())
    if json:
        print_json([done])
    else:
        _print_erased(done)
    raise typer.Exit(LOOK if done.needs_a_look else DONE)


def _print_erased(done: Erased) -> None:
    name, label = (done.feed, "bold"), key_label(done.scope, done.key)
    if done.found:
        counts = f"{done.entries:,} entries, {done.quarantined:,} quarantined rows"
        say(name, f": {label} is erased from {counts} and {done.documents:,} documents")
    else:
        say(name, (f": nothing was found under {label}, so nothing was erased", "yellow"))
        if done.nearest:
            say(f"  The nearest key is {key_label(done.scope, done.nearest)}.")
        say("  If it was mistyped, let it in again with --lift.")
    say("  Subscribers get a delete. " if done.deleted else "  ", "Later polls keep it out.")
    for uncleared, title in (True, "Not cleared"), (False, "What remains"):
        if remains := [left for left in done.remains if left.uncleared == uncleared]:
            say((f"  {title}, and until when:", "yellow" if uncleared else ""))
        for left in remains:
            say(f"    {left.what}: ", (left.until, "dim"))


def ledger_watch_command(
    feeds: FeedFiles, metrics_port: MetricsPort = None, metrics_host: MetricsHost = LOOPBACK
) -> None:
    """Verify the ledger all the time, and write heads and reconcile as [audit] says.

    `run` does the same for each feed that has an [audit] table.

    Example: streams ledger watch feeds/
    """
    serve_stages(feeds, ["auditor"], metrics_host, metrics_port)


def ledger_migrate_command() -> None:
    """Create the ledger's tables, or bring them up to date. Stages do so too, if they may.

    Example: streams ledger migrate
    """
    choose_mode().open_database(create=True).close()
    say("the ledger's tables are up to date")
