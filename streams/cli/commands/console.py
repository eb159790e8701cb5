"""Serve the console: pages that show what changed, and an HTTP API.

Example: streams console feed.toml --port 8470
"""

from typing import Annotated

import typer

from streams.cli.exits import stop_on_signal
from streams.cli.options import LOOPBACK, FeedFiles
from streams.cli.output import say
from streams.feed.folder import FeedFolder
from streams.modes import choose_mode
from streams.monitor.watcher import require_a_feed


def command(
    feeds: FeedFiles,
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 is any free one.")
    ] = 8470,
    host: Annotated[
        str,
        typer.Option(
            "--host", metavar="ADDRESS", help="Any but loopback needs STREAMS_CONSOLE_TOKENS."
        ),
    ] = LOOPBACK,
) -> None:
    from streams.web.server import serving

    folder, mode, stop = FeedFolder(feeds), choose_mode(), stop_on_signal()
    require_a_feed(folder, mode)
    with serving(folder, mode, host, port) as address:
        say("The console is at ", (address, "bold"))
        stop.wait()
