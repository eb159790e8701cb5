"""Write a feed file for an address or a file.

It reads the source twice, or two exports, to find the rows, a stable key, and the noise.

Example: streams init monday.csv tuesday.csv
"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from streams.admin.drafting.draft import InitOptions, draft
from streams.cli.exits import DONE, LOOK
from streams.cli.output import say
from streams.core.errors import SettingsError


def command(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS_OR_FILE", help="CSV, JSON, XML, xlsx or Parquet.")
    ],
    later: Annotated[
        str | None,
        typer.Argument(metavar="[LATER]", help="A later export, which the feed will read."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FEED", help="The file to write.")
    ] = Path("feed.toml"),
    name: Annotated[str | None, typer.Option(help="The feed's name.")] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="A key field, if you know. Repeatable."),
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="An HTTP header. Repeatable.")
    ] = None,
    body: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object to post, such as a GraphQL query.")
    ] = None,
    rows_at: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the rows are in JSON or XML.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook.")] = None,
    member: Annotated[str | None, typer.Option(help="The file in a zip archive.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The charset, if not UTF-8.")] = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0, max=86_400, metavar="SECONDS", help="Between the reads: 2 for an address."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    if output.exists() and not (force and output.suffix == ".toml"):
        advice = ", or pass --force" if output.suffix == ".toml" else ""
        raise SettingsError(f"{output} exists: name another file with --output{advice}")
    given = {"rows_at": rows_at, "sheet": sheet, "member": member, "encoding": encoding}
    options = InitOptions(
        output=output,
        name=name or (output.stem if output.stem != "feed" and output.stem.isalnum() else None),
        key=tuple(dict.fromkeys(key or ())),
        headers=header or [],
        body=body,
        settings={setting: value for setting, value in given.items() if value},
        wait=wait,
    )
    made = draft([address, later] if later else [address], options)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(made.text, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{output}: cannot write the feed file: {error.strerror}") from None
    say("wrote ", (str(output), "bold"), f" from {made.rows}")
    proposal = made.proposal
    for label, names in [("key", proposal.key), *proposal.policy.items()]:
        say((f"  {label:11}", "dim"), ", ".join(names))
    if proposal.suspects:
        say((f"  {'noise?':11}", "dim"), ", ".join(proposal.suspects))
    for note in made.notes:
        say(("  note: ", "yellow"), note)
    for variable, meaning in made.variables.items():
        say(("  set ", "yellow"), (variable, "bold"), f" to {meaning}: it is not in the file")
    say(("next: ", "dim"), (f"streams run {shlex.quote(str(output))} --once", "cyan"))
    raise typer.Exit(LOOK if made.needs_editing else DONE)
