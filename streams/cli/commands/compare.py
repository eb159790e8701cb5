"""The command that compares two files."""

import shlex
from itertools import islice
from typing import Annotated, Any

import typer

from streams.admin.compare import Comparison, named_policy
from streams.cli.exits import DONE, LOOK
from streams.cli.options import Columns, Encoding, Json, RowsAt, Sheet, source_settings
from streams.cli.output import STYLES, count_parts, print_json, print_rows, say
from streams.core.protocol.records import DeltaRecord, delta_object
from streams.core.protocol.storm import NEARLY_ALL
from streams.core.protocol.summary import Summary
from streams.core.rows.keys import key_label

_SHOWN_MAX = 100


def _fields(purpose: str) -> Any:
    return typer.Option(metavar="FIELD", help=f"{purpose} Repeatable.")


def compare_command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier file.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The later file.")],
    key: Annotated[list[str] | None, _fields("A key field, instead of the ones it finds.")] = None,
    ignore: Annotated[list[str] | None, _fields("A field whose changes mean nothing.")] = None,
    only: Annotated[list[str] | None, _fields("Compare no other field than this.")] = None,
    numbers: Annotated[list[str] | None, _fields("Compare this text as a number.")] = None,
    timestamps: Annotated[list[str] | None, _fields("Compare this text as a time.")] = None,
    columns: Columns = None,
    rows_at: RowsAt = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    skip_lines: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="The lines of a table that are no rows.")
    ] = None,
    allow_deletes: Annotated[
        bool, typer.Option("--allow-deletes", help="Show deleted rows though NEW looks damaged.")
    ] = False,
    every_row: Annotated[
        bool, typer.Option("--all", help=f"Show every row, not the first {_SHOWN_MAX}.")
    ] = False,
    json: Json = False,
) -> None:
    """Show what differs between two files.

    It needs no feed file, and stores nothing. The files may be in different formats.

    Example: streams compare monday.csv tuesday.csv
    """
    policy = named_policy(ignore, only, numbers, timestamps)
    settings = source_settings(
        columns, rows_at=rows_at, sheet=sheet, encoding=encoding, skip_lines=skip_lines
    )
    fields = tuple(dict.fromkeys(key or ()))
    comparison = Comparison([old, new], fields, policy, settings, allow_deletes=allow_deletes)
    summary = comparison.summary
    if json:
        print_json(map(_as_object, comparison.differences()))
        counts = {name: value for name, value in summary.as_json().items() if name != "feed"}
        print_json([counts | {"key_fields": comparison.key, "notes": comparison.notes}])
    else:
        for delta in islice(comparison.differences(), None if every_row else _SHOWN_MAX):
            say((f"{delta.op:8}", STYLES[delta.op]), (key_label("", delta.key), "bold"))
            print_rows(delta.before, delta.after, delta.changed_fields)
        if summary.deltas > _SHOWN_MAX and not every_row:
            say((f"and {summary.deltas - _SHOWN_MAX:,} more: --all or --json shows them", "dim"))
        _print_summary(comparison, summary)
    raise typer.Exit(LOOK if summary.needs_attention or summary.reasons else DONE)


def _as_object(delta: DeltaRecord) -> dict[str, Any]:
    fields = delta_object(delta)
    return {name: fields[name] for name in ("op", "key", "before", "after", "changed_fields")}


def _print_summary(comparison: Comparison, summary: Summary) -> None:
    counts = summary.counts
    say(*count_parts(summary), (f" (by {', '.join(comparison.key)})", "dim"))
    for reason in summary.reasons + comparison.notes:
        say("  ", (reason, "yellow"))
    if summary.deletes_withheld:
        say(("  deletes withheld", "bold yellow"), ": --allow-deletes shows them")
    matched = counts.changed + counts.unchanged
    noisy = [name for name, rows in comparison.fields.items() if 2 < rows >= NEARLY_ALL * matched]
    if noisy:
        flags = " ".join(f"--ignore {shlex.quote(name)}" for name in noisy)
        say(("  changed in nearly every row; if that is noise, add ", "dim"), (flags, "cyan"))
