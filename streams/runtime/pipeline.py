"""One run of a feed, in either mode: a poll through the stages, and then its sinks."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager

from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.summary import Summary
from streams.delivery.sinks.runner import SinkRunner
from streams.feed.file import Feed
from streams.feed.sink_settings import SinkSettings, WebhookSettings
from streams.modes.mode import Mode
from streams.service.deadline import Expired, in_thread, now_text
from streams.service.poll_log import log_storm
from streams.sources.formats.items import Source
from streams.sources.registry import open_source
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.poller import Poller, check_past
from streams.stages.poller.schedule import unpaused
from streams.store.ledger import decisions, life, polls, timeline
from streams.store.tables import outlines, quarantine

_QUARANTINE_REASONS_MAX = 5
SILENT_SECONDS = 120
"""A sink that neither moves nor fails for this long is left behind."""


@contextmanager
def open_poller(
    feed: Feed, mode: Mode, stop: threading.Event, source: Source | None = None
) -> Iterator[Poller]:
    """A poller, with the feed's tables and topics created if they are missing."""
    with ExitStack() as stack:
        source = stack.enter_context(closing(source or open_source(feed)))
        database = stack.enter_context(mode.open_database(create=True))
        life.refuse_removed(database, feed.name)
        epoch, snapshot_log = mode.open_snapshot_log(feed, database)
        stack.callback(snapshot_log.close)
        outlines.save(database, feed)
        yield Poller(feed, source, epoch, database, snapshot_log, stop)


def run_once(
    feed: Feed,
    mode: Mode,
    options: PollOptions,
    stop: threading.Event,
    *,
    source: Source | None = None,
    scopes: list[str] | None = None,
    only_scope: str | None = None,
) -> Summary:
    """One poll of each scope, through to the ledger. `source` and `scopes` replace the feed's."""
    began_at = now_text()
    pauses: list[str] = []
    with open_poller(feed, mode, stop, source) as poller:
        if scopes is None:
            scopes, pauses = unpaused(poller, _chosen(poller, only_scope))
        if options.at:
            _record_past(poller, scopes, options.at, options.reason)
        polled = mode.poll_to_ledger(poller, scopes, options)
        reports = polls.of_polls(poller.database, [poll.poll_id for poll in polled])
        reports += polls.losses_since(poller.database, poller.epoch, began_at)
        summary = Summary.of(feed.name, reports)
        troubled = {r.poll_id for r in reports if r.counts.quarantined or r.counts.conflicts}
        examples = [
            record.in_words
            for poll_id in sorted(troubled)[:_QUARANTINE_REASONS_MAX]
            for record in quarantine.of_poll(poller.database, poll_id, _QUARANTINE_REASONS_MAX)
        ]
        storm = timeline.storm_of(poller.database, feed.key, reports)
    if storm:
        log_storm(feed.name, storm)
    distinct = list(dict.fromkeys(examples))[:_QUARANTINE_REASONS_MAX]
    notes = [*dict.fromkeys(poll.note for poll in polled if poll.note), *distinct, *pauses]
    return replace(summary, reasons=summary.reasons + notes, storm=storm)


def _chosen(poller: Poller, only_scope: str | None) -> list[str]:
    listed = poller.scopes.to_poll(poller.epoch, poller.stop)
    if only_scope is not None and only_scope not in listed:
        raise SettingsError(f"{poller.feed.name} lists no scope {only_scope!r}")
    return listed if only_scope is None else [only_scope]


def _record_past(poller: Poller, scopes: list[str], at: str, reason: str) -> None:
    """Refuse a time that any scope is past, and else chain the fact before the first delta."""
    for scope in scopes:
        check_past(poller.database, poller.epoch, scope, at)
    detail = {"epoch": poller.epoch.number, "polled_at": at, "scopes": len(scopes)}
    subject = scopes[0] if len(scopes) == 1 else ""
    decisions.record(
        poller.database, poller.feed.name, "poll.backfilled", detail, reason=reason, subject=subject
    )


def runner_for(
    feed: Feed, settings: SinkSettings, mode: Mode, stop: threading.Event, now: str
) -> SinkRunner:
    if isinstance(settings, WebhookSettings) and settings.sends_findings:
        from streams.runtime.announcer import Announcer  # the HTTP client is slow to import

        return Announcer(feed, settings, mode, stop, now)
    return SinkRunner(feed, settings, mode, stop, now)


def catch_up(
    sinks: Iterable[tuple[Feed, SinkSettings]], mode: Mode, stop: threading.Event, now: str
) -> dict[tuple[str, str], str]:
    """Run each sink to the ledger's end. Returns, by feed and sink, "" or what stopped it.

    They run side by side. Those that send findings come last, to tell how the others fared.
    """
    listed = list(sinks)
    outcomes: dict[tuple[str, str], str] = {}
    for of_findings in (False, True):
        runners = {
            (feed.name, settings.name): runner_for(feed, settings, mode, stop, now)
            for feed, settings in listed
            if settings.sends_findings == of_findings
        }
        started = {names: in_thread(runner.catch_up) for names, runner in runners.items()}
        outcomes |= {names: _outcome(runners[names], started[names], stop) for names in runners}
    return outcomes


def _outcome(runner: SinkRunner, future: "futures.Future[None]", stop: threading.Event) -> str:
    while not futures.wait([future], 1).done:
        if stop.is_set():
            return "it was stopped"
        if time.monotonic() - runner.active_at > SILENT_SECONDS:
            return f"it has not moved for {SILENT_SECONDS} s"
    try:
        future.result()
    except StreamsError as error:
        return str(error)
    except Expired:
        return "it was stopped"
    return ""
