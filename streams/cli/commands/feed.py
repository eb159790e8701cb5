"""The commands that act on a whole feed, its scopes and its epochs."""

import sys
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from streams.admin.feed_life import (
    Removal,
    begin_epoch,
    pause,
    plan_removal,
    remove_feed,
    remove_scope,
    request_poll,
    resume,
)
from streams.cli.commands.stages import report
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.exits import stop_on_signal
from streams.cli.options import DryRun, Json, LeaveCluster, OnlyScope, Why
from streams.cli.output import brief, print_json, print_table, say
from streams.core.errors import SettingsError, StreamsError
from streams.service.log import printable
from streams.service.progress import progress
from streams.stages.poller.scope_list import ScopeList
from streams.store.ledger import epochs, life
from streams.store.tables import scopes


@for_each_feed
def feed_pause_command(
    context: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False
) -> None:
    """Begin no more polls until `feed resume`. The other stages finish their work.

    Example: streams feed pause feed.toml --reason "the source is being migrated"
    """
    feed = context.feed
    changed = pause(context.database, feed, scope or "", reason=reason)
    if json:
        return print_json([{"feed": feed.name, "scope": scope, "paused": True, "changed": changed}])
    say(f"{feed.name} {scope or ''}".strip(), " is paused" if changed else " was paused already")


@for_each_feed
def feed_resume_command(
    context: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False
) -> None:
    """End a pause. A poll that is overdue begins at once.

    A scope's own pause outlasts the feed's. If several people paused it, you end only your own.

    Example: streams feed resume feed.toml
    """
    feed = context.feed
    changed = resume(context.database, feed, scope or "", reason=reason)
    pauses = life.Pauses.read(context.database, feed.name)
    paused = pauses.pause_of(scope or "") is not None
    if json:
        return print_json(
            [{"feed": feed.name, "scope": scope, "paused": paused, "changed": changed}]
        )
    outcome = "has one pause fewer" if paused else "is resumed" if changed else "was not paused"
    say(f"{feed.name} {scope or ''}".strip(), f" {outcome}")
    for _, name, said in pauses.standing:
        say(f"  {f'scope {name}' if name else 'it'} is still paused by {said.by}. {said.reason}")


@for_each_feed
def feed_poll_command(
    context: FeedFile, scope: OnlyScope = None, reason: Why = "", json: Json = False
) -> None:
    """Ask the running poller for a poll now, of one scope or of all.

    Example: streams feed poll feed.toml --scope lisbon-02
    """
    feed = context.feed
    request_poll(context.database, feed, scope or "", reason=reason)
    if json:
        return print_json([{"feed": feed.name, "scope": scope, "requested": True}])
    say(
        f"{feed.name} {scope or ''}".strip(),
        ": a poll is requested; `streams polls` will list it",
    )


def feed_move_command(
    context: FeedFile,
    partitions: Annotated[
        int | None,
        typer.Option(
            "--partitions", min=1, max=1024, metavar="N", help="Unless [topics] names the count."
        ),
    ] = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Carry a feed from embedded mode to Kafka, or to another partition count.

    Run it with STREAMS_KAFKA and its companions set, and with the subscribers stopped. The history
    goes along: an unchanged row gives no delta, and subscribers and sinks go on where they were. If
    it is stopped, run it again.

    Example: streams feed move feed.toml --reason "it has outgrown one machine"
    """
    feed = context.feed
    if partitions and feed.topics.partitions not in (None, partitions):
        raise SettingsError(
            f"{context.given}: change `partitions` under [topics], or the stages refuse it"
        )
    topics = replace(feed.topics, partitions=partitions or feed.topics.partitions)
    new = context.mode.move_feed(replace(feed, topics=topics), reason, stop_on_signal())
    keys = sum(new.inherited or []) if new else 0
    if json:
        to = {"epoch": new.number, "partitions": new.partitions, "keys": keys} if new else {}
        print_json([{"feed": feed.name, "moved": new is not None, **to}])
    elif new:
        say(
            f"{feed.name} goes on in epoch {new.number}, with {keys:,} keys on "
            f"{new.partitions} partitions"
        )
    else:
        say(f"{feed.name} is on Kafka already, with that many partitions: nothing was moved")


def feed_remove_command(
    context: FeedFile,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Give up polls that have not reached the ledger.")
    ] = False,
    dry_run: DryRun = False,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Stop a feed's services, and drop its topics and state. Its ledger stays.

    Example: streams feed remove feed.toml --reason "the contract has ended"
    """
    feed, mode = context.feed, context.mode
    plan = plan_removal(feed, mode, context.database)
    for text in [] if json else _lines(plan):
        say(text)
    if not dry_run:
        if not yes:
            with progress.hidden():
                _ask(plan, shown=not json)
        remove_feed(feed, mode, context.database, stop_on_signal(), force=force, reason=reason)
    if json:
        print_json([msgspec.structs.asdict(plan) | {"removed": not dry_run}])
    elif not dry_run:
        say(f"{feed.name} is removed. Its ledger can still be read and verified by that name")


def _lines(plan: Removal) -> list[str]:
    return [
        f"Removing {plan.feed} drops:",
        *(f"  {thing}" for thing in plan.drops),
        *(f"{name} has {count:,} messages still to read" for name, count in plan.unread.items()),
        f"The ledger stays, with its {plan.ledger_entries:,} entries.",
    ]


def _ask(plan: Removal, *, shown: bool) -> None:
    lines = [*([] if shown else _lines(plan)), f"Remove {plan.feed}? [y/N] "]
    print(*map(printable, lines), sep="\n", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise SettingsError("nothing was removed, since there was no answer: pass --yes")
    if answer.strip().lower() not in ("y", "yes", plan.feed.lower()):
        raise StreamsError("nothing was removed")


@for_each_feed
def scope_list_command(context: FeedOrName, json: Json = False) -> None:
    """List the scopes that the feed names, and those that it used to.

    Example: streams scope list feed.toml
    """
    feed, polled = context.feed, scopes.polled(context.database, context.epoch())
    listed = set(ScopeList(feed, context.database).listed())
    rows = [(scope, scope in listed, polled.get(scope)) for scope in sorted(listed | polled.keys())]
    if json:
        return print_json({"scope": s, "listed": known, "polled_at": at} for s, known, at in rows)
    print_table(
        ("scope", "listed", "last poll began"),
        ((s or '""', "yes" if known else "no", brief(at or "never")) for s, known, at in rows),
    )


def scope_remove_command(
    context: FeedFile,
    scope: Annotated[str, typer.Argument(help="A scope that the feed no longer lists.")],
    json: Json = False,
) -> None:
    """Delete every row of a scope, with a delta for each. Held keys stay.

    Example: streams scope remove feed.toml lisbon-02
    """
    summary = remove_scope(context.feed, scope, context.mode, stop_on_signal())
    raise typer.Exit(report(summary, json))


@for_each_feed
def epoch_list_command(context: FeedOrName, json: Json = False) -> None:
    """List a feed's epochs.

    Example: streams epoch list feed.toml
    """
    name = context.name
    listed = epochs.listed(context.database, name)
    if json:
        return print_json(listed)
    print_table(
        ("epoch", "began", "key", "partitions"),
        ((e.number, brief(e.began_at), ", ".join(e.key_fields), e.partitions) for e in listed),
    )


def epoch_new_command(
    context: FeedFile,
    force: Annotated[
        bool, typer.Option("--force", help="Go on although the topics hold unhandled messages.")
    ] = False,
    leave_cluster: LeaveCluster = None,
) -> None:
    """Start afresh under the feed file's key and partition count. Stop the stages first.

    The topics are deleted and created again, and every row comes again as new. The old history
    stays in the ledger.

    Example: streams epoch new feed.toml
    """
    epoch = begin_epoch(context.feed, context.mode, force=force, leave_cluster=leave_cluster)
    say(f"{epoch.feed}: epoch {epoch.number} has begun; its first poll gives every row as new")
