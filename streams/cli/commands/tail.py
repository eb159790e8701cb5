"""Print the deltas, each once.

Example: streams tail feed.toml --from-start --no-follow
"""

from contextlib import closing
from datetime import UTC, datetime
from functools import cache
from typing import Annotated

import typer
from msgspec.structs import replace

from streams.cli.exits import stop_on_signal
from streams.cli.options import (
    EpochNumber,
    FeedFile,
    Json,
    NoFollow,
    OnlyFields,
    OnlyOps,
    OnlyScope,
)
from streams.cli.output import print_json
from streams.cli.views import print_delta
from streams.core.errors import SettingsError
from streams.core.protocol.delta_filter import DeltaFilter
from streams.core.protocol.records import delta_object
from streams.core.rows.instants import time_text
from streams.delivery.subscribers.start import tail
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import as_stored, some_parts, typed_time


def command(
    feed: FeedFile,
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
    scope: OnlyScope = None,
    group: Annotated[
        str | None,
        typer.Option("--group", help="Keep a position under this name, and go on from it."),
    ] = None,
    epoch: EpochNumber = None,
    no_follow: NoFollow = False,
    json: Json = False,
) -> None:
    if since is not None and from_start:
        raise SettingsError("pass --since or --from-start, not both")
    if group is not None and until is not None:
        raise SettingsError("a group would lose the deltas after --until: pass only one of them")
    loaded = load_feed(feed)
    only = DeltaFilter(
        since=None if since is None else typed_time(since),
        until=None if until is None else typed_time(until),
        ops=tuple(one.value for one in op or ()),
        fields=tuple(field or ()),
        scope=scope,
    )
    if only.since and only.until and only.since > only.until:
        raise SettingsError("--since is later than --until")
    is_past = only.until is not None and only.until <= time_text(datetime.now(UTC))
    wanted = cache(lambda fields: as_stored(loaded, some_parts(fields, key or [])))
    runs = tail(
        loaded.name,
        choose_mode(),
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
                for delta in run
                if only.passes(delta)
                if not key or wanted(tuple(delta.key)).items() <= delta.key.items()
            ]
            if json:
                print_json(map(delta_object, deltas))
            else:
                for delta in deltas:
                    print_delta(delta)
