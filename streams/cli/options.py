"""The arguments and flags that several commands take."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

_HOME = ".streams"


def find_home(given: Any) -> Any:
    """Use the `.streams` beside the feed files, if none is named and there is none here."""
    if os.environ.get("STREAMS_HOME", "").strip() or os.path.exists(f"{_HOME}/streams.db"):
        return given
    paths = map(Path, given if isinstance(given, list | tuple) else [given] if given else [])
    homes = {
        os.path.abspath((path if os.path.isdir(path) else path.parent) / _HOME) for path in paths
    }
    if len(homes) == 1 and os.path.exists(f"{(home := homes.pop())}/streams.db"):
        os.environ["STREAMS_HOME"] = home
    return given


FeedFiles = Annotated[
    list[Path],
    typer.Argument(metavar="FEED...", help="Feed files, or folders of them.", callback=find_home),
]
LeaveCluster = Annotated[
    str | None,
    typer.Option(
        "--leave-cluster",
        metavar="ID",
        help="Go on with another Kafka cluster, and end the feed on the one with this id.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
AlwaysJson = Annotated[bool, typer.Option("--json", help="The output is JSON even without it.")]
MetricsPort = Annotated[
    int | None,
    typer.Option(
        "--metrics-port",
        min=0,
        max=65535,
        metavar="PORT",
        help="Serve /metrics, /live and /ready on this port.",
    ),
]
MetricsHost = Annotated[
    str, typer.Option("--metrics-host", metavar="ADDRESS", help="Where that port listens.")
]
LOOPBACK = "127.0.0.1"
EpochNumber = Annotated[
    int | None, typer.Option("--epoch", help="An earlier epoch, instead of the latest.")
]
KeyParts = Annotated[
    list[str],
    typer.Argument(metavar="KEY...", help="Each key field's value, in order, or as name=value."),
]
Scope = Annotated[str, typer.Option("--scope", help="The key's scope, if the feed has scopes.")]
OnlyScope = Annotated[str | None, typer.Option("--scope", help="Only this scope.")]
OnlyFields = Annotated[
    list[str] | None,
    typer.Option("--field", help="Of changed rows, only those where it changed. May be repeated."),
]
OnlyWhen = Annotated[
    str | None,
    typer.Option("--when", metavar="CEL", help="Only where this holds, as in 'after.rate > 100'."),
]
OneEpoch = Annotated[int | None, typer.Option("--epoch", help="Only this epoch, instead of all.")]
Interval = Annotated[
    float,
    typer.Option("--interval", min=0.1, max=3600, metavar="SECONDS", help="Between two looks."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, and change nothing.")]
NoFollow = Annotated[
    bool, typer.Option("--no-follow", help="Exit at the end, instead of waiting for more.")
]
Why = Annotated[
    str, typer.Option("--reason", metavar="TEXT", help="Why; it is recorded, with who and when.")
]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="The columns of a table without a header.")
]
RowsAt = Annotated[
    str | None, typer.Option(metavar="PATH", help="Where the rows are in JSON or XML.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Encoding = Annotated[str | None, typer.Option(help="The charset, if not UTF-8.")]


def source_settings(columns: str | None, **others: str | None) -> dict[str, Any]:
    """Turn the flags that say how a file is read into settings for [source]."""
    settings: dict[str, Any] = {name: text for name, text in others.items() if text is not None}
    return settings | ({"columns": list(map(str.strip, columns.split(",")))} if columns else {})


def file_option(flag: str, purpose: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=purpose)


class Op(StrEnum):
    new = "new"
    changed = "changed"
    deleted = "deleted"


OnlyOps = Annotated[list[Op] | None, typer.Option("--op", help="Only this op. May be repeated.")]
