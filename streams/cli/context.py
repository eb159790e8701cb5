"""The FEED argument, and the `FeedContext` that a command is given for it."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from streams.cli.exits import DONE, complain, exit_with_worst, of_feed
from streams.cli.options import find_home
from streams.cli.output import naming_feed
from streams.core.errors import StreamsError
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.modes.mode import Mode
from streams.runtime.context import FeedContext, is_name


def _argument(purpose: str, *, needs_file: bool) -> Any:
    def close_at_exit(ctx: typer.Context, context: FeedContext) -> FeedContext:
        find_home(context.given)
        ctx.call_on_close(context.close)
        return context

    def feed(given: str) -> FeedContext:
        return FeedContext(given, needs_file=needs_file)

    return typer.Argument(metavar="FEED", help=purpose, parser=feed, callback=close_at_exit)


def _arguments(purpose: str) -> Any:
    return typer.Argument(metavar="FEED...", help=purpose, callback=find_home)


FeedFile = Annotated[FeedContext, _argument("A feed file.", needs_file=True)]
FeedOrName = Annotated[FeedContext, _argument("A feed file, or a feed's name.", needs_file=False)]
FeedsOrNames = Annotated[list[str], _arguments("Feed files, folders of them, or feeds' names.")]
_FeedFiles = Annotated[list[str], _arguments("Feed files, or folders of them.")]


def open_folder(given: list[str], mode: Mode, *, needs_file: bool = False) -> FeedFolder:
    """Gather the feeds in some files and folders, and those that are given by name."""
    named = []
    for name in filter(is_name, given):
        with FeedContext(name, mode, needs_file=needs_file) as context:
            named.append(context.feed)
    return FeedFolder([Path(path) for path in given if not is_name(path)], named)


def for_each_feed(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command for one `context` take several feeds, or folders, and run it for each.

    One feed's failure does not stop the others. The exit status is the worst of them.
    """
    signature = inspect.signature(command)
    first, *others = signature.parameters.values()
    needs_file = first.annotation is FeedFile

    @wraps(command)
    def run(context: list[str] | None, **options: Any) -> None:
        if not context:
            return command(None, **options)
        mode = choose_mode()
        if len(context) == 1 and (is_name(context[0]) or not Path(context[0]).is_dir()):
            with FeedContext(context[0], mode, needs_file=needs_file) as only:
                return command(only, **options)
        folder = open_folder(context, mode, needs_file=needs_file)
        statuses = [complain(file.error) for file in folder.broken]
        for feed in folder.feeds.values():
            with FeedContext(feed, mode) as one, naming_feed(feed.name):
                statuses.append(_status(partial(command, one, **options), feed.name))
        exit_with_worst(statuses)

    several = first.replace(annotation=_FeedFiles if needs_file else FeedsOrNames)
    run.__annotations__ = command.__annotations__ | {first.name: several.annotation}
    vars(run)["__signature__"] = signature.replace(parameters=[several, *others])
    return run


def _status(command: Callable[[], None], feed: str) -> int:
    try:
        command()
    except typer.Exit as ending:
        return ending.exit_code
    except StreamsError as error:
        return complain(of_feed(feed, error))
    return DONE
