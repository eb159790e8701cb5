"""The commands for subscribers, sinks and their dead letters."""

from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import typer
from msgspec.structs import replace

from streams.admin.subscribers import (
    chosen_letters,
    drop,
    next_deltas,
    relay_as_sink,
    remove,
    replay,
    resend,
    skip,
)
from streams.cli.commands.stages import catch_up_sinks
from streams.cli.context import FeedFile, FeedOrName, for_each_feed
from streams.cli.exits import DONE, LOOK, exit_with_worst, stop_on_signal
from streams.cli.options import DryRun, Json, NoFollow, Why
from streams.cli.output import brief, print_json, print_table, say
from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.records import delta_object
from streams.core.rows.keys import key_label
from streams.delivery.sinks.runner import SinkRunner
from streams.feed.sink_settings import KafkaSettings
from streams.monitor.watcher import Watcher
from streams.queries.page import typed_time
from streams.queries.status import feed_status
from streams.service.deadline import Expired, now_text
from streams.store.tables import dead_letters

GroupName = Annotated[
    str, typer.Option("--group", "--sink", metavar="NAME", help="A group's or a sink's name.")
]
DeltaIds = Annotated[
    list[str] | None,
    typer.Option("--delta", metavar="ID", help="Only this delta; the id's start is enough."),
]
_SHOWN = ("id", "partition", "seq", "op", "scope", "key")


@for_each_feed
def subscriber_list_command(context: FeedOrName, json: Json = False) -> None:
    """List the groups and the sinks, with their lag and the deltas that they get next.

    Example: streams subscriber list feed.toml
    """
    feed, mode = context.feed, context.mode
    status, objects, rows = Watcher(feed, mode).look(), [], []
    for finding in (finding for finding in status.findings if finding.code == "server_down"):
        raise Unavailable(finding.cause)
    epoch = context.epoch()
    for group, shown in zip(status.groups, feed_status(status).groups, strict=True):
        if group.role in ("subscriber", "sink"):
            seqs = {lag.partition: lag.done for lag in group.partitions}
            waiting = next_deltas(context.database, epoch, seqs)
            upcoming = [{name: getattr(delta, name) for name in _SHOWN} for delta in waiting]
            objects.append(msgspec.structs.asdict(shown) | {"next": upcoming})
            first = [group.name, group.role, shown.state, f"{group.rows:,}"]
            labels = [f"{d.id[:12]} {d.op} {key_label(d.scope, d.key)}" for d in waiting]
            for number, label in enumerate(labels or [""]):
                rows.append([*([""] * len(first) if number else first), label])
    if json:
        print_json(objects)
    elif rows:
        print_table(["name", "kind", "state", "lag", "next"], rows)
    else:
        say((feed.name, "bold"), ": no subscribers")


def subscriber_skip_command(
    context: FeedFile,
    group: GroupName,
    delta: Annotated[
        str | None,
        typer.Option("--delta", metavar="ID", help="Which, if several partitions are behind."),
    ] = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Pass over the one delta that a sink, or a stopped group, cannot get past.

    It is kept as a dead letter.

    Example: streams subscriber skip feed.toml --group pricing --reason "rate is not a number"
    """
    skipped = skip(context.feed, group, context.mode, delta_id=delta, reason=reason)
    if json:
        return print_json([{"group": group, "skipped": delta_object(skipped)}])
    what = f"{skipped.id[:12]} ({skipped.op} {key_label(skipped.scope, skipped.key)})"
    say((skipped.feed, "bold"), f": {group} skips {what}")


def subscriber_remove_command(
    context: FeedFile, group: GroupName, reason: Why = "", json: Json = False
) -> None:
    """Forget a stopped group's or sink's position and dead letters.

    Example: streams subscriber remove feed.toml --group pricing --reason "service retired"
    """
    feed = context.feed
    remove(feed, group, context.mode, reason=reason)
    if json:
        return print_json([{"feed": feed.name, "group": group, "removed": True}])
    say((feed.name, "bold"), f": {group} is removed")


@for_each_feed
def dead_letters_list_command(
    context: FeedOrName,
    group: Annotated[
        str | None, typer.Option("--group", "--sink", metavar="NAME", help="Only this one's.")
    ] = None,
    json: Json = False,
) -> None:
    """List the deltas that sinks have given up, and those that were skipped.

    Example: streams dead-letters list feed.toml --json
    """
    name = context.name
    letters = chosen_letters(context.database, name, group, ())
    if json:
        return print_json(
            {"group": letter.subscriber, "at": letter.added_at, "reason": letter.reason}
            | {"delta": delta and delta_object(delta)}
            for letter, delta in letters
        )
    if not letters:
        return say((name, "bold"), ": no dead letters")
    rows = []
    for letter, delta in letters:
        what = f"{delta.id[:12]} {delta.op} {key_label(delta.scope, delta.key)}" if delta else "?"
        rows.append((letter.subscriber, brief(letter.added_at), what, letter.reason))
    print_table(["name", "at", "delta", "reason"], rows)


def dead_letters_resend_command(
    context: FeedFile, sink: GroupName, delta: DeltaIds = None, reason: Why = "", json: Json = False
) -> None:
    """Send a sink's dead letters again. It exits 3 if any is refused once more.

    Example: streams dead-letters resend feed.toml --sink pricing
    """
    feed, mode = context.feed, context.mode
    database = context.database
    letters = [letter for letter, _ in chosen_letters(database, feed.name, sink, delta or ())]
    resend(database, feed, sink, letters, reason)
    alone = replace(feed, sink=tuple(each for each in feed.sink if each.name == sink))
    outcomes = catch_up_sinks([alone], mode, stop_on_signal(), now_text())
    if any(outcomes.values()):
        exit_with_worst(outcomes.values())
    dead = {letter[:5] for letter in dead_letters.listed(database, feed.name, sink)}
    left = sum(letter[:5] in dead for letter in letters)
    sent = len(letters) - left
    if json:
        print_json([{"feed": feed.name, "sink": sink, "delivered": sent, "refused": left}])
    else:
        say((feed.name, "bold"), f": {sink}: {sent:,} delivered, {left:,} refused again")
    exit_with_worst([LOOK if left else DONE])


def dead_letters_drop_command(
    context: FeedFile,
    group: GroupName,
    delta: DeltaIds = None,
    reason: Why = "",
    json: Json = False,
) -> None:
    """Give up a sink's or a group's dead letters. Their deltas stay in the ledger.

    Example: streams dead-letters drop feed.toml --sink pricing --reason "entered by hand"
    """
    name = context.name
    letters = [letter for letter, _ in chosen_letters(context.database, name, group, delta or ())]
    drop(context.database, name, group, letters, reason)
    if json:
        return print_json([{"feed": name, "group": group, "dropped": len(letters)}])
    say((name, "bold"), f": {group}: {len(letters):,} dropped")


def replay_command(
    context: FeedOrName,
    group: GroupName,
    since: Annotated[
        str, typer.Option("--from", metavar="start|TIME", help="Such as start, 2026-03-01 or 2h.")
    ],
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Move a sink, or a stopped subscriber, back, so that it receives those deltas again.

    Example: streams replay feed.toml --group pricing --from 2h
    """
    feed = context.feed
    name, time = feed.name, None if since == "start" else typed_time(since)
    moves = replay(feed, group, time, context.mode, dry_run=dry_run)
    count = sum(move.from_seq - move.to_seq for move in moves)
    if json:
        what = {"feed": name, "group": group, "dry_run": dry_run}
        return print_json([what | {"deltas": count, "partitions": moves}])
    say((name, "bold"), f": {group} {'would' if dry_run else 'will'} get {count:,} deltas again")


def relay_command(
    context: FeedFile,
    format: Annotated[
        Literal["debezium", "confluent-avro"], typer.Option("--format", help="Of the messages.")
    ],
    topic: Annotated[str, typer.Option("--topic", help="Where to; it is created if missing.")],
    with_schema: Annotated[
        bool,
        typer.Option("--with-schema", help="Add Connect's schema, from the feed's JSON Schema."),
    ] = False,
    group: Annotated[
        str | None, typer.Option("--group", help="Its name as a sink; by default, TOPIC.relay.")
    ] = None,
    epoch: Annotated[
        int | None,
        typer.Option("--epoch", help="Refuse to start if the feed began afresh after it."),
    ] = None,
    no_follow: NoFollow = False,
) -> None:
    """Run a Kafka sink that the feed file does not declare, in another tool's format.

    confluent-avro needs STREAMS_REGISTRY_URL.

    Example: streams relay feed.toml --format debezium --topic inventory-changes
    """
    feed, mode = context.feed, context.mode
    try:
        settings = KafkaSettings(
            name=group or f"{topic}.relay", topic=topic, format=format, with_schema=with_schema
        )
    except ValueError as error:
        raise SettingsError(f"--group or --with-schema: {error}") from None
    runner = SinkRunner(feed, settings, mode, stop_on_signal(), now_text())
    runner.make_sink()
    relay_as_sink(feed, settings, mode, epoch)
    with suppress(Expired):
        return runner.catch_up() if no_follow else runner.run()
