"""Show each key's net change between two times. A row that changed back is left out.

Example: streams changes feed.toml --since 2026-03-01 --until 2026-04-01 --format csv
"""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import typer

from streams.cli.options import EpochNumber, FeedFile, Json, OnlyFields, OnlyOps, OnlyScope
from streams.cli.output import brief, print_csv, print_json, say
from streams.cli.views import print_change
from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.rows.policy import CompiledPolicy
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.net_changes import NetChange, net_changes, table
from streams.queries.page import typed_time
from streams.store.ledger import epochs


class Format(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


def command(
    feed: FeedFile,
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
    scope: OnlyScope = None,
    format: Annotated[
        Format, typer.Option("--format", help="CSV has a line for each field.")
    ] = Format.text,
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    only = DeltaFilter(
        since=typed_time(since, just_after=True),
        until=None if until is None else typed_time(until),
        ops=tuple(one.value for one in op or ()),
        fields=tuple(field or ()),
        scope=scope,
    )
    if until is not None and typed_time(since) > typed_time(until):
        raise SettingsError("--since is later than --until")
    with choose_mode().open_database() as database:
        chosen = epochs.required(database, loaded.name, epoch)
        found = net_changes(database, chosen, CompiledPolicy(loaded.policy), only)
        if json or format is Format.json:
            print_json(change.as_json() for change in found)
        elif format is Format.csv:
            print_csv(table(chosen, found, scoped=loaded.scopes is not None))
        else:
            _print(loaded.name, found)


def _print(feed: str, found: Iterator[NetChange]) -> None:
    counts = Counter(new=0, changed=0, deleted=0)
    for change in found:
        counts[change.op] += 1
        steps = f", in {change.deltas} steps" if change.deltas > 1 else ""
        print_change(change, brief(change.last_at) + steps)
    say((feed, "bold"), ": ", ", ".join(f"{count:,} {op}" for op, count in counts.items()))
