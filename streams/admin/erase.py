"""Erases one key's content, and keeps the chains valid. Each step is safe to repeat."""

import difflib
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.health import moment_text
from streams.core.protocol.erasure import Cover, Exclusion
from streams.delivery.sinks.sink import SinkContext
from streams.delivery.sinks.sql.sink import KeysByEpoch, SqlSink
from streams.feed.file import Feed
from streams.feed.sink_settings import FilesSettings, SqlSettings
from streams.modes.mode import Mode
from streams.queries.lookup import near_keys
from streams.runtime.pipeline import open_poller
from streams.service.deadline import Deadline
from streams.sources.formats.items import NoSource, ReadRequest
from streams.stages.poller.documents import DocumentStore
from streams.stages.poller.kept_out import legal_holds
from streams.stages.poller.poll import PollOptions
from streams.store import erasing, moves
from streams.store.db.database import Database
from streams.store.ledger import decisions, epochs, erasures, findings, life, lineage, polls
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.gates import TRUSTED_SECONDS
from streams.store.tables import sink_states

_KEYS_COMPARED = 250_000
TRYING_SECONDS = 10.0
"""For how long a target is tried. DuckDB is locked while the sink delivers the erasure's delete."""
_PAUSE_SECONDS = 0.5


class Remainder(msgspec.Struct, frozen=True):
    """Something that an erasure cannot reach."""

    what: str
    until: str
    uncleared: bool = False
    """Whether it is a place that we wrote, and that keeps the content until a person acts."""


class Erased(msgspec.Struct, frozen=True, kw_only=True):
    feed: str
    scope: str
    key: dict[str, str]
    deleted: bool
    """Whether the key was live, so that subscribers get a delete."""
    entries: int
    quarantined: int
    documents: int
    remains: list[Remainder]
    finished: bool
    """False if a step failed that should be tried again."""
    found: bool
    """Whether the ledger had anything of the key. If not, it may be mistyped."""
    nearest: dict[str, str] | None
    """If nothing was found, the scope's key that is most like it."""

    @property
    def needs_a_look(self) -> bool:
        return not (self.finished and self.found) or any(left.uncleared for left in self.remains)


_ALWAYS = (
    Remainder("backups, and the disk's freed blocks", "they are replaced"),
    Remainder("exports, and what subscribers have received", "their owners erase it"),
    Remainder("the key, and which fields changed when", "always: the chain covers them"),
    Remainder("the rows' hashes, from which a very small row could be guessed", "always"),
)


def erase(feed: Feed, mode: Mode, exclusion: Exclusion, stop: threading.Event) -> Erased:
    """Keep a key out, delete it for subscribers, and remove its rows from all that we can reach."""
    with mode.open_database() as database:
        latest = epochs.required(database, feed.name)
        latest.check(feed)
        moves.refuse_sealed(database, feed.name, latest.number)
        _exclude(feed, database, exclusion, stop)
        mode.recall_erasures(database, latest)
        has_state = not life.removal(database, feed.name)
        deleted = has_state and _delete_for_subscribers(feed, mode, exclusion, stop)
        covers = erasing.covers(database, feed.name, exclusion)
        with decisions.locked(database, feed.name):
            _refuse_if_held(feed, database, exclusion, stop)
            erasures.refuse_live(database, feed.name, exclusion)
            count = erasures.blank(database, feed.name, exclusion, covers)
        gates_shut = Deadline.after(TRUSTED_SECONDS if feed.sink else 0)
        quarantined = erasing.clear_set_aside(database, feed.name, exclusion)
        documents, kept_documents = _remove_documents(feed, database, exclusion, covers)
        context = SinkContext(feed, mode, Deadline(stop=stop))
        in_sinks = erase_in_sinks(context, database, exclusion, covers)
        moved_from = list(_erase_where_moved_from(feed, mode, database, exclusion, covers))
        database.compact()
        if finished := not any(left.failed for left in in_sinks.values()):
            findings.clear(database, feed.name, "erasure_unfinished", exclusion.key_bytes.decode())
        is_found = bool(count or quarantined or documents or kept_documents)
        nearest = None if is_found else _nearest_key(database, latest, exclusion)
    Deadline().sleep(gates_shut.seconds_left)
    remains = [
        *(Remainder(f"the sink {name}", s.until, s.uncleared) for name, s in in_sinks.items()),
        *moved_from,
        *kept_documents,
        *(Remainder(what, _after(seconds)) for what, seconds in mode.copies(feed).items()),
        *_ALWAYS,
    ]
    return Erased(
        feed=feed.name,
        scope=exclusion.scope,
        key=exclusion.key,
        deleted=deleted,
        entries=count,
        quarantined=quarantined,
        documents=documents,
        remains=remains,
        finished=finished,
        found=is_found,
        nearest=nearest,
    )


def lift(feed: Feed, mode: Mode, exclusion: Exclusion, stop: threading.Event) -> None:
    """Let an erased key into polls again. What was erased stays erased."""
    with mode.open_database() as database:
        erasing.recall_key(database, epochs.required(database, feed.name), exclusion.key_bytes)
        if exclusion.key_bytes not in erasures.excluded(database, feed.name):
            raise StreamsError(f"{feed.name}: the key {_shown(exclusion)} is not kept out")
        if erasures.is_live(database, feed.name, exclusion):
            erase(feed, mode, exclusion, stop)  # readers have had it blank, so it must come as new
        erasures.lift(database, feed.name, exclusion)
        findings.clear(database, feed.name, "erasure_unfinished", exclusion.key_bytes.decode())


def _shown(exclusion: Exclusion) -> list[str]:
    return list(exclusion.key.values())


def _exclude(feed: Feed, database: Database, exclusion: Exclusion, stop: threading.Event) -> None:
    if not database.may_erase():
        raise SettingsError("erasing needs the role streams_eraser: see docs/security.md")
    with decisions.locked(database, feed.name):
        _refuse_if_held(feed, database, exclusion, stop)
        cause = "`ledger erase` is running, or was stopped before its end"
        erasures.begin(database, feed.name, exclusion, cause)


def _refuse_if_held(
    feed: Feed, database: Database, exclusion: Exclusion, stop: threading.Event
) -> None:
    reading = ReadRequest(exclusion.scope, time.monotonic() + feed.limits.poll_time, stop=stop)
    if (reason := legal_holds(feed, database, reading).get(exclusion.key_bytes)) is not None:
        raise StreamsError(
            f"{feed.name}: the key {_shown(exclusion)} is under a legal hold ({reason}), so it "
            "is not erased. Release the hold first"
        )


def _delete_for_subscribers(
    feed: Feed, mode: Mode, exclusion: Exclusion, stop: threading.Event
) -> bool:
    """Send the erasure through the differ, which drops its copy of the row, and wait for it."""
    with open_poller(feed, mode, stop, NoSource()) as poller:
        (polled,) = mode.poll_to_ledger(
            poller, [exclusion.scope], PollOptions(erase=exclusion.key_bytes)
        )
        reports = polls.of_polls(poller.database, [polled.poll_id])
    if not reports or any(report.outcome != "finished" for report in reports):
        raise StreamsError(f"{feed.name}: the differ did not finish the erasure: run this again")
    return any(report.counts.deleted for report in reports)


def _remove_documents(
    feed: Feed, database: Database, exclusion: Exclusion, covers: list[Cover]
) -> tuple[int, list[Remainder]]:
    """Remove the documents that no other key shares. Returns how many, and those that stay."""
    hashes = {
        document.place: document.payload_sha256
        for cover in covers
        for entry in erasing.covered_entries(database, feed.name, cover)
        if (document := entry.delta.document)
    }
    if feed.documents is None:
        until = "you remove it: the feed no longer names its store"
        return 0, [Remainder(f"the document {name}", until, uncleared=True) for name in hashes]
    store, kept = DocumentStore(feed), []
    fetched = store.fetched_for(exclusion.key_bytes)
    hashes |= {stored.place: stored.payload_sha256 for stored in fetched.values()}
    for name, payload_sha256 in sorted(hashes.items()):
        if erasures.document_is_needed(database, payload_sha256):
            until = "the other keys that share it are erased"
            kept.append(Remainder(f"the document {name}", until))
        else:
            store.remove(payload_sha256, (note for note in fetched if fetched[note].place == name))
    return len(hashes) - len(kept), kept


def _erase_where_moved_from(
    feed: Feed, mode: Mode, database: Database, exclusion: Exclusion, covers: list[Cover]
) -> Iterator[Remainder]:
    """Erase the key in the embedded ledger that the feed has left, or say that it is not here."""
    every = epochs.listed(database, feed.name)
    left = [one for one, later in pairwise(every) if later.continues and not one.topic_ids]
    if not left:
        return
    if earlier := mode.earlier_ledger(feed.name):
        with earlier:
            if epochs.listed(earlier, feed.name)[0].began_at == every[0].began_at:
                erasing.redo(earlier, feed.name, exclusion)
                earlier.compact()
                return
    until = "you delete it, or run this again with its STREAMS_HOME"
    had_it = any(cover.epoch <= left[-1].number for cover in covers)
    yield Remainder("the embedded ledger that this feed was moved from", until, uncleared=had_it)


def _nearest_key(database: Database, epoch: Epoch, exclusion: Exclusion) -> dict[str, str] | None:
    """Find the scope's key that is most alike: in another spelling, or else with a slip."""
    if respelled := near_keys(database, epoch, exclusion.scope, exclusion.key).items:
        return respelled[0].key
    known = (
        pair for one in lineage.of(database, epoch) for pair in erasing.known_keys(database, one)
    )
    keys = {
        " ".join(key.values()).casefold(): key
        for scope, key in islice(known, _KEYS_COMPARED)
        if scope == exclusion.scope
    }
    typed = " ".join(exclusion.key.values()).casefold()
    return next((keys[text] for text in difflib.get_close_matches(typed, keys, 1, 0.5)), None)


def _after(seconds: float | None) -> str:
    if seconds is None:
        return "it is next written anew, or deleted"
    return f"{moment_text(time.time() + seconds)[:10]}, or until their segment is full or old"


class Left(NamedTuple):
    """Until when a sink's target may still hold the content."""

    until: str
    uncleared: bool = False
    """Whether it stays, in a place that we wrote, until a person acts."""
    failed: bool = False


def erase_in_sinks(
    context: SinkContext, database: Database, exclusion: Exclusion, covers: list[Cover]
) -> dict[str, Left]:
    """Erase a key in each SQL sink's tables. Returns what is left, by sink.

    It is safe to repeat, and to call while the sinks run.
    """
    feed = context.feed
    known = epochs.listed(database, feed.name)
    keys = {epoch.number: erasing.keys_in(database, epoch, exclusion) for epoch in known}
    unknown = Left("you erase it there: the feed file lacks it", uncleared=bool(covers))
    left = dict.fromkeys(sink_states.names(database, feed.name), unknown)
    for settings in feed.sink:
        has_run = left.pop(settings.name, None) is not None
        if isinstance(settings, SqlSettings):
            if in_tables := _erase(settings, context, exclusion.scope, keys, known):
                left[settings.name] = in_tables
            with suppress(SettingsError):  # which `_erase` has named
                for url in SqlSink(settings, context).earlier_databases(database):
                    until = "you erase it there: `url` no longer names that database"
                    left[f"{settings.name}, earlier at {url}"] = Left(until, bool(covers))
        elif isinstance(settings, FilesSettings):
            until = "you remove it from the files that were written before"
            left[settings.name] = Left(until, uncleared=has_run and bool(covers))
        elif not settings.sends_findings:
            left[settings.name] = Left("what it has delivered cannot be called back")
    return left


def _erase(
    settings: SqlSettings,
    context: SinkContext,
    scope: str,
    keys: KeysByEpoch,
    known: list[epochs.Epoch],
) -> Left | None:
    cause = "it was stopped"
    for _ in context.deadline.within(TRYING_SECONDS).tries(_PAUSE_SECONDS):
        try:
            with closing(SqlSink(settings, context)) as sink:
                is_gone = sink.erase(scope, keys, known)
            return None if is_gone else Left("its database reuses the space of the deleted rows")
        except StreamsError as error:
            cause = str(error)
            if not isinstance(error, Unavailable):
                break
    return Left(f"its tables could not be changed: {cause}", uncleared=True, failed=True)
