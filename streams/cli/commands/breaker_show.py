"""Show the mass changes that `[changes]` holds back: how many rows, in which fields, and why.

Example: streams breaker show feed.toml
"""

from itertools import islice

from msgspec.structs import replace

from streams.cli.approvals import say_nothing_waits, show_waiting
from streams.cli.options import FeedFile, Json, OnlyScope
from streams.cli.output import brief, key_label, print_json, say
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.store.ledger import epochs
from streams.store.tables import reviews

_FIELDS_SHOWN = 10
_EXAMPLES_SHOWN = 3


def command(feed: FeedFile, scope: OnlyScope = None, json: Json = False) -> None:
    loaded = load_feed(feed)
    with choose_mode().open_database() as database:
        waiting = show_waiting(database, epochs.required(database, loaded.name), "changes", scope)
    seen = reviews.joint_id(waiting)
    if json:
        return print_json(replace(review, id=seen) for review in waiting)
    if not waiting:
        return say_nothing_waits(loaded, "changes")
    for review in waiting:
        name = f"{loaded.name} {review.scope}".strip()
        say((f"{name}: the poll of {brief(review.polled_at)} is held back", "bold"))
        say("  ", (review.reason, "yellow"))
        for field, count in islice(review.fields.items(), _FIELDS_SHOWN):
            say(f"  {count:>11,} in {field}")
        keys = (key_label("", key) for key in review.examples[:_EXAMPLES_SHOWN])
        say(("  such as ", "dim"), "; ".join(keys))
    say("`streams check` shows old and new values. If the changes are noise, edit [policy].")
    say(f"If they are real, run `streams breaker approve` (their id is {seen})")
