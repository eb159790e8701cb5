"""The commands that read a feed's deltas and rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
from msgspec.structs import replace

from streams.cli.context import FeedOrName, for_each_feed
from streams.cli.exits import stop_on_signal
from streams.cli.options import (
    EpochNumber,
    Json,
    NoFollow,
    OnlyFields,
    OnlyOps,
    OnlyScope,
    OnlyWhen,
)
from streams.cli.output import brief, print_change, print_csv, print_delta, print_json, say
from streams.core.errors import SettingsError
from streams.core.protocol.records import delta_object
from streams.core.rows.policy import CompiledPolicy
from streams.delivery.subscribers.subscription import tail
from streams.queries.export import Export
from streams.queries.net_changes import NetChange, net_changes, table
from streams.queries.page import as_stored, some_parts, typed_filter, typed_time
from streams.service.deadline import now_text
from streams.service.log import log


def tail_command(
    context: FeedOrName,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Begin with the first delta, not the next.")
    ] = False,
    since: Annotated[
        str | None,
        typer.Option("--since", metavar="TIME", help="Begin at a time, such as 2026-03-01 or 2h."),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option("--until", metavar="TIME", help="End at a time; exit if it is past."),
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option("--key", help="Only this key: one --key for each field, or some name=value."),
    ] = None,
    op: OnlyOps = None,
    field: OnlyFields = None,
    when: OnlyWhen = None,
    scope: OnlyScope = None,
    group: Annotated[
        str | None,
        typer.Option("--group", help="Keep a position under this name, and go on from it."),
    ] = None,
    epoch: EpochNumber = None,
    no_follow: NoFollow = False,
    json: Json = False,
) -> None:
    """Print the deltas, each once.

    Example: streams tail feed.toml --from-start --no-follow
    """
    if since is not None and from_start:
        raise SettingsError("pass --since or --from-start, not both")
    if group is not None and until is not None:
        raise SettingsError("a group would lose the deltas after --until: pass only one of them")
    only = typed_filter(since, until, ops=op, fields=field, when=when, scope=scope)
    is_past = only.until is not None and only.until <= now_text()
    wanted = cache(lambda fields: as_stored(context.feed, some_parts(fields, key or [])))
    runs = tail(
        context.name,
        context.mode,
        stop_on_signal(),
        from_start=from_start or (is_past and since is None),
        since=only.since,
        epoch=epoch,
        follow=not (no_follow or is_past),
        group=group,
    )
    if group is not None:  # --since says only where a new group begins
        only = replace(only, since=None)
    with closing(runs):
        for run in runs:
            deltas = [
                delta
                for delta in only.passing(run)
                if not key or wanted(tuple(delta.key)).items() <= delta.key.items()
            ]
            if json:
                print_json(map(delta_object, deltas))
            else:
                for delta in deltas:
                    print_delta(delta)


@for_each_feed
def changes_command(
    context: FeedOrName,
    since: Annotated[
        str,
        typer.Option("--since", metavar="TIME", help="From the rows as of then: a date, or 2h."),
    ],
    until: Annotated[
        str | None,
        typer.Option("--until", metavar="TIME", help="To the rows as of then, instead of now."),
    ] = None,
    op: OnlyOps = None,
    field: OnlyFields = None,
    when: OnlyWhen = None,
    scope: OnlyScope = None,
    format: Annotated[
        Literal["text", "json", "csv"],
        typer.Option("--format", help="CSV has a line for each field."),
    ] = "text",
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    """Show each key's net change between two times. A row that changed back is left out.

    A date means the start of that day, in --until too: for all of March, end at April 1. The
    console's "Until" includes the day.

    Example: streams changes feed.toml --since 2026-03-01 --until 2026-04-01 --format csv
    """
    feed = context.feed
    only = typed_filter(
        since, until, after_since=True, ops=op, fields=field, when=when, scope=scope
    )
    if context.is_one_of_several and format == "csv":
        raise SettingsError("a CSV is of one feed: name that alone, or use --json")
    chosen = context.epoch(epoch)
    changes = net_changes(context.database, chosen, CompiledPolicy(feed.policy), only)
    if json or format == "json":
        print_json(change.as_json() for change in changes)
    elif format == "csv":
        print_csv(table(chosen, changes, scoped=feed.scopes is not None))
    else:
        _print_changes(feed.name, changes)


def _print_changes(feed: str, changes: Iterator[NetChange]) -> None:
    counts = Counter(new=0, changed=0, deleted=0)
    for change in changes:
        counts[change.op] += 1
        steps = f", in {change.deltas} steps" if change.deltas > 1 else ""
        print_change(change, brief(change.last_at) + steps)
    say((feed, "bold"), ": ", ", ".join(f"{count:,} {op}" for op, count in counts.items()))


def export_command(
    context: FeedOrName,
    as_of: Annotated[
        str | None,
        typer.Option("--as-of", metavar="TIME", help="After the polls that had begun by then."),
    ] = None,
    format: Annotated[
        Literal["jsonl", "csv"], typer.Option("--format", help="Of the rows.")
    ] = "jsonl",
    position: Annotated[
        Path | None,
        typer.Option("--position", metavar="FILE", help="Write the position to go on from here."),
    ] = None,
    epoch: EpochNumber = None,
) -> None:
    """Write the rows as they are, or were, and the position to subscribe from.

    Example: streams export feed.toml --format csv --position position.json > rows.csv
    """
    name = context.name
    time = None if as_of is None else typed_time(as_of, just_after=True)
    database = context.database
    export = Export(database, context.epoch(epoch), time)
    if format == "jsonl":
        print_json(map(msgspec.Raw, export.rows(database)))
    else:
        print_csv(export.table(database))
    try:
        if position:
            position.write_text(export.position.text + "\n", encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{position}: cannot write the position: {error.strerror}") from None
    log.info("export.finished", feed=name, rows=len(export), position=export.position.text)
