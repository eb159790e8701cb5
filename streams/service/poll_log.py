"""What the log says of polls and quarantined rows, in either mode."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from streams.core.protocol.records import Quarantined, Report
from streams.core.protocol.storm import Storm
from streams.core.protocol.summary import Summary
from streams.service.log import log

_REASONS_MAX = 5
POLL_EVENTS = (
    *("poll.unfinished", "poll.deletes_withheld", "poll.changed", "poll.no_change"),
    *("poll.held_back", "poll.storm", "row.quarantined"),
)
WITHHELD_ADVICE = (
    "see them with `streams deletes list`, then `streams deletes approve` "
    "(--allow-deletes would delete unseen whatever the next poll lacks)"
)
HELD_BACK_ADVICE = "a sound snapshot passes by itself, or see `streams breaker show`"

Listener = Callable[[Sequence[Report]], None]
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each whole poll that this process logs. It must not block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def log_poll(reports: Sequence[Report]) -> None:
    """One line for a whole poll."""
    first = reports[0]
    summary = Summary.of(first.feed, reports)
    fields = {name: value for name, value in summary.as_json().items() if value or name == "rows"}
    del fields["polls"]
    fields |= {"scope": first.scope, "poll_id": first.poll_id}
    if summary.outcome == "held_back":
        log.warning("poll.held_back", **fields, advice=HELD_BACK_ADVICE)
    elif not summary.complete:
        log.warning("poll.unfinished", **fields)
    elif summary.deletes_withheld:
        log.warning("poll.deletes_withheld", **fields, advice=WITHHELD_ADVICE)
    else:
        log.info("poll.changed" if summary.deltas else "poll.no_change", **fields)
    tell_listeners(reports)


def tell_listeners(reports: Sequence[Report]) -> None:
    for listener in tuple(_listeners):
        listener(reports)


def log_storm(feed: str, storm: Storm, **poll: str) -> None:
    about = {"kind": storm.kind, "fields": storm.fields, "reason": storm.message}
    log.warning("poll.storm", feed=feed, **poll, **about)


def log_quarantined(records: Sequence[Quarantined]) -> None:
    """The commonest reasons in one batch. `streams quarantine list` has them all."""
    for reason, count in Counter(record.reason for record in records).most_common(_REASONS_MAX):
        one = next(record for record in records if record.reason == reason)
        fields = {"feed": one.feed, "scope": one.scope, "rows": count, "line": one.line}
        log.warning("row.quarantined", **fields, reason=reason)
