"""Start afresh under the feed file's key and partition count. Stop the stages first.

The topics are deleted and created again, and every row comes again as new. The old history
stays in the ledger.

Example: streams epoch new feed.toml
"""

from typing import Annotated

import typer

from streams.admin.feed_life import begin_epoch
from streams.cli.options import FeedFile, LeaveCluster
from streams.cli.output import say
from streams.feed.file import load_feed
from streams.modes import choose_mode


def command(
    feed: FeedFile,
    force: Annotated[
        bool, typer.Option("--force", help="Go on although the topics hold unhandled messages.")
    ] = False,
    leave_cluster: LeaveCluster = None,
) -> None:
    epoch = begin_epoch(load_feed(feed), choose_mode(), force=force, leave_cluster=leave_cluster)
    say(f"{epoch.feed}: epoch {epoch.number} has begun; its first poll gives every row as new")
