"""The command that compares two files."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Annotated, Any

import msgspec
import typer

from streams.admin.compare import Comparison, Difference
from streams.cli.exits import DONE, LOOK
from streams.cli.options import Json
from streams.cli.output import key_label, print_json, say
from streams.cli.views import STYLES, count_parts, print_rows
from streams.core.errors import SettingsError
from streams.core.protocol.storm import NEARLY_ALL
from streams.core.protocol.summary import Summary
from streams.core.rows.policy import Policy

_SHOWN_MAX = 100


def _fields(purpose: str) -> Any:
    return typer.Option(metavar="FIELD", help=f"{purpose} Repeatable.")


def compare_command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier file.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The later file.")],
    key: Annotated[list[str] | None, _fields("A key field, instead of the ones it finds.")] = None,
    ignore: Annotated[list[str] | None, _fields("A field whose changes mean nothing.")] = None,
    only: Annotated[list[str] | None, _fields("Compare no other field than this.")] = None,
    rows_at: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the rows are in JSON or XML.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The charset, if not UTF-8.")] = None,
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
    if ignore and only:
        raise SettingsError("give --ignore or --only, not both")
    policy = Policy(ignore=tuple(ignore or ()), only=tuple(only or ()))
    given = {"rows_at": rows_at, "sheet": sheet, "encoding": encoding, "skip_lines": skip_lines}
    settings = {name: value for name, value in given.items() if value is not None}
    fields, found = tuple(dict.fromkeys(key or ())), Counter[str]()
    comparison = Comparison([old, new], fields, policy, settings, allow_deletes=allow_deletes)
    with closing(comparison):
        differences = _counted(comparison.differences(), found)
        if json:
            print_json(map(_as_object, differences))
        else:
            _print_differences(differences, every_row)
        summary = comparison.summary(found)
    if json:
        counts = {name: value for name, value in summary.as_json().items() if name != "feed"}
        print_json([counts | {"key_fields": comparison.key}])
    else:
        _print_summary(comparison, summary)
    raise typer.Exit(LOOK if summary.needs_attention or summary.reasons else DONE)


def _counted(differences: Iterable[Difference], found: Counter[str]) -> Iterator[Difference]:
    for difference in differences:
        found[difference.op] += 1
        yield difference


def _as_object(difference: Difference) -> dict[str, Any]:
    before, after = (row and msgspec.Raw(row) for row in (difference.before, difference.after))
    return difference._asdict() | {"before": before, "after": after}


def _print_differences(differences: Iterable[Difference], every_row: bool) -> None:
    count = 0
    for count, (op, key, before, after, fields) in enumerate(differences, 1):
        if every_row or count <= _SHOWN_MAX:
            say((f"{op:8}", STYLES[op]), (key_label("", key), "bold"))
            print_rows(
                before.decode() if before else None, after.decode() if after else None, fields
            )
    if count > _SHOWN_MAX and not every_row:
        say((f"and {count - _SHOWN_MAX:,} more: --all or --json shows them", "dim"))


def _print_summary(comparison: Comparison, summary: Summary) -> None:
    counts = summary.counts
    say(*count_parts(summary), (f" (by {', '.join(comparison.key)})", "dim"))
    for reason in summary.reasons:
        say("  ", (reason, "yellow"))
    if summary.deletes_withheld:
        say(("  deletes withheld", "bold yellow"), ": --allow-deletes shows them")
    matched = counts.changed + counts.unchanged
    noisy = [name for name, rows in comparison.fields.items() if 2 < rows >= NEARLY_ALL * matched]
    if noisy:
        flags = " ".join(f"--ignore {shlex.quote(name)}" for name in noisy)
        say(("  changed in nearly every row; if that is noise, add ", "dim"), (flags, "cyan"))
