"""Whether a differ's state is what the ledger's entries add up to."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import and_, not_
from typing import NamedTuple

import msgspec

from streams.core.protocol.checkpoint import Entry, StateDamaged, StoredState
from streams.core.protocol.digests import ABSENT, GONE, UNPROVEN, DigestMap
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.core.rows.keys import KEYLESS
from streams.service.deadline import Deadline
from streams.stages.differ.dry_run import (
    read_beside_differ,
    segments_beside_differ,
)
from streams.store.db.database import Database
from streams.store.ledger import entries

CATCH_UP_SECONDS = 15


class KeyPage(NamedTuple):
    """Some keys of one scope, and their last deltas."""

    scope: str
    keys: list[bytes]
    deltas: list[DeltaRecord]


def check_state(
    database: Database,
    state: StoredState,
    partition: PartitionId,
    last: Iterator[KeyPage],
    scopes: Iterable[str],
    policy_id: bytes,
    *,
    has_rows: bool,
) -> list[tuple[bytes, str]]:
    """The keys that are wrong, each with what is wrong. `KEYLESS` stands for the whole partition.

    `last` is each key's last delta, and is read to its end. A state that `has_rows` keeps copies
    of them, and does not just point into the ledger.

    A running differ changes the state meanwhile. We return once the ledger has those changes too,
    so that the caller can excuse their keys.
    """
    head = entries.head(database, partition).seq
    reached = _awaited(lambda: state.load().seq, head)
    try:
        wrong = list(_differences(state, last, scopes, policy_id, has_rows))
    except StateDamaged as error:
        wrong = [(KEYLESS, f"{error}: a differ rebuilds them when it next needs them")]
        deque(last, maxlen=0)
    seq = state.load().seq
    where = f"on partition {partition.number}"
    if reached < head:
        detail = f"{where} the state is at seq {reached}, and the ledger at {head}: run a differ"
        return [(KEYLESS, detail)]
    if (head := _awaited(lambda: entries.head(database, partition).seq, seq)) < seq:
        detail = f"{where} the ledger is at seq {head}, and the state at {seq}: run a ledger writer"
        return [(KEYLESS, detail)]
    return wrong


def _awaited(read: Callable[[], int], wanted: int) -> int:
    for _ in Deadline.after(CATCH_UP_SECONDS).tries(0.1):
        if (seq := read()) >= wanted:
            break
    return seq


def _differences(
    state: StoredState,
    last: Iterator[KeyPage],
    scopes: Iterable[str],
    policy_id: bytes,
    has_rows: bool,
) -> Iterator[tuple[bytes, str]]:
    digests, loaded = DigestMap(), set()

    def load(scope: str) -> None:
        if scope not in loaded:
            digests.load(segments_beside_differ(state, scope), policy_id)
            loaded.add(scope)

    policy = policy_id.hex()
    for scope, keys, deltas in last:
        load(scope)
        is_sound = list(map(_may_be_digest, digests.see(keys), deltas, repeat(policy)))
        if has_rows:
            stored = read_beside_differ(state, partial(state.entries, scope, keys))
            is_sound = list(map(and_, is_sound, map(_is_entry_of, stored, deltas)))
        for key, delta in compress(zip(keys, deltas, strict=True), map(not_, is_sound)):
            yield key, f"the differ's state does not match its entry, seq {delta.seq}"
    for scope in scopes:
        load(scope)
    for key in chain.from_iterable(digests.unseen()):
        yield key, "the differ's state has it, and the ledger does not"


def _is_entry_of(entry: Entry | None, delta: DeltaRecord) -> bool:
    return entry is not None and msgspec.structs.replace(entry, seq=None) == Entry.after(delta)


def _may_be_digest(digest: bytes, delta: DeltaRecord, policy_id: str) -> bool:
    """A live key's digest may have been taken again, under another policy than its delta's."""
    if (digest in (GONE, ABSENT)) != (delta.fingerprint is None):
        return False
    if delta.fingerprint is None or digest == UNPROVEN or delta.policy_id != policy_id:
        return True
    return delta.fingerprint.startswith(digest.hex())
