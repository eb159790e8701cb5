"""The commands that serve subscribers: `export`, `replay` and `relay`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from streams.cli.exits import stop_on_signal
from streams.cli.options import EpochNumber, FeedFile, Json
from streams.cli.tail import NoFollow
from streams.core.errors import SettingsError

DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, and change nothing.")]


class RowFormat(StrEnum):
    jsonl = "jsonl"
    csv = "csv"


class RelayFormat(StrEnum):
    debezium = "debezium"
    confluent_avro = "confluent-avro"


def export(
    feed: FeedFile,
    as_of: Annotated[
        str | None,
        typer.Option("--as-of", metavar="TIME", help="After the polls that had begun by then."),
    ] = None,
    format: Annotated[RowFormat, typer.Option("--format", help="Of the rows.")] = RowFormat.jsonl,
    position: Annotated[
        Path | None,
        typer.Option("--position", metavar="FILE", help="Write the position to go on from here."),
    ] = None,
    epoch: EpochNumber = None,
) -> None:
    """Write the rows as they are, or were, and the position to subscribe from.

    Example: streams export feed.toml --format csv --position position.json > rows.csv
    """
    import csv

    import msgspec

    from streams.cli.json_lines import print_json
    from streams.cli.times import typed_time
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.ledger import epochs, open_database
    from streams.log import log, printable
    from streams.readers.export import Export

    name = load_feed(feed).name
    time = None if as_of is None else typed_time(as_of, just_after=True)
    with open_database(Connections.from_environment()) as database:
        found = Export(database, epochs.required(database, name, epoch), time)
        if format is RowFormat.jsonl:
            print_json(map(msgspec.Raw, found.rows()))
        else:
            shown = printable if sys.stdout.isatty() else str
            with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
                csv.writer(out).writerows(map(shown, cells) for cells in found.table())
    try:
        if position:
            position.write_text(found.position.text + "\n", encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{position}: cannot write the position: {error.strerror}") from None
    log.info("export.finished", feed=name, rows=len(found), position=found.position.text)


def replay(
    feed: FeedFile,
    group: Annotated[str, typer.Option("--group", help="The subscriber's group.")],
    since: Annotated[
        str, typer.Option("--from", metavar="start|TIME", help="Such as start, 2026-03-01 or 2h.")
    ],
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Move a stopped subscriber back, so that it receives those deltas again.

    Example: streams replay feed.toml --group pricing --from 2h
    """
    from streams.cli.json_lines import print_json
    from streams.cli.output import say
    from streams.cli.times import typed_time
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.readers.replay import replay

    name, time = load_feed(feed).name, None if since == "start" else typed_time(since)
    moves = replay(name, group, time, Connections.from_environment(), dry_run=dry_run)
    count = sum(move.from_seq - move.to_seq for move in moves)
    if json:
        what = {"feed": name, "group": group, "dry_run": dry_run}
        return print_json([what | {"deltas": count, "partitions": moves}])
    say((name, "bold"), f": {group} {'would' if dry_run else 'will'} get {count:,} deltas again")


def relay(
    feed: FeedFile,
    format: Annotated[RelayFormat, typer.Option("--format", help="Of the messages.")],
    topic: Annotated[str, typer.Option("--topic", help="Where to; it is created if missing.")],
    with_schema: Annotated[
        bool,
        typer.Option("--with-schema", help="Add Connect's schema, from the feed's JSON Schema."),
    ] = False,
    group: Annotated[
        str | None, typer.Option("--group", help="Its group; by default, TOPIC.relay.")
    ] = None,
    epoch: Annotated[
        int | None, typer.Option("--epoch", min=1, help="Go on into this new epoch.")
    ] = None,
    no_follow: NoFollow = False,
) -> None:
    """Republish the deltas in another tool's format, each once, in Kafka transactions.

    confluent-avro needs STREAMS_REGISTRY_URL.

    Example: streams relay feed.toml --format debezium --topic inventory-changes
    """
    from streams.connections import Connections
    from streams.feed import load_feed
    from streams.log import log
    from streams.readers.reader import Request
    from streams.readers.relay import Encoder, Relay, check_topic

    loaded = load_feed(feed)
    check_topic(topic)
    encode: Encoder
    if format is RelayFormat.debezium:
        from streams.readers.debezium import Debezium

        encode = Debezium(loaded, with_schema=with_schema)
    elif with_schema:
        raise SettingsError("--with-schema is for --format debezium")
    else:
        from streams.readers.registry import ConfluentAvro

        encode = ConfluentAvro(topic)
    request = Request(
        feed=loaded.name,
        connections=Connections.from_environment(),
        group=f"{topic}.relay" if group is None else group,
        epoch=epoch,
        follow=not no_follow,
        stop=stop_on_signal(),
    )
    running = Relay(loaded, request, topic, encode)
    running.run()
    log.info("relay.stopped", feed=loaded.name, topic=topic, deltas=running.count)
