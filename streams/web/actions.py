"""What an operator can do, from a page or through the API."""

from typing import Annotated, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from streams.admin import approvals, feed_life
from streams.admin.approvals import Approval
from streams.store.tables.reviews import Kind
from streams.web.access import Person
from streams.web.feeds import Feeds

Verb = Literal["pause", "resume", "poll"]
REASON_CHARS_MAX = 1000
_Text = Annotated[str, Field(max_length=REASON_CHARS_MAX, pattern=r"^[^\x00]*$")]


class Order(BaseModel):
    """For one scope, or else for all of the feed. The reason is recorded, with who and when."""

    model_config = ConfigDict(extra="forbid")
    scope: _Text = ""
    reason: _Text = ""


class Consent(BaseModel):
    """For exactly the review that was listed with this `seen`, in this scope."""

    model_config = ConfigDict(extra="forbid")
    scope: _Text = ""
    seen: _Text
    reason: Annotated[
        str, Field(max_length=REASON_CHARS_MAX, pattern=r"^[^\x00]*[^\x00-\x20][^\x00]*$")
    ]


class Done(msgspec.Struct, frozen=True):
    changed: bool
    """False if the feed was in that state already."""


def steer(feeds: Feeds, name: str, verb: Verb, order: Order, person: Person) -> Done:
    with feeds.open(name) as it:
        given, changed = (it.database, it.feed, order.scope), True
        if verb == "poll":
            feed_life.request_poll(*given, reason=order.reason, by=person.name)
        else:
            act = feed_life.pause if verb == "pause" else feed_life.resume
            changed = act(*given, reason=order.reason, by=person.name)
    feeds.note_change()
    return Done(changed)


def approve(feeds: Feeds, name: str, kind: Kind, consent: Consent, person: Person) -> Approval:
    with feeds.open(name) as it:
        given = it.database, it.feed, kind, consent.scope
        return approvals.approve(*given, seen=consent.seen, reason=consent.reason, by=person.name)
