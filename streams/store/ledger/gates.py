"""The two gates that make an erasure final: before rows are stored, and before they are handed out.

Both ask the ledger's decisions, so they hold whatever a topic, a backup or a buffer still has.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.erasure import KINDS, MADE, Cover, Erasures, Exclusion
from streams.core.protocol.records import ERASURE_POLL, DeltaRecord, ErasedDelta, Quarantined
from streams.store.db.database import Database
from streams.store.ledger import decisions

TRUSTED_SECONDS = 0.25
"""For how long the outward gate goes by what it last read. `ledger erase` waits that out."""
_MOMENT_SECONDS, _GATED_AT_ONCE = 0.001, 64
_lock = threading.Lock()
_known: WeakKeyDictionary[Database, dict[str, tuple[Erasures, float]]] = WeakKeyDictionary()
"""By ledger and feed, the erasures and when they were read, so that only new ones are read next."""


def erasures_of(database: Database, feed: str, *, within: float = 0) -> Erasures:
    """The feed's erasures as they are now, or were at most `within` seconds ago."""
    now = time.monotonic()
    erasures, read_at = _known.get(database, {}).get(feed) or (Erasures(), -within - 1)
    if now - read_at < within:
        return erasures
    last = erasures.last
    listed = list(decisions.listed(database, feed, *KINDS, after=last.number - 1 if last else 0))
    if last and listed[:1] != [last]:  # the ledger was restored, or a transaction rolled back
        erasures, listed = Erasures(), list(decisions.listed(database, feed, *KINDS))
    with _lock:
        for decision in listed:
            if not erasures.last or decision.number > erasures.last.number:
                erasures.add(decision)
        _known.setdefault(database, {})[feed] = erasures, now
    return erasures


def last_read(database: Database, feed: str) -> Erasures:
    """The feed's erasures as they were last read, for while the ledger is away."""
    return _known.get(database, {}).get(feed, (Erasures(), 0))[0]


def outward(database: Database, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
    """One feed's deltas as they may be handed out now. Call it last, after any wait."""
    if not deltas:
        return deltas
    feed = deltas[0].feed
    erasures = erasures_of(database, feed, within=TRUSTED_SECONDS)
    if not erasures.concerns(delta.key_bytes for delta in deltas):
        return deltas
    if any(erasures.hides(delta) and not erasures.coverage.has(delta) for delta in deltas):
        erasures = erasures_of(database, feed)  # the key may have been let in a moment ago
    return without_erased(erasures, deltas)


def outward_each(database: Database, deltas: list[DeltaRecord]) -> Iterator[DeltaRecord]:
    """The same, one at a time. The rest pass the gate again if the caller has taken its time."""
    given = 0
    while given < len(deltas):
        stale_at = time.monotonic() + _MOMENT_SECONDS
        for delta in outward(database, deltas[given : given + _GATED_AT_ONCE]):
            yield delta
            given += 1
            if time.monotonic() > stale_at:
                break


def without_erased(erasures: Erasures, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
    return [ErasedDelta.of(delta) if erasures.hides(delta) else delta for delta in deltas]


def inward(database: Database, batch: DeltaBatch) -> DeltaBatch:
    """A batch as it may be stored: the rows of erased keys are blank, under a chained erasure."""
    feed = batch.origin.partition.feed
    erasures = erasures_of(database, feed)
    if batch.origin.poll_id.startswith(ERASURE_POLL) or not erasures.concerns(batch.keys):
        return batch
    blank, befores, afters = batch[:], list(batch.befores), list(batch.afters)
    for index, delta in enumerate(batch.records()):
        if erasures.hides(delta):
            befores[index] = afters[index] = None
            if exclusion := erasures.excluded.get(delta.key_bytes):
                cover = Cover(delta.epoch, delta.partition, delta.scope, delta.key, delta.seq)
                chain_covers(database, feed, exclusion, [cover])
    blank.befores, blank.afters = befores, afters
    return blank


def inward_records(database: Database, records: Sequence[Quarantined]) -> list[Quarantined]:
    """What may be stored of one feed's quarantined records."""
    return list(filter(None, map(erasures_of(database, records[0].feed).storable, records)))


def chain_covers(database: Database, feed: str, exclusion: Exclusion, covers: list[Cover]) -> None:
    """Chain that these entries are erased, unless earlier erasures cover them all."""
    with decisions.locked(database, feed):
        if not all(map(erasures_of(database, feed).coverage.has, covers)):
            decide(database, feed, MADE, exclusion, covers=covers)


def decide(database: Database, feed: str, kind: str, about: Exclusion, **more: object) -> None:
    """Chain a decision about an erased key."""
    detail = {"scope": about.scope, "key": about.key, **more}
    decisions.record(
        database, feed, kind, detail, reason=about.reason, by=about.by, subject=about.scope
    )
