"""What an operator can do, from a page or through the API. Each action says what it did."""

from typing import Annotated, Literal

import msgspec
from pydantic import BaseModel, Field

from streams.admin import approvals, feed_life, subscribers
from streams.admin.approvals import Approval
from streams.core.errors import SettingsError
from streams.store.ledger import life
from streams.store.tables.reviews import Kind
from streams.web.access import Person
from streams.web.feeds import Feeds, OpenFeed
from streams.web.wording import counted

Verb = Literal["pause", "resume", "poll"]
SinkVerb = Literal["skip", "resend", "drop"]
REASON_CHARS_MAX = 1000
_Text = Annotated[str, Field(max_length=REASON_CHARS_MAX, pattern=r"^[^\x00]*$")]
_Filled = Annotated[
    str, Field(max_length=REASON_CHARS_MAX, pattern=r"^[^\x00]*[^\x00-\x20][^\x00]*$")
]


class Order(BaseModel, extra="forbid"):
    """An order for one scope, or for all of the feed. The reason is recorded, with who and when."""

    scope: _Text = ""
    reason: _Text = ""
    pause: int | None = Field(
        default=None, description="For `resume`: the `number` of one pause to end."
    )


class Consent(BaseModel, extra="forbid"):
    """The approval of exactly the review that was listed with this `seen`, in this scope."""

    scope: _Text = ""
    seen: _Text
    reason: _Filled


class SinkOrder(BaseModel, extra="forbid"):
    """An order for the delta that a sink is stuck at, or for some of its dead letters."""

    sink: _Filled
    deltas: list[_Filled] = Field([], description="Their ids. Only `resend` takes none, for all.")
    reason: _Text = ""


class Dismissal(BaseModel, extra="forbid"):
    """The dismissal of some of a cursor feed's quarantined rows."""

    rows: list[_Filled] = Field(description="Their ids.")
    reason: _Filled


class Done(msgspec.Struct, frozen=True):
    changed: bool
    """False if there was nothing to do."""
    message: str


def steer(feeds: Feeds, name: str, order: Order, person: Person, verb: Verb) -> Done:
    act = {"pause": _pause, "resume": _resume, "poll": _request_poll}[verb]
    with feeds.changing(name) as opened:
        return act(opened, order, person.name)


def _pause(opened: OpenFeed, order: Order, by: str) -> Done:
    if feed_life.pause(opened.database, opened.feed, order.scope, reason=order.reason, by=by):
        return Done(True, f"{_subject(order)} is paused. A poll that is under way will finish.")
    return Done(False, f"{_subject(order)} was already paused by you.")


def _resume(opened: OpenFeed, order: Order, by: str) -> Done:
    database, feed, _ = opened
    changed = feed_life.resume(
        database, feed, order.scope, number=order.pause, reason=order.reason, by=by
    )
    pauses = life.Pauses.read(database, feed.name)
    ended = "The pause has ended." if changed else "There was no such pause to end."
    if other := pauses.pause_of(order.scope):
        return Done(changed, f"{ended} {_subject(order)} is still paused by {other.by}.")
    scopes = len({one.scope for one in pauses.standing}) if not order.scope else 0
    but = f", but for {counted(scopes, 'paused scope')}" if scopes else ""
    return Done(changed, f"{ended} {_subject(order)} is polled when it is due{but}.")


def _request_poll(opened: OpenFeed, order: Order, by: str) -> Done:
    feed_life.request_poll(opened.database, opened.feed, order.scope, reason=order.reason, by=by)
    return Done(True, "A poll is requested. If no poller is running, the next to start makes it.")


def _subject(order: Order) -> str:
    return f"Scope {order.scope}" if order.scope else "The feed"


def approve(feeds: Feeds, name: str, consent: Consent, person: Person, kind: Kind) -> Approval:
    with feeds.changing(name) as (database, feed, _):
        given = database, feed, kind, consent.scope
        return approvals.approve(*given, seen=consent.seen, reason=consent.reason, by=person.name)


def approve_and_say(feeds: Feeds, name: str, consent: Consent, person: Person, kind: Kind) -> Done:
    approval = approve(feeds, name, consent, person, kind)
    if not approval.scopes:
        return Done(False, "Nothing was approved: this no longer waits, after a later poll.")
    what = counted(approval.approved, "delete") if kind == "deletes" else "the held-back poll"
    where = f" in {consent.scope}" if consent.scope else ""
    later = " A later poll has found something else, which is not approved." * approval.outdated
    return Done(True, f"Approved {what}{where}. It takes effect with the next poll.{later}")


def withdraw(feeds: Feeds, name: str, order: Order, person: Person, kind: Kind) -> Done:
    with feeds.changing(name) as (database, feed, _):
        given = database, feed, kind, order.scope
        if approvals.withdraw(*given, reason=order.reason, by=person.name).scopes:
            return Done(True, "The approval is withdrawn.")
    return Done(False, "Nothing was withdrawn: a poll has used the approval, or there was none.")


def dismiss(feeds: Feeds, name: str, dismissal: Dismissal, person: Person) -> Done:
    with feeds.changing(name) as (database, feed, _):
        why = dismissal.reason, person.name
        count = approvals.dismiss(database, feed, lambda one: one.id in dismissal.rows, *why)
    if not count:
        raise SettingsError("nothing was dismissed: choose rows that are still in quarantine")
    return Done(True, f"Dismissed {counted(count, 'row')}.")


def settle(feeds: Feeds, name: str, order: SinkOrder, person: Person, verb: SinkVerb) -> Done:
    """Skip the delta that a sink is stuck at, or resend or drop its dead letters."""
    sink, reason, by = order.sink, order.reason, person.name
    if verb != "resend" and not (order.deltas and reason.strip()):
        raise SettingsError(f"choose the changes to {verb}, and give a reason")
    with feeds.changing(name) as (database, feed, _):
        if verb == "skip":
            subscribers.skip(feed, sink, feeds.mode, delta_id=order.deltas[0], reason=reason, by=by)
            return Done(True, f"The sink {sink} skips the change, which is now a dead letter.")
        letters = [one for one, _ in subscribers.chosen_letters(database, name, sink, order.deltas)]
        these = counted(len(letters), "dead letter")
        if verb == "drop":
            subscribers.drop(database, name, sink, letters, reason, by)
            return Done(True, f"Dropped {these} of {sink}. The ledger keeps every change.")
        subscribers.resend(database, feed, sink, letters, reason, by)
    return Done(bool(letters), f"The sink {sink} will send {these} again, as soon as it runs.")
