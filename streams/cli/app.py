"""Every command, in the order of `streams --help`."""

from typing import Annotated

import typer

from streams.cli import epochs, holds, operating, quarantine, reading, scopes
from streams.cli.groups import group


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"streams {version('snapshot-streams')}")
        raise typer.Exit


app = group("Change data capture for sources that have no change log.")


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


app.add_typer(operating.commands)
app.add_typer(reading.commands)

hold_app = group("Keep a key's changes from every subscriber.")
hold_app.command("add")(holds.add)
hold_app.command("release")(holds.release)
hold_app.command("list")(holds.show)
app.add_typer(hold_app, name="hold")

quarantine_app = group("See the rows that were set aside.")
quarantine_app.command("list")(quarantine.show)
app.add_typer(quarantine_app, name="quarantine")

scope_app = group("See a feed's scopes, and retire one.")
scope_app.command("list")(scopes.show)
scope_app.command("remove")(scopes.remove)
app.add_typer(scope_app, name="scope")

epoch_app = group("Move a feed to a new key or partition count.")
epoch_app.command("list")(epochs.show)
epoch_app.command("new")(epochs.new)
app.add_typer(epoch_app, name="epoch")
