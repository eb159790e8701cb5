"""Which entries an erasure covers. Only those may be blank."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from streams.core.protocol.chain import Decision
from streams.core.protocol.records import DeltaRecord, ErasedDelta
from streams.core.rows.keys import encode_key

EXCLUDED, MADE, LIFTED = "key.excluded", "erasure.made", "erasure.lifted"
"""The kinds of decision: a key is kept out of polls, its content is removed, it is let in again."""


class Cover(msgspec.Struct, frozen=True):
    """One key's entries in one epoch, up to `seq`."""

    epoch: int
    partition: int
    scope: str
    key: dict[str, str]
    seq: int


class Coverage:
    def __init__(self, decisions: Iterable[Decision] = ()) -> None:
        self._last_seqs: dict[tuple[int, int, bytes], int] = {}
        for decision in decisions:
            self.add(decision)

    def add(self, decision: Decision) -> None:
        """Take in a decision, if it is an erasure. One that cannot be read covers nothing."""
        if decision.kind == MADE:
            with suppress(msgspec.DecodeError):
                for cover in msgspec.convert(decision.statement.detail.get("covers"), list[Cover]):
                    at = _at(cover)
                    self._last_seqs[at] = max(cover.seq, self._last_seqs.get(at, 0))

    def has(self, entry: Cover | DeltaRecord) -> bool:
        return bool(self._last_seqs) and 0 < entry.seq <= self._last_seqs.get(_at(entry), 0)

    def applied(self, deltas: list[DeltaRecord]) -> list[DeltaRecord]:
        """These deltas as the ledger now has them, for copies that were read from a topic."""
        if not self._last_seqs:
            return deltas
        return [ErasedDelta.of(delta) if self.has(delta) else delta for delta in deltas]


def _at(entry: Cover | DeltaRecord) -> tuple[int, int, bytes]:
    return entry.epoch, entry.partition, encode_key(entry.scope, entry.key.values())
