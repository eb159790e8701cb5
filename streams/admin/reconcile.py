"""Holding a source against its ledger, and the ledger against the topics and the differ's state."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

import msgspec

from streams.core.errors import BadRow, PollFailed, SettingsError
from streams.core.guard.window import KeyWindow
from streams.core.protocol.checkpoint import Entry, StateDamaged, StoredState
from streams.core.protocol.digests import ABSENT, GONE, UNPROVEN, DigestMap
from streams.core.protocol.messages import Stamp
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.core.rows.instants import Rank, rank
from streams.core.rows.keys import KEYLESS, decode_key, encode_key
from streams.core.rows.policy import CompiledPolicy
from streams.feed.file import Feed
from streams.modes.mode import Mode
from streams.service.deadline import Deadline
from streams.service.disk_map import DiskMap
from streams.sources.formats.items import Contradiction, ReadRequest, Source
from streams.sources.registry import open_source
from streams.stages.differ.dry_run import (
    ReadOnlyDatabase,
    read_beside_differ,
    segments_beside_differ,
)
from streams.stages.poller.batcher import Batch, RowBatcher
from streams.stages.poller.document_store import DocumentStore
from streams.stages.poller.documents import open_documents
from streams.stages.poller.kept_out import KeptOut, legal_holds
from streams.stages.poller.scope_list import ScopeList
from streams.stages.poller.validator import open_validator
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, holds, lineage, timeline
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
)
SET_APART = ("held", "quarantined", "pending")
CATCH_UP_SECONDS = 15
_CHUNK_KEYS = 200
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
        """`KEYLESS` stands for a whole partition."""
        found = self._by_key.setdefault(key, [])
        if kind == "undelivered":  # it says all that "quarantined" does
            found[:] = [item for item in found if item[0] != "quarantined"]
        found.append((kind, detail))

    def excuse(self, keys: Iterable[bytes]) -> None:
        """These keys had a delta while we were reading, so nothing can be said of them."""
        self._moved += sum(self._by_key.pop(key, None) is not None for key in keys)

    def __iter__(self) -> Iterator[KeyFinding]:
        for key, found in sorted(self._by_key.items()):
            scope, parts = ("", None) if key == KEYLESS else decode_key(key)
            named = dict(zip(self._feed.key, parts, strict=False)) if parts else None
            yield from (KeyFinding(kind, scope, named, detail) for kind, detail in found)

    def discrepancies(self) -> Iterator[KeyFinding]:
        return (found for found in self if found.kind in DISCREPANCIES)

    def summary(self) -> dict[str, Any]:
        counts = Counter(kind for found in self._by_key.values() for kind, _ in found)
        return {
            "feed": self._feed.name,
            "ok": not any(counts[kind] for kind in DISCREPANCIES),
            "rows": self.rows,
            **{kind: counts[kind] for kind in (*DISCREPANCIES, *SET_APART)},
            "keyless": self.keyless,
            "moved": self._moved,
        }


def check_state(
    database: Database,
    state: StoredState,
    place: PartitionId,
    last: Iterator[DeltaRecord],
    scopes: Iterable[str],
    policy_id: bytes,
    found: Findings,
) -> None:
    """`last` is each key's last delta, and is read to its end.

    A running differ changes the state meanwhile. We return once the ledger has those changes too,
    so that the caller can excuse their keys.
    """
    head = entries.head(database, place).seq
    reached = _awaited(lambda: state.load().seq, head)
    try:
        wrong = list(_differences(state, last, scopes, policy_id))
    except StateDamaged as error:
        wrong = [(KEYLESS, f"{error}: a differ rebuilds them when it next needs them")]
        deque(last, maxlen=0)
    seq = state.load().seq
    where = f"on partition {place.partition}"
    if reached < head:
        detail = f"{where} the state is at seq {reached}, and the ledger at {head}: run a differ"
        found.add("state", KEYLESS, detail)
    elif (head := _awaited(lambda: entries.head(database, place).seq, seq)) < seq:
        detail = f"{where} the ledger is at seq {head}, and the state at {seq}: run a ledger writer"
        found.add("state", KEYLESS, detail)
    else:
        for key, detail in wrong:
            found.add("state", key, detail)


def _awaited(read: Callable[[], int], wanted: int) -> int:
    for _ in Deadline.after(CATCH_UP_SECONDS).tries(0.1):
        if (seq := read()) >= wanted:
            break
    return seq


def _differences(
    state: StoredState, last: Iterator[DeltaRecord], scopes: Iterable[str], policy_id: bytes
) -> Iterator[tuple[bytes, str]]:
    digests, loaded = DigestMap(), set()

    def load(scope: str) -> None:
        if scope not in loaded:
            digests.load(segments_beside_differ(state, scope), policy_id)
            loaded.add(scope)

    while chunk := list(islice(last, _CHUNK_KEYS)):
        by_scope: defaultdict[str, list[DeltaRecord]] = defaultdict(list)
        for delta in chunk:
            by_scope[delta.scope].append(delta)
        for scope, deltas in by_scope.items():
            load(scope)
            keys = [delta.key_bytes for delta in deltas]
            stored = read_beside_differ(state, partial(state.entries, scope, keys))
            for key, delta, entry, digest in zip(
                keys, deltas, stored, digests.see(keys), strict=True
            ):
                matches = entry and msgspec.structs.replace(entry, seq=None) == Entry.after(delta)
                if not (matches and _may_be_digest(digest, delta, policy_id)):
                    yield key, f"the differ's state does not match its entry, seq {delta.seq}"
    for scope in scopes:
        load(scope)
    for key in chain.from_iterable(digests.unseen()):
        yield key, "the differ's state has it, and the ledger does not"


def _may_be_digest(digest: bytes, delta: DeltaRecord, policy_id: bytes) -> bool:
    """A live key's digest may have been taken again, under another policy than its delta's."""
    if (digest in (GONE, ABSENT)) != (delta.fingerprint is None):
        return False
    if delta.fingerprint is None or digest == UNPROVEN or delta.policy_id != policy_id.hex():
        return True
    return delta.fingerprint.startswith(digest.hex())


class _Row(msgspec.Struct, array_like=True, gc=False):
    """A key's latest row, in the ledger or at the source. One that is deleted has no digest."""

    digest: bytes | None
    order: str | None = None
    payload_sha256: str | None = None
    problem: str | None = None
    content: bytes = b""


_ABSENT = _Row(None)
_NO_ORDER = rank(None)
_NO_STAMP = Stamp()
_NOTED_AT_ONCE = 1000
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(_Row).decode


def reconcile(feed: Feed, mode: Mode, stop: threading.Event, *, documents: bool) -> Findings:
    """It writes nothing, takes no lease, and may run beside the stages."""
    if documents and not feed.documents:
        raise SettingsError(f"{feed.path}: --documents needs a [documents] table")
    with mode.open_database() as database, closing(open_source(feed)) as source:
        return _Reconciliation(feed, database, source, stop, documents).run(mode)


def _of_partition(
    database: Database, epoch: Epoch, place: PartitionId, last: Mapping[PartitionId, Sequence[int]]
) -> Iterator[DeltaRecord]:
    """Each key's last delta, for the keys that are on this partition now."""
    for its, seqs in last.items():
        if its == place or its.epoch < epoch.number:
            deltas = (entry.delta for entry in timeline.at_seqs(database, its, seqs))
            yield from deltas if its == place else lineage.routed_to(epoch, place.partition, deltas)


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
        self._quarantined: dict[bytes, tuple[bytes, str]] = {}
        self._found = Findings(feed)
        self._ledger = DiskMap()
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
        seqs = timeline.seqs_before(database, epoch, None)
        last = lineage.last_seqs(database, epoch, seqs, deleted=True)
        for place in epoch.places:
            noted = self._noting(_of_partition(database, epoch, place, last))
            with mode.open_states(database, epoch) as states:
                state, policy_id = states[place.partition], self._comparer.id
                check_state(database, state, place, noted, listed, policy_id, self._found)
        self._note_quarantined()
        for scope in listed:
            self._compare(scope)
        held = holds.in_force(holds.events(database, self._feed.name))
        unlisted = sorted(self._reached.keys() - set(listed))
        for known in (page for scope in unlisted for page in self._ledger.pages(scope)):
            for key in (key for key, packed in known.items() if _unpack(packed).digest):
                kind = "held" if key in held else "extra"
                self._found.add(kind, key, "the feed no longer lists its scope")
        for place, seq in zip(epoch.places, seqs, strict=True):
            for page in entries.deltas_after(database, place, seq):
                self._found.excuse(delta.key_bytes for delta in page)
        if self._feed.cursor:
            self._note_undelivered()
        if self._feed.documents:
            self._check_store()
        return self._found

    def _noting(self, deltas: Iterator[DeltaRecord]) -> Iterator[DeltaRecord]:
        while chunk := list(islice(deltas, _NOTED_AT_ONCE)):
            self._ledger.update(map(self._noted, chunk))
            yield from chunk

    def _noted(self, delta: DeltaRecord) -> tuple[bytes, bytes]:
        digest = self._digest(delta.after.encode()) if delta.after else None
        payload = delta.document.payload_sha256 if delta.document else None
        reached = self._reached.get(delta.scope, _NO_ORDER)
        self._reached[delta.scope] = max(reached, self._rank(delta.order))
        return delta.key_bytes, _pack(_Row(digest, delta.order, payload))

    def _note_undelivered(self) -> None:
        for subject in quarantine.listed(self._database, self._epoch):
            row = subject.latest
            key = encode_key(row.scope, row.key.values()) if row.key else KEYLESS
            self._found.add("undelivered", key, f"it was quarantined: {row.reason}")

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
        return self._comparer.fingerprint(self._comparer.view_of(row))

    def _rank(self, order: str | None) -> Rank:
        return _NO_ORDER if order is None else rank(order, self._feed.policy.date_order or "dmy")

    def _compare(self, scope: str) -> None:
        reading = self._reading(scope)
        if memory := ScopeRecord(self._database, self._epoch, scope).read():
            reading = replace(reading, spellings=memory.spellings, memory=memory.source)
        self._held = legal_holds(self._feed, self._database, reading)
        erased = KeptOut(ReadOnlyDatabase(self._database), self._epoch, scope)
        erased.read_erased()
        reached = self._reached.get(scope, _NO_ORDER)
        for key, theirs, ours in self._paired(scope, self._read(reading)):
            aside = self._quarantined.get(key)
            same_order = self._rank(theirs.order) == self._rank(ours.order)
            drifted = self._feed.cursor and same_order
            if key in erased:
                self._held.setdefault(key, "it was erased")
            if key in self._held:
                self._found.add("held", key, self._held[key])
            elif theirs.problem:
                self._found.add("quarantined", key, theirs.problem)
            elif theirs.digest == ours.digest:
                # A row that only moved on in `order` gave no delta, and has another document key.
                if ours.payload_sha256 and same_order and theirs.content:
                    self._check_document(key, theirs.content, ours.payload_sha256, scope)
            elif aside and aside[0] == theirs.digest and not drifted:
                self._found.add("quarantined", key, aside[1])
            elif self._rank(theirs.order) > reached:
                self._found.add("pending", key, "it lies beyond the cursor")
            elif theirs.digest is None:
                self._found.add("extra", key, "the ledger has it, and the source does not")
            elif ours.digest is None:
                self._found.add("missing", key, "the source has it, and the ledger does not")
            else:
                how = "while its `order` value stayed" if drifted else "from the ledger's"
                self._found.add("differing", key, f"the source's row has changed {how}")

    def _paired(self, scope: str, served: DiskMap) -> Iterator[tuple[bytes, _Row, _Row]]:
        """Each key of either side, with the source's row and the ledger's."""
        for page in served.pages():
            known = self._ledger.get(list(page))
            for key, packed in page.items():
                yield key, _unpack(packed), _unpack(known[key]) if key in known else _ABSENT
        for page in self._ledger.pages(scope):
            for key in sorted(page.keys() - served.get(list(page)).keys()):
                if not self._window or self._window.covers(key):
                    yield key, _ABSENT, _unpack(page[key])

    def _reading(self, scope: str) -> ReadRequest:
        cursor = self._feed.cursor.start if self._feed.cursor else None
        deadline = time.monotonic() + self._feed.limits.poll_time
        return ReadRequest(scope, deadline, cursor=cursor, stop=self._stop, days=self._days)

    def _read(self, reading: ReadRequest) -> DiskMap:
        """The first row with each key wins or, on a cursor feed, the latest."""
        batcher = RowBatcher(
            self._feed, reading, _NO_POLL, self._held, self._validator, hashes=True
        )
        served = DiskMap()
        for event in batcher.from_source(self._source.read(reading)):
            reading.check()
            if isinstance(event, Contradiction):
                raise PollFailed(f"the source contradicts itself, so try again: {event.reason}")
            if not isinstance(event, Batch):
                continue
            rows = event.rows
            self._found.rows += len(rows.keys)
            met = served.get(rows.keys)
            for index, key in enumerate(rows.keys):
                stamp = rows.stamps.get(index, _NO_STAMP)
                if key == KEYLESS:
                    self._found.keyless += 1
                elif key not in met or self._rank(stamp.order) > self._rank(
                    _unpack(met[key]).order
                ):
                    content = rows.contents[index] if self._documents else b""
                    digest = (rows.fingerprints or [])[index] or None
                    met[key] = _pack(_Row(digest, stamp.order, None, stamp.reason, content))
            served.update(met.items())
        return served

    def _check_document(self, key: bytes, row: bytes, expected: str, scope: str) -> None:
        assert self._documents is not None
        reading = self._reading(scope)
        reading.check()
        try:
            found = self._documents.hash_at_source(row, reading)
        except BadRow as error:
            return self._found.add("document_drift", key, str(error))
        if found != expected:
            detail = f"the source now serves {found}, where the ledger has {expected}"
            self._found.add("document_drift", key, detail)

    def _check_store(self) -> None:
        """Every document that the epoch's entries name, not only the latest."""
        hash_at = lru_cache(maxsize=10_000)(DocumentStore(self._feed).hash_at)
        line = lineage.of(self._database, self._epoch)
        for place in (place for epoch in line for place in epoch.places):
            for page in entries.deltas_after(self._database, place, 0):
                for delta in page:
                    self._reading("").check()
                    document = None if delta.content_erased else delta.document
                    if document and (found := hash_at(document.place)) != document.payload_sha256:
                        what = "does not match its hash" if found else "is not in the store"
                        self._found.add("document", delta.key_bytes, f"{document.place} {what}")
