"""Builds deltas, a run of them at a time."""

from collections.abc import Iterable
from hashlib import sha256

from streams.core.protocol.chain import DeltaHashes
from streams.core.protocol.checkpoint import Entry
from streams.core.protocol.messages import Stamp
from streams.core.protocol.records import DeltaRecord, Op
from streams.core.rows.keys import key_parts
from streams.core.rows.policy import POLICY_ID_BYTES
from streams.stages.differ.open_poll import OpenPoll

Change = tuple[bytes, int, Entry, bytes | None, bytes | None, list[str], Stamp]
"""Key, source offset, the key's last entry, row, digest, changed fields and stamp.

A delete has no row and no digest.
"""


def build_deltas(
    poll: OpenPoll, partition: int, seq: int, changes: Iterable[Change], carried: DeltaHashes
) -> list[DeltaRecord]:
    """One delta for each change, numbered from the one after `seq`. `carried` is added to."""
    begin, policy_id = poll.begin, poll.policy_id
    feed, epoch, scope, names = begin.feed, begin.epoch, begin.scope, begin.key_fields
    poll_id, polled_at = begin.poll_id, begin.polled_at
    deltas = []
    for key, offset, entry, content, digest, changed, stamp in changes:
        seq += 1
        named = dict(zip(names, key_parts(key)[1:]))  # noqa: B905 (the key has been checked)
        before = entry.row
        before_sha256 = None if before is None else sha256(before.encode()).hexdigest()
        op: Op = "deleted"
        after = after_sha256 = fingerprint = None
        if content is not None and digest is not None:
            op = "new" if before is None else "changed"
            after, after_sha256 = content.decode(), sha256(content).hexdigest()
            fingerprint = digest[POLICY_ID_BYTES:].hex()
        # fmt: off
        delta = DeltaRecord(
            feed, epoch, scope, named, op, entry.version + 1, partition, seq, "", before, after,
            changed, fingerprint, entry.fingerprint, policy_id, poll_id, polled_at, offset,
            stamp.order, stamp.document,
        )
        # fmt: on
        delta.id = delta.id_with(before_sha256, after_sha256)
        deltas.append(delta)
        carried.keys.append(key)
        carried.digests.append(digest)
        carried.befores.append(before_sha256)
        carried.afters.append(after_sha256)
    return deltas
