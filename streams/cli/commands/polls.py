"""List past polls, the latest first.

Example: streams polls feed.toml --limit 5
"""

from functools import partial
from itertools import islice
from typing import Annotated, Any

import msgspec
import typer

from streams.cli.options import EpochNumber, FeedFile, Json, OnlyScope
from streams.cli.output import brief, print_json, say
from streams.core.health import moment
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.queries.page import ITEMS_MAX, every_item
from streams.queries.polls import Poll, polls
from streams.store.ledger import epochs

_TEXT = ("began", "scope", "outcome")


def command(
    feed: FeedFile,
    scope: OnlyScope = None,
    limit: Annotated[int, typer.Option("--limit", min=1, help="How many polls.")] = 50,
    epoch: EpochNumber = None,
    json: Json = False,
) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        chosen = epochs.required(database, loaded.name, epoch)
        pages = partial(polls, database, chosen, scope=scope, limit=min(limit, ITEMS_MAX))
        found = islice(every_item(lambda cursor: pages(cursor=cursor)), limit)
        if json:
            return print_json(map(_flat, found))
        listed = list(found)
    if not listed:
        return say(f"{loaded.name}: no poll is in the ledger")
    _print(listed)


def _print(listed: list[Poll]) -> None:
    """A table without its empty columns, and each reason on a line of its own."""
    rows = list(map(_cells, listed))
    widths = {
        name: max(len(name), *(len(row[name]) for row in rows))
        for name in rows[0]
        if any(row[name] for row in rows)
    }

    def aligned(cells: dict[str, str]) -> str:
        return "  ".join(
            format(cells[n], f"{'<' if n in _TEXT else '>'}{widths[n]}") for n in widths
        )

    say((aligned({name: name for name in widths}), "bold"))
    for poll, row in zip(listed, rows, strict=True):
        say(aligned(row))
        if poll.reason:
            say("  ", (poll.reason, "yellow"))


def _flat(poll: Poll) -> dict[str, Any]:
    """With the counts beside `rows`, as `run --once --json` prints them."""
    fields = msgspec.structs.asdict(poll)
    del fields["counts"]
    return fields | msgspec.structs.asdict(poll.counts)


def _cells(poll: Poll) -> dict[str, str]:
    counts, began = poll.counts, poll.backfilled_at or poll.polled_at
    return {
        "began": brief(poll.polled_at),
        "scope": poll.scope,
        "outcome": poll.outcome.replace("_", " ") + ("" if poll.whole else " (so far)"),
        "took": f"{max(moment(poll.finished_at) - moment(began), 0):,.1f}s",
        "rows": f"{poll.rows:,}",
        **{name: f"{getattr(counts, name):,}" for name in ("new", "changed", "deleted")},
        "withheld": f"{counts.missing:,}" if counts.missing else "",
        "quarantined": f"{counts.quarantined:,}" if counts.quarantined else "",
    }
