"""The registry of commands. A file of them is imported only when one is used or listed."""

from inspect import cleandoc
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from streams.service.progress import progress

FILES = {
    "compare": ["compare"],
    "drafting": ["init", "check"],
    "stages": ["run", "poll", "diff", "sink", "ledger write"],
    "status": ["status", "monitor", "polls", "console"],
    "reading": ["tail", "changes", "export"],
    "rework": ["backfill", "reprocess", "reconcile"],
    "approvals": [
        *("deletes list", "deletes approve", "deletes withdraw"),
        *("breaker show", "breaker approve", "breaker withdraw", "feed columns", "feed rekey"),
    ],
    "feed": [
        *("feed pause", "feed resume", "feed poll", "feed move", "feed remove"),
        *("scope list", "scope remove", "epoch list", "epoch new"),
    ],
    "ledger": [
        *("ledger verify", "ledger history", "ledger head", "ledger export", "ledger events"),
        *("ledger prove", "ledger erase", "ledger watch", "ledger migrate"),
    ],
    "subscribers": [
        *("subscriber list", "subscriber skip", "subscriber remove", "replay", "relay"),
        *("dead-letters list", "dead-letters resend", "dead-letters drop"),
    ],
    "rows": ["hold add", "hold release", "hold list", "quarantine list", "quarantine dismiss"],
}
"""The commands in each file of commands/. `ledger verify` is `ledger_verify_command` there."""

HEADINGS = {
    "Start here": ["compare", "init", "check", "run", "status", "console"],
    "Read changes": ["tail", "changes", "export", "polls"],
    "Review what waits": ["deletes", "breaker", "quarantine", "dead-letters"],
    "Look after a feed": [
        "feed",
        "scope",
        "epoch",
        "subscriber",
        "replay",
        "backfill",
        "reprocess",
    ],
    "Audit": ["ledger", "reconcile", "hold"],
    "Run one service alone": ["poll", "diff", "sink", "relay", "monitor"],
}
"""What `streams --help` lists, in its order."""

GROUPS = {
    "deletes": "See the deletes that are withheld, and approve them.",
    "breaker": "See a poll that is held back, and approve it.",
    "feed": "See a feed's columns. Pause, resume, poll, move or remove it.",
    "ledger": "Write, check and read the audit ledger.",
    "subscriber": "See the groups and sinks, skip a delta, or remove one of them.",
    "dead-letters": "See the deltas that were passed over, and send them again.",
    "hold": "Keep a key's changes from every subscriber.",
    "quarantine": "See the rows that were set aside.",
    "scope": "See a feed's scopes, and remove one.",
    "epoch": "Move a feed to a new key or partition count.",
}
_ENDLESS = {
    *("run", "poll", "diff", "sink", "relay", "ledger write", "ledger watch"),
    *("status", "monitor", "console", "tail"),
}
"""The commands that may run until they are stopped. Each other one shows its progress."""
_FILE_OF = {command: file for file, commands in FILES.items() for command in commands}
_PLAIN: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False}


def _function(name: str) -> Any:
    function = name.replace(" ", "_").replace("-", "_")
    return resolve_name(f"streams.cli.commands.{_FILE_OF[name]}:{function}_command")


def _load(name: str) -> Any:
    if name in GROUPS:
        group = _LazyGroup(
            name=name, help=GROUPS[name], no_args_is_help=True, rich_markup_mode=None
        )
        group.prefix = f"{name} "
        return group
    single = typer.Typer(add_completion=False, **_PLAIN)
    function = _function(name)
    single.command(name.split()[-1])(
        function if name in _ENDLESS else progress.showing(name)(function)
    )
    return get_command(single)


def _summary(name: str) -> str:
    """The first line of a command's help."""
    return GROUPS.get(name) or cleandoc(_function(name).__doc__).partition("\n")[0]


class _LazyGroup(TyperGroup):
    prefix = ""

    def _sections(self) -> dict[str, list[str]]:
        if not self.prefix:
            return HEADINGS
        ours = (name for name in _FILE_OF if name.startswith(self.prefix))
        return {"Commands": [name.removeprefix(self.prefix) for name in ours]}

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in self._sections().values() for name in names]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in self.list_commands(ctx):
            return _load(self.prefix + cmd_name)
        # Typer takes its "did you mean" from these names.
        self.commands = dict.fromkeys(self.list_commands(ctx), self)
        return None

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for heading, names in self._sections().items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), _summary(self.prefix + name)) for name in names]
                )


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"streams {version('snapshot-streams')}")
        raise typer.Exit


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, **_PLAIN)


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Change data capture for sources that have no change log."""
