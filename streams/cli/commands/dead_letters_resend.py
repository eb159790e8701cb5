"""Send a sink's dead letters again. It exits 3 if any is refused once more.

Example: streams dead-letters resend feed.toml --sink pricing
"""

from datetime import UTC, datetime

from msgspec.structs import replace

from streams.admin.subscribers import chosen_letters, resend
from streams.cli.exits import DONE, LOOK, exit_with_worst, stop_on_signal
from streams.cli.options import FeedFile, Json, Why
from streams.cli.output import print_json, say
from streams.cli.stages import catch_up_sinks
from streams.cli.subscriber_options import DeltaIds, GroupName
from streams.core.rows.instants import time_text
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.tables import dead_letters


def command(
    feed: FeedFile, sink: GroupName, delta: DeltaIds = None, reason: Why = "", json: Json = False
) -> None:
    loaded, mode = load_feed(feed), choose_mode()
    with mode.open_database() as database:
        letters = [x for x, _ in chosen_letters(database, loaded.name, sink, delta or ())]
        resend(database, loaded, sink, letters, reason)
        alone = replace(loaded, sink=tuple(each for each in loaded.sink if each.name == sink))
        outcomes = catch_up_sinks([alone], mode, stop_on_signal(), time_text(datetime.now(UTC)))
        if any(outcomes.values()):
            exit_with_worst(outcomes.values())
        dead = {letter[:5] for letter in dead_letters.listed(database, loaded.name, sink)}
    left = sum(letter[:5] in dead for letter in letters)
    sent = len(letters) - left
    if json:
        print_json([{"feed": loaded.name, "sink": sink, "delivered": sent, "refused": left}])
    else:
        say((loaded.name, "bold"), f": {sink}: {sent:,} delivered, {left:,} refused again")
    exit_with_worst([LOOK if left else DONE])
