"""How a group of commands is made."""

import typer


def group(purpose: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=purpose, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
