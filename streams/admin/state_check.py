"""Whether a differ's state is what the ledger's entries add up to."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from streams.admin.findings import Findings
from streams.core.protocol.checkpoint import Entry, StateDamaged, StoredState
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import POLICY_ID_BYTES
from streams.service.deadline import Deadline
from streams.stages.differ.dry_run import read_beside_differ
from streams.store.db.database import Database
from streams.store.ledger import entries

CATCH_UP_SECONDS = 15
_CHUNK_KEYS = 200


def check_state(
    database: Database,
    state: StoredState,
    place: PartitionId,
    last: Iterator[DeltaRecord],
    scopes: Iterable[str],
    found: Findings,
) -> None:
    """`last` is each key's last delta, and is read to its end.

    A running differ changes the state meanwhile. We return once the ledger has those changes too,
    so that the caller can excuse their keys.
    """
    head = entries.head(database, place).seq
    reached = _awaited(lambda: state.load().seq, head)
    try:
        wrong = list(_differences(state, last, scopes))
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
    state: StoredState, last: Iterator[DeltaRecord], scopes: Iterable[str]
) -> Iterator[tuple[bytes, str]]:
    # By `hash`, for memory: at worst, a stray key whose hash collides goes unreported.
    known: dict[str, set[int]] = {scope: set() for scope in scopes}
    while chunk := list(islice(last, _CHUNK_KEYS)):
        by_scope: defaultdict[str, list[DeltaRecord]] = defaultdict(list)
        for delta in chunk:
            by_scope[delta.scope].append(delta)
        for scope, deltas in by_scope.items():
            keys = [delta.key_bytes for delta in deltas]
            known.setdefault(scope, set()).update(map(hash, keys))
            for key, delta, entry, digest in zip(
                keys, deltas, *_read(state, scope, keys), strict=True
            ):
                if entry != Entry.after(delta) or not _may_cache(digest, delta):
                    yield key, f"the differ's state does not match its entry, seq {delta.seq}"
    for scope, keys_known in known.items():
        scan = state.keys_since(scope, 0)
        for key in {key for keys in scan for key in keys if hash(key) not in keys_known}:
            yield key, "the differ's state has it, and the ledger does not"


def _may_cache(digest: bytes | None, delta: DeltaRecord) -> bool:
    """A live key's digest may have been taken again, under a later policy."""
    if digest is None or delta.digest is None:
        return digest == delta.digest
    return digest == delta.digest or not digest.startswith(delta.digest[:POLICY_ID_BYTES])


def _read(
    state: StoredState, scope: str, keys: list[bytes]
) -> tuple[list[Entry | None], list[bytes | None]]:
    return read_beside_differ(state, lambda at: (at.entries(scope, keys), at.digests(scope, keys)))
