"""Holding a source against its ledger, and the ledger against the topics and the differ's state."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, compress, count, groupby
from operator import attrgetter, not_
from typing import Any

import msgspec

from streams.admin.state_check import KeyPage, check_state
from streams.core.errors import BadRow, PollFailed, SettingsError, StreamsError
from streams.core.guard.window import KeyWindow
from streams.core.protocol.digests import ABSENT, DIGEST_BYTES, GONE, SEEN, DigestMap
from streams.core.protocol.messages import Rows, Stamp
from streams.core.protocol.records import PartitionId
from streams.core.rows.instants import Rank, rank
from streams.core.rows.keys import KEYLESS, decode_key, encode_key
from streams.core.rows.policy import CompiledPolicy
from streams.delivery.sinks.sink import SinkContext, make_sink
from streams.feed.file import Feed
from streams.feed.sink_settings import SqlSettings
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.service.disk import DiskMap, DiskQueue
from streams.service.processes import shared_map
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Contradiction, Partial, ReadRequest, Source
from streams.sources.registry import open_source
from streams.stages.differ.dry_run import ReadOnlyDatabase
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.documents import DocumentStore, open_documents
from streams.stages.poller.kept_out import KeptOut, legal_holds
from streams.stages.poller.keyer import Keyer
from streams.stages.poller.scope_list import ScopeList
from streams.stages.poller.validator import open_validator
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, gates, holds, lineage, pages
from streams.store.ledger.epochs import Epoch
from streams.store.tables import quarantine
from streams.store.tables.scopes import ScopeRecord

DISCREPANCIES = (
    "missing",
    "extra",
    "differing",
    "state",
    "document",
    "document_drift",
    "undelivered",
    "sink",
)
SET_APART = ("held", "quarantined", "pending")
_ONLY_IN_LEDGER = "the ledger has it, and the source does not"
_NO_POLL = "0" * 32


class KeyFinding(msgspec.Struct, frozen=True):
    kind: str
    scope: str
    key: dict[str, str] | None
    detail: str


class Findings:
    def __init__(self, feed: Feed) -> None:
        self.rows = 0
        self.keyless = 0
        self._feed = feed
        self._by_key: dict[bytes, list[tuple[str, str]]] = {}
        self._moved = 0

    def add(self, kind: str, key: bytes, detail: str) -> None:
        """Note a finding for a key. `KEYLESS` stands for a whole partition."""
        of_key = self._by_key.setdefault(key, [])
        if kind == "undelivered":  # it says all that "quarantined" does
            of_key[:] = [item for item in of_key if item[0] != "quarantined"]
        of_key.append((kind, detail))

    def excuse(self, keys: Iterable[bytes]) -> None:
        """Drop the findings of these keys, which had a delta while we were reading."""
        self._moved += sum(self._by_key.pop(key, None) is not None for key in keys)

    def __iter__(self) -> Iterator[KeyFinding]:
        for key, of_key in sorted(self._by_key.items()):
            scope, parts = ("", None) if key == KEYLESS else decode_key(key)
            named = dict(zip(self._feed.key, parts, strict=False)) if parts else None
            yield from (KeyFinding(kind, scope, named, detail) for kind, detail in of_key)

    def discrepancies(self) -> Iterator[KeyFinding]:
        return (finding for finding in self if finding.kind in DISCREPANCIES)

    def summary(self) -> dict[str, Any]:
        counts = Counter(kind for of_key in self._by_key.values() for kind, _ in of_key)
        return {
            "feed": self._feed.name,
            "ok": not any(counts[kind] for kind in DISCREPANCIES),
            "rows": self.rows,
            **{kind: counts[kind] for kind in (*DISCREPANCIES, *SET_APART)},
            "keyless": self.keyless,
            "moved": self._moved,
        }


class _Row(msgspec.Struct, array_like=True, gc=False):
    """A key's latest row, in the ledger or at the source. One that is deleted has no digest."""

    digest: bytes | None
    order: str | None = None
    payload_sha256: str | None = None
    problem: str | None = None
    content: bytes = b""


_NO_ORDER = rank(None)
_NO_STAMP = Stamp()
_scope_of = attrgetter("scope")
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(_Row).decode


def reconcile(feed: Feed, mode: Mode, stop: threading.Event, *, documents: bool) -> Findings:
    """Compare the source, the ledger and the state. It writes nothing, and takes no lease."""
    if documents and not feed.documents:
        raise SettingsError(f"{feed.path}: --documents needs a [documents] table")
    with mode.open_database() as database, closing(open_source(feed)) as source:
        findings = _Reconciliation(feed, database, source, stop, documents).run(mode)
        for settings in (each for each in feed.sink if isinstance(each, SqlSettings)):
            sink = make_sink(settings, SinkContext(feed, mode, Deadline(stop=stop)))
            try:
                wrong = sink.compare(database)
            except StreamsError as error:
                wrong = [(KEYLESS, f"cannot be compared: {error}")]
            for key, fault in wrong:
                findings.add("sink", key, f"the table of the sink {settings.name} {fault}")
        return findings


def _of_partition(
    database: Database,
    epoch: Epoch,
    partition: PartitionId,
    last: Mapping[PartitionId, Sequence[int]],
) -> Iterator[KeyPage]:
    """Each key's last delta, for the keys that are on this partition now."""
    for stored_at, seqs in last.items():
        if stored_at != partition and stored_at.epoch == epoch.number:
            continue
        for page in pages.holding(database, stored_at, seqs):
            deltas = gates.outward(database, pages.deltas_in(database, stored_at, page))
            if stored_at != partition:
                deltas = list(lineage.routed_to(epoch, partition.number, deltas))
            for scope, same_scope in groupby(sorted(deltas, key=_scope_of), _scope_of):
                ours = list(same_scope)
                yield KeyPage(scope, [delta.key_bytes for delta in ours], ours)


class _Reconciliation:
    def __init__(
        self, feed: Feed, database: Database, source: Source, stop: threading.Event, fetch: bool
    ) -> None:
        self._feed = feed
        self._database = database
        self._source = source
        self._stop = stop
        self._epoch = epochs.required(database, feed.name)
        self._epoch.check(feed)
        self._comparer = CompiledPolicy(feed.policy)
        self._validator = open_validator(feed)
        self._documents = open_documents(feed, source) if fetch else None
        self._held: dict[bytes, str] = {}
        self._partial: set[str] = set()
        """The scopes whose source lists only some of its rows."""
        self._quarantined: dict[bytes, tuple[bytes, str]] = {}
        self._findings = Findings(feed)
        self._keyer = Keyer(_NO_POLL, "", feed.key, feed.limits.row_bytes, self._comparer.text)
        self._ledger = DigestMap()
        """The digest of each key's last row, under today's policy."""
        self._stamped = DiskMap()
        """The last rows that have an `order` or a document."""
        self._reached: dict[str, Rank] = {}
        """For each scope in the ledger, its highest `order`."""
        now, window = datetime.now(UTC), feed.window
        self._days = window.days(now) if window else {}
        self._window = window and KeyWindow(window.at(now), list(feed.key), feed.policy.date_order)

    def run(self, mode: Mode) -> Findings:
        database, epoch, listed = (
            self._database,
            self._epoch,
            ScopeList(self._feed, self._database).listed(),
        )
        seqs = entries.head_seqs(database, epoch)
        last = lineage.last_seqs(database, epoch, seqs, deleted=True)
        with DiskQueue[tuple[list[bytes], list[bytes]]]() as digests:  # one map in memory at a time
            for partition in epoch.partition_ids:
                noted = self._noting(_of_partition(database, epoch, partition, last), digests)
                with mode.open_states(database, epoch) as states:
                    given = states[partition.number], partition, noted, listed, self._comparer.id
                    wrong = check_state(database, *given, has_rows="differ" in mode.stages)
                for key, detail in wrong:
                    self._findings.add("state", key, detail)
            for page in digests:
                self._ledger.update(*page)
        self._note_quarantined()
        for scope in listed:
            self._compare(scope)
        self._note_unserved(set(listed))
        for partition, seq in zip(epoch.partition_ids, seqs, strict=True):
            for later in entries.deltas_after(database, partition, seq):
                self._findings.excuse(delta.key_bytes for delta in later)
        if self._feed.cursor:
            self._note_undelivered()
        if self._feed.documents:
            self._check_store()
        return self._findings

    def _noting(
        self, last: Iterator[KeyPage], digests: DiskQueue[tuple[list[bytes], list[bytes]]]
    ) -> Iterator[KeyPage]:
        """Pass the pages on, and keep what the source is to be compared with."""
        waiting: deque[KeyPage] = deque()

        def blocks() -> Iterator[RowBlock]:
            for page in last:
                waiting.append(page)
                yield RowBlock([delta.after.encode() for delta in page.deltas if delta.after])

        for block, keyed in shared_map(self._keyer, blocks(), self._keyer.weight):
            page, hashed = waiting.popleft(), zip(block.records, keyed.fingerprints, strict=True)
            live = (digest[:DIGEST_BYTES] or self._digest(row) for row, digest in hashed)
            of_keys = [next(live) if delta.after else GONE for delta in page.deltas]
            digests.add((page.keys, of_keys), sum(map(len, page.keys)) + 100 * len(of_keys))
            stamped = {
                key: _Row(
                    None, delta.order, delta.document.payload_sha256 if delta.document else None
                )
                for key, delta in zip(page.keys, page.deltas, strict=True)
                if delta.order is not None or delta.document
            }
            self._stamped.update(zip(stamped, map(_pack, stamped.values()), strict=True))
            ranks = (self._rank(row.order) for row in stamped.values())
            self._reached[page.scope] = max([self._reached.get(page.scope, _NO_ORDER), *ranks])
            yield page

    def _note_unserved(self, listed: set[str]) -> None:
        """Note the ledger's live keys that no scope's source gave."""
        held = holds.in_force(holds.events(self._database, self._feed.name))
        for key in chain.from_iterable(self._ledger.unseen()):
            if (scope := decode_key(key)[0]) not in listed:
                kind = "held" if key in held else "extra"
                self._findings.add(kind, key, "the feed no longer lists its scope")
            elif scope in self._partial or (self._window and not self._window.covers(key)):
                continue
            elif key in self._held:
                self._findings.add("held", key, self._held[key])
            else:
                self._findings.add("extra", key, _ONLY_IN_LEDGER)

    def _note_undelivered(self) -> None:
        for subject in quarantine.listed(self._database, self._epoch):
            row = subject.latest
            key = encode_key(row.scope, row.key.values()) if row.key else KEYLESS
            self._findings.add("undelivered", key, f"it was quarantined: {row.reason}")

    def _note_quarantined(self) -> None:
        """The rows that the poller could not deliver, though nothing in them shows it."""
        if not self._feed.documents:
            return
        for subject in quarantine.subjects(self._database, self._epoch):
            item, cursor = subject.latest, bool(self._feed.cursor)
            if item.key and not quarantine.is_fixed(self._database, subject, cursor=cursor):
                key = encode_key(item.scope, item.key.values())
                with suppress(BadRow):
                    self._quarantined[key] = self._digest(item.raw), item.reason

    def _digest(self, row: bytes) -> bytes:
        return self._comparer.fingerprint(self._comparer.view_of(row))[:DIGEST_BYTES]

    def _rank(self, order: str | None) -> Rank:
        return _NO_ORDER if order is None else rank(order, self._feed.policy.date_order or "dmy")

    def _compare(self, scope: str) -> None:
        reading = self._reading(scope)
        if memory := ScopeRecord(self._database, self._epoch, scope).read():
            reading = replace(reading, spellings=memory.spellings, memory=memory.source)
        self._held |= legal_holds(self._feed, self._database, reading)
        erased = KeptOut(ReadOnlyDatabase(self._database), self._epoch, scope)
        erased.read_erased()
        reached = self._reached.get(scope, _NO_ORDER)
        for key, theirs, ours in self._paired(reading):
            aside = self._quarantined.get(key)
            same_order = self._rank(theirs.order) == self._rank(ours.order)
            drifted = self._feed.cursor and same_order
            if key in erased:
                self._held.setdefault(key, "it was erased")
            if key in self._held:
                self._findings.add("held", key, self._held[key])
            elif theirs.problem:
                self._findings.add("quarantined", key, theirs.problem)
            elif theirs.digest == ours.digest:
                # A row that only moved on in `order` gave no delta, and has another document key.
                if ours.payload_sha256 and same_order and theirs.content:
                    self._check_document(key, theirs.content, ours.payload_sha256, scope)
            elif aside and aside[0] == theirs.digest and not drifted:
                self._findings.add("quarantined", key, aside[1])
            elif self._rank(theirs.order) > reached:
                self._findings.add("pending", key, "it lies beyond the cursor")
            elif theirs.digest is None:
                self._findings.add("extra", key, _ONLY_IN_LEDGER)
            elif ours.digest is None:
                self._findings.add("missing", key, "the source has it, and the ledger does not")
            else:
                how = "while its `order` value stayed" if drifted else "from the ledger's"
                self._findings.add("differing", key, f"the source's row has changed {how}")

    def _paired(self, reading: ReadRequest) -> Iterator[tuple[bytes, _Row, _Row]]:
        """The source's row and the ledger's, for each key on which they may not simply agree.

        The first row with each key counts or, on a cursor feed, the latest.
        """
        if self._feed.cursor:
            for page in self._latest(self._read(reading)).pages():
                theirs = dict(zip(page, map(_unpack, page.values()), strict=True))
                yield from self._with_ours(theirs, self._ledger.see(list(page)))
            return
        for rows in self._read(reading):
            digests = self._ledger.see(rows.keys)
            agree = map(bytes.startswith, rows.fingerprints or [], digests)
            others = {*compress(count(), map(not_, agree)), *rows.stamps}
            indexes = range(len(digests)) if self._documents else sorted(others)
            firsts = [index for index in indexes if digests[index] != SEEN]
            theirs = {rows.keys[index]: self._row(rows, index) for index in firsts}
            yield from self._with_ours(theirs, [digests[index] for index in firsts])

    def _with_ours(
        self, theirs: dict[bytes, _Row], digests: list[bytes]
    ) -> Iterator[tuple[bytes, _Row, _Row]]:
        stamped = self._stamped.get(list(theirs))
        for (key, row), digest in zip(theirs.items(), digests, strict=True):
            ours = _unpack(stamped[key]) if key in stamped else _Row(None)
            ours.digest = None if digest in (ABSENT, GONE) else digest
            yield key, row, ours

    def _row(self, rows: Rows, index: int) -> _Row:
        stamp = rows.stamps.get(index, _NO_STAMP)
        digest = (rows.fingerprints or [])[index][:DIGEST_BYTES] or None
        content = rows.contents[index] if self._documents else b""
        return _Row(digest, stamp.order, None, stamp.reason, content)

    def _latest(self, blocks: Iterator[Rows]) -> DiskMap:
        served = DiskMap()
        for rows in blocks:
            met = served.get(rows.keys)
            for index, key in enumerate(rows.keys):
                row = self._row(rows, index)
                if key not in met or self._rank(row.order) > self._rank(_unpack(met[key]).order):
                    met[key] = _pack(row)
            served.update(met.items())
        return served

    def _reading(self, scope: str) -> ReadRequest:
        cursor = self._feed.cursor.start if self._feed.cursor else None
        deadline = time.monotonic() + self._feed.limits.poll_time
        return ReadRequest(scope, deadline, cursor=cursor, stop=self._stop, days=self._days)

    def _read(self, reading: ReadRequest) -> Iterator[Rows]:
        """Count the source's rows, and yield those that have a key."""
        batcher = RowBatcher(
            self._feed, reading, _NO_POLL, self._held, self._validator, hashes=True
        )
        for event in batcher.from_source(self._source.read(reading)):
            reading.check()
            if isinstance(event, Contradiction):
                raise PollFailed(f"the source contradicts itself, so try again: {event.reason}")
            if isinstance(event, Partial):
                self._partial.add(reading.scope)
            if not isinstance(event, Batch):
                continue
            rows = event.rows
            self._findings.rows += len(rows.keys)
            self._findings.keyless += (keyless := rows.keys.count(KEYLESS))
            yield rows.only(list(compress(count(), rows.keys))) if keyless else rows

    def _check_document(self, key: bytes, row: bytes, expected: str, scope: str) -> None:
        assert self._documents is not None
        reading = self._reading(scope)
        reading.check()
        try:
            actual = self._documents.hash_at_source(row, reading)
        except BadRow as error:
            return self._findings.add("document_drift", key, str(error))
        if actual != expected:
            detail = f"the source now serves {actual}, where the ledger has {expected}"
            self._findings.add("document_drift", key, detail)

    def _check_store(self) -> None:
        """Check every document that the epoch's entries name, not only the latest."""
        hash_at = lru_cache(maxsize=10_000)(DocumentStore(self._feed).hash_at)
        line = lineage.of(self._database, self._epoch)
        for partition in (partition for epoch in line for partition in epoch.partition_ids):
            for page in entries.deltas_after(self._database, partition, 0):
                for delta in page:
                    self._reading("").check()
                    document = None if delta.content_erased else delta.document
                    if document and (actual := hash_at(document.place)) != document.payload_sha256:
                        what = "does not match its hash" if actual else "is not in the store"
                        self._findings.add("document", delta.key_bytes, f"{document.place} {what}")
