"""Compare the source, the ledger and the state, changing nothing. Exits 3 if they differ.

Example: streams reconcile feed.toml
"""

from itertools import chain, islice
from typing import Annotated

import typer

from streams.admin.reconcile import DISCREPANCIES, reconcile
from streams.cli.exits import DONE, LOOK, stop_on_signal
from streams.cli.options import FeedFile, Json
from streams.cli.output import key_label, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode

_SHOWN_MAX = 100


def command(
    feed: FeedFile,
    documents: Annotated[
        bool, typer.Option("--documents", help="Fetch the documents again, and compare hashes.")
    ] = False,
    json: Json = False,
) -> None:
    mode = choose_mode()
    found = reconcile(load_feed(feed), mode, stop_on_signal(), documents=documents)
    summary = found.summary()
    status = DONE if summary["ok"] else LOOK
    if json:
        print_json(chain(found, [summary]))
        raise typer.Exit(status)
    listed = iter(sorted(found, key=lambda item: item.kind not in DISCREPANCIES))
    for item in islice(listed, _SHOWN_MAX):
        style = "red" if item.kind in DISCREPANCIES else "dim"
        say((f"{item.kind:15}", style), key_label(item.scope, item.key), f"  {item.detail}")
    if more := sum(1 for _ in listed):
        say(f"and {more:,} more: --json lists them all")
    name, ok, rows = (summary.pop(field) for field in ("feed", "ok", "rows"))
    counts = "".join(f", {count:,} {kind}" for kind, count in summary.items() if count)
    verdict = ("no discrepancy", "green") if ok else ("discrepancies", "red")
    say((name, "bold"), ": ", verdict, f": {rows:,} rows read{counts}")
    raise typer.Exit(status)
