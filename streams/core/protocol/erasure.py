"""What a feed's erasures say: which keys are kept out, and which entries may be blank."""

import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec

from streams.core.errors import BadRow
from streams.core.protocol.chain import Decision
from streams.core.protocol.records import ERASURE_POLL, DeltaRecord, Quarantined
from streams.core.rows.canonical import parse
from streams.core.rows.keys import encode_key, key_of

EXCLUDED, MADE, LIFTED = "key.excluded", "erasure.made", "erasure.lifted"
"""The kinds of decision: a key is kept out of polls, its content is removed, it is let in again."""
RECALLED = "erasure.recalled"
"""A restored ledger has learned of an erasure whose key it knows only by its hash."""
KINDS = EXCLUDED, MADE, LIFTED, RECALLED
_NOT_KEPT = "the row has no readable key, and holds an erased one, so its content is not kept"


def key_hash(key: bytes) -> str:
    return sha256(key).hexdigest()


class Exclusion(msgspec.Struct, frozen=True):
    """A key that is kept out of polls, because it was erased."""

    scope: str
    key: dict[str, str]
    at: str = ""
    by: str = ""
    reason: str = ""

    @classmethod
    def of(cls, decision: Decision) -> "Exclusion":
        said = decision.statement
        key = msgspec.convert(said.detail["key"], dict[str, str])
        return cls(said.detail["scope"], key, said.at, said.by, said.reason)

    @property
    def key_bytes(self) -> bytes:
        return encode_key(self.scope, self.key.values())

    def is_key_of(self, row: bytes) -> bool:
        with suppress(BadRow):
            return key_of(parse(row), self.scope, list(self.key)) == self.key_bytes
        return False

    def is_named_in(self, text: bytes) -> bool:
        """Whether a row without a readable key may be this key's: it has each part as a word."""
        return all(
            part in text and re.search(rb"(?<!\w)%b(?!\w)" % re.escape(part), text)
            for part in map(str.encode, self.key.values())
        )

    def may_own(self, record: Quarantined) -> bool:
        if record.key:
            is_ours = record.key == self.key or self.is_key_of(record.raw)
            return record.scope == self.scope and is_ours
        return record.scope in (self.scope, "") and self.is_named_in(record.raw)


class Cover(msgspec.Struct, frozen=True):
    """One key's entries in one epoch, up to `seq`."""

    epoch: int
    partition: int
    scope: str
    key: dict[str, str]
    seq: int


class Coverage:
    """The entries that chained erasures cover. Only those may be stored blank."""

    def __init__(self) -> None:
        self._last_seqs: dict[tuple[int, int, bytes], int] = {}
        self.keys: set[bytes] = set()

    def add(self, decision: Decision) -> None:
        """Take in a decision, if it is an erasure. One that cannot be read covers nothing."""
        if decision.kind == MADE:
            with suppress(msgspec.DecodeError):
                for cover in msgspec.convert(decision.statement.detail.get("covers"), list[Cover]):
                    at = _at(cover)
                    self._last_seqs[at] = max(cover.seq, self._last_seqs.get(at, 0))
                    self.keys.add(at[2])

    def has(self, entry: Cover | DeltaRecord) -> bool:
        return bool(self._last_seqs) and 0 < entry.seq <= self._last_seqs.get(_at(entry), 0)


def _at(entry: Cover | DeltaRecord) -> tuple[int, int, bytes]:
    return entry.epoch, entry.partition, encode_key(entry.scope, entry.key.values())


class Erasures:
    """What one feed's decisions of `KINDS` add up to. Give them in their order."""

    def __init__(self) -> None:
        self.last: Decision | None = None
        self.coverage = Coverage()
        self.excluded: dict[bytes, Exclusion] = {}
        self.lifted: dict[bytes, Exclusion] = {}
        """The keys that were let in again, each with when."""
        self.hashes: set[str] = set()
        """The keys that are kept out, but have not been met since a restore, by `key_hash`."""

    def add(self, decision: Decision) -> None:
        """Take in the next decision. `verify` names one that cannot be read."""
        self.last = decision
        self.coverage.add(decision)
        with suppress(msgspec.DecodeError, KeyError):
            if decision.kind == RECALLED:
                self.hashes.add(decision.statement.detail["key_sha256"])
            elif decision.kind in (EXCLUDED, LIFTED):
                exclusion, tables = Exclusion.of(decision), (self.excluded, self.lifted)
                now, before = tables if decision.kind == EXCLUDED else reversed(tables)
                now[exclusion.key_bytes] = exclusion
                before.pop(exclusion.key_bytes, None)
                self.hashes.discard(key_hash(exclusion.key_bytes))

    def since(self, time: str) -> dict[bytes, Exclusion]:
        """The keys whose rows of that time are erased: they are kept out, or were let in later."""
        lifted = {key: lift for key, lift in self.lifted.copy().items() if time <= lift.at}
        return lifted | self.excluded

    def concerns(self, keys: Iterable[bytes]) -> bool:
        """Whether `hides` can be true of a delta with one of these keys."""
        if not (self.excluded or self.coverage.keys):
            return False
        return any(key in self.excluded or key in self.coverage.keys for key in keys)

    def hides(self, delta: DeltaRecord) -> bool:
        """Whether a delta's rows may be neither stored nor handed out."""
        if self.coverage.has(delta):
            return True
        exclusion = self.excluded.get(delta.key_bytes)
        is_excluded = exclusion is not None and exclusion.key == delta.key
        return is_excluded and not delta.poll_id.startswith(ERASURE_POLL)

    def storable(self, record: Quarantined) -> Quarantined | None:
        """What may be kept of a quarantined record.

        A keyless one from after the erasure may be another row's, so the fact of it is kept.
        """
        polled_at = record.polled_at or ""
        if record.key:
            key = encode_key(record.scope, record.key.values())
            is_earlier = key in self.lifted and polled_at < self.lifted[key].at
            return None if is_earlier or key in self.excluded else record
        owners = [key for key in self.since(polled_at).values() if key.may_own(record)]
        if any(polled_at <= owner.at for owner in owners):
            return None
        return msgspec.structs.replace(record, raw=b"", reason=_NOT_KEPT) if owners else record
