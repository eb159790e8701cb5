"""Erases one key's content, and keeps the chains valid. Each step is safe to repeat."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import msgspec

from streams.core.errors import BadRow, SettingsError, StreamsError
from streams.core.health import moment_text
from streams.core.protocol.erasure import Cover
from streams.core.protocol.messages import Document
from streams.core.protocol.records import ERASURE_POLL, DeltaRecord, Quarantined
from streams.core.rows.canonical import parse
from streams.core.rows.keys import key_of
from streams.delivery.sinks.erasure import erase_in_sinks
from streams.delivery.sinks.sink import SinkContext
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.runtime.pipeline import open_poller
from streams.service.deadline import Deadline
from streams.sources.formats.items import NoSource, ReadRequest
from streams.stages.poller.document_store import DocumentStore
from streams.stages.poller.kept_out import legal_holds
from streams.stages.poller.poll import PollOptions
from streams.store import moves
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, erasures, findings, life, polls, timeline
from streams.store.ledger.epochs import Epoch
from streams.store.ledger.erasures import Exclusion
from streams.store.tables import quarantine, scopes, sink_states


class Remainder(msgspec.Struct, frozen=True):
    """Something that an erasure cannot reach."""

    what: str
    until: str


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


def erase(feed: Feed, mode: Mode, it: Exclusion, stop: threading.Event) -> Erased:
    with mode.open_database() as database:
        latest = epochs.required(database, feed.name)
        latest.check(feed)
        moves.refuse_sealed(database, feed.name, latest.number)
        _exclude(feed, database, it, stop)
        has_state = not life.removal(database, feed.name)
        deleted = has_state and _delete_for_subscribers(feed, mode, it, stop)
        every_epoch = epochs.listed(database, feed.name)
        keys = {epoch.number: _keys_in(database, feed, epoch, it) for epoch in every_epoch}
        found = [
            pair
            for epoch in every_epoch
            for pair in _histories(database, epoch, it.scope, keys[epoch.number])
        ]
        with database.transaction(f"decisions {feed.name}"):
            _refuse_if_held(feed, database, it, stop)
            erasures.refuse_live(database, feed.name, it)
            count = erasures.blank(database, feed.name, it, [cover for cover, _ in found])
        quarantined = sum(_clear_set_aside(database, feed, epoch, it) for epoch in every_epoch)
        documents, shared = _remove_documents(
            feed, database, it, {d for _, its in found for d in its}
        )
        in_sinks = erase_in_sinks(SinkContext(feed, mode, Deadline(stop=stop)), it.scope, keys)
        database.compact()
        finished = not any(left.failed for left in in_sinks.values())
        if finished:
            findings.clear(database, feed.name, "erasure_unfinished", it.key_bytes.decode())
        unreached = list(_unreached(feed, database, every_epoch))
    remains = [
        *(Remainder(what, _after(seconds)) for what, seconds in mode.copies(feed).items()),
        *unreached,
        *(Remainder(f"the sink {name}", left.until) for name, left in in_sinks.items()),
        *(Remainder(f"the document {place}", why) for place, why in shared.items()),
        Remainder("backups, and the disk's freed blocks", "they are replaced"),
        Remainder("exports, and what subscribers have received", "their owners erase it"),
        Remainder("the key, and which fields changed when", "always: the chain covers them"),
        Remainder("the rows' hashes, from which a very small row could be guessed", "always"),
    ]
    return Erased(
        feed=feed.name,
        scope=it.scope,
        key=it.key,
        deleted=deleted,
        entries=count,
        quarantined=quarantined,
        documents=documents,
        remains=remains,
        finished=finished,
    )


def lift(feed: Feed, mode: Mode, it: Exclusion) -> None:
    """Let an erased key into polls again. What was erased stays erased."""
    with mode.open_database() as database:
        if not erasures.lift(database, feed.name, it):
            raise StreamsError(f"{feed.name}: the key {list(it.key.values())} is not kept out")
        findings.clear(database, feed.name, "erasure_unfinished", it.key_bytes.decode())


def _exclude(feed: Feed, database: Database, it: Exclusion, stop: threading.Event) -> None:
    if not database.may_erase():
        raise SettingsError("erasing needs the role streams_eraser: see docs/security.md")
    with database.transaction(f"decisions {feed.name}"):
        _refuse_if_held(feed, database, it, stop)
        erasures.exclude(database, feed.name, it)
        cause = "`ledger erase` is running, or was stopped before its end"
        findings.store(database, feed.name, erasures.unfinished(it, cause))


def _refuse_if_held(feed: Feed, database: Database, it: Exclusion, stop: threading.Event) -> None:
    reading = ReadRequest(it.scope, time.monotonic() + feed.limits.poll_time, stop=stop)
    if (reason := legal_holds(feed, database, reading).get(it.key_bytes)) is not None:
        raise StreamsError(
            f"{feed.name}: the key {list(it.key.values())} is under a legal hold ({reason}), so it "
            "is not erased. Release the hold first"
        )


def _delete_for_subscribers(feed: Feed, mode: Mode, it: Exclusion, stop: threading.Event) -> bool:
    """Send the erasure through the differ, which drops its copy of the row, and wait for it."""
    with open_poller(feed, mode, stop, NoSource()) as poller:
        (polled,) = mode.poll_to_ledger(poller, [it.scope], PollOptions(erase=it.key_bytes))
        reports = polls.of_polls(poller.database, [polled.poll_id])
    if not reports or any(report.outcome != "finished" for report in reports):
        raise StreamsError(f"{feed.name}: the differ did not finish the erasure: run this again")
    return any(report.counts.deleted for report in reports)


def _histories(
    database: Database, epoch: Epoch, scope: str, keys: list[dict[str, str]]
) -> Iterator[tuple[Cover, set[Document]]]:
    """The entries to blank in one epoch, key by key, and the documents that they point at."""
    for key in keys:
        partition, seqs = timeline.seqs_of_key(database, epoch, scope, key)
        last, last_row, documents = 0, None, set[Document]()
        for entry in timeline.at_seqs(database, epoch.place(partition), seqs):
            # An erasure's delete holds only the key. If the row did too, the two share one copy.
            if not entry.delta.poll_id.startswith(ERASURE_POLL) or entry.before_sha256 == last_row:
                last, last_row = entry.delta.seq, entry.after_sha256
                documents.update(filter(None, [entry.delta.document]))
        if last:
            yield Cover(epoch.number, partition, scope, key, last), documents


def _keys_in(database: Database, feed: Feed, epoch: Epoch, it: Exclusion) -> list[dict[str, str]]:
    """The keys that the row had in an epoch. Under other key fields, only its content can tell."""
    if set(epoch.key_fields) <= set(feed.key) and len(epoch.key_fields) == len(feed.key):
        return [{name: it.key[name] for name in epoch.key_fields}]
    found = {
        delta.key_bytes: delta.key
        for place in epoch.places
        for page in entries.deltas_after(database, place, 0)
        for delta in page
        if _is_of(delta, feed, it)
    }
    # A run that was stopped has blanked the rows that would tell.
    covered = erasures.covers_of(database, feed.name, it)
    earlier = [cover.key for cover in covered if cover.epoch == epoch.number]
    return [*found.values(), *(key for key in earlier if key not in found.values())]


def _is_of(delta: DeltaRecord, feed: Feed, it: Exclusion) -> bool:
    return delta.scope == it.scope and _has_key((delta.after or "").encode(), feed, it)


def _has_key(row: bytes, feed: Feed, it: Exclusion) -> bool:
    with suppress(BadRow):
        return key_of(parse(row), it.scope, feed.key) == it.key_bytes
    return False


def _clear_set_aside(database: Database, feed: Feed, epoch: Epoch, it: Exclusion) -> int:
    """Remove the key's quarantined and parked rows. Returns how many were quarantined."""
    subjects = quarantine.subjects(database, epoch)
    ours = [subject.id for subject in subjects if _may_be_of(subject.latest, feed, it)]
    quarantine.remove(database, epoch, ours)
    scopes.remove_parked(database, epoch, it.scope, lambda row: _has_key(row, feed, it))
    return len(ours)


def _may_be_of(item: Quarantined, feed: Feed, it: Exclusion) -> bool:
    """A record without a key counts if its bytes hold each key part as a word."""
    if item.key:
        return item.scope == it.scope and (item.key == it.key or _has_key(item.raw, feed, it))
    words = (rb"(?<!\w)%b(?!\w)" % re.escape(part.encode()) for part in it.key.values())
    return item.scope in (it.scope, "") and all(re.search(word, item.raw) for word in words)


def _remove_documents(
    feed: Feed, database: Database, it: Exclusion, documents: set[Document]
) -> tuple[int, dict[str, str]]:
    """Returns how many are gone, and by place until when each other one stays."""
    places = {document.place: document.payload_sha256 for document in documents}
    if feed.documents is None:
        return 0, dict.fromkeys(places, "you remove it: the feed no longer names its store")
    store, shared = DocumentStore(feed), {}
    fetched = store.fetched_for(it.key_bytes)
    places |= {stored.place: stored.payload_sha256 for stored in fetched.values()}
    for place, payload_sha256 in sorted(places.items()):
        if erasures.document_is_needed(database, payload_sha256):
            shared[place] = "the other keys that share it are erased"
        else:
            store.remove(payload_sha256, (note for note in fetched if fetched[note].place == place))
    return len(places) - len(shared), shared


def _unreached(feed: Feed, database: Database, every_epoch: list[Epoch]) -> Iterator[Remainder]:
    """The copies that we made, and whose addresses we no longer know."""
    if any(later.continues and not one.topic_ids for one, later in pairwise(every_epoch)):
        yield Remainder("the embedded ledger that this feed was moved from", "you delete it")
    declared = {sink.name for sink in feed.sink}
    for name in sink_states.names(database, feed.name):
        if name not in declared:
            yield Remainder(f"the sink {name}", "you erase it there: the feed file lacks it")


def _after(seconds: float | None) -> str:
    if seconds is None:
        return "it is next written anew, or deleted"
    return f"{moment_text(time.time() + seconds)[:10]}, or until their segment is full or old"
