"""Every command, in the order of `streams --help`."""

from typing import Annotated

import typer

from streams.cli import epochs, holds, ledger, quarantine, scopes, stages, tail


def _group(purpose: str) -> typer.Typer:
    return typer.Typer(
        help=purpose, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"streams {version('snapshot-streams')}")
        raise typer.Exit


app = _group("Change data capture for sources that have no change log.")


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


app.command("run")(stages.run)
app.command("poll")(stages.poll)
app.command("diff")(stages.diff)
app.command("tail")(tail.tail)

ledger_app = _group("Write, check and read the audit ledger.")
ledger_app.command("write")(stages.write_ledger)
ledger_app.command("verify")(ledger.verify)
ledger_app.command("migrate")(ledger.migrate)
app.add_typer(ledger_app, name="ledger")

hold_app = _group("Keep a key's changes from every subscriber.")
hold_app.command("add")(holds.add)
hold_app.command("release")(holds.release)
hold_app.command("list")(holds.show)
app.add_typer(hold_app, name="hold")

quarantine_app = _group("See the rows that were set aside.")
quarantine_app.command("list")(quarantine.show)
app.add_typer(quarantine_app, name="quarantine")

scope_app = _group("See a feed's scopes, and retire one.")
scope_app.command("list")(scopes.show)
scope_app.command("remove")(scopes.remove)
app.add_typer(scope_app, name="scope")

epoch_app = _group("Move a feed to a new key or partition count.")
epoch_app.command("list")(epochs.show)
epoch_app.command("new")(epochs.new)
app.add_typer(epoch_app, name="epoch")
