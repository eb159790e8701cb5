"""What the poller says to the differ, through the snapshots topic or a function call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

Ending = Literal["finished", "not_modified", "failed", "held_back"]


class Window(msgspec.Struct, frozen=True):
    """The days that a snapshot covers, by one of the key's fields."""

    field: str
    start: str | None
    """The midnight at which it opens, with the feed's UTC offset; None for no limit."""
    end: str | None
    """The midnight after its last day."""


class Begin(msgspec.Struct, frozen=True, kw_only=True):
    """Opens a poll. It holds every setting that can reach a delta."""

    feed: str
    epoch: int
    key_fields: list[str]
    poll_id: str
    scope: str
    polled_at: str
    time_allowed_ms: int
    policy: str
    row_bytes: int
    cursor: bool = False
    held: list[bytes] = []
    partitions: int = 1
    """How many partitions the poll is spread over, and so how many reports it gets."""
    window: Window | None = None
    backfilled_at: str | None = None
    """The real time, if `polled_at` is a past time that was given."""
    erase: list[bytes] = []
    """Keys to delete, with deltas that hold nothing of their rows."""
    dropped: list[str] = []
    masked: list[str] = []
    """The fields that `[transform]` has dropped from this poll's rows, and those it has masked."""


class Forecast(msgspec.Struct, frozen=True, kw_only=True):
    """Which deletes the guard expects, by its sample of the known keys."""

    bound: int
    """The sample has the keys whose CRC is below it."""
    missing: bytes
    """The hashes of the sampled keys that the snapshot lacks."""
    slack: int
    """How many other keys may be deleted."""


class End(msgspec.Struct, frozen=True, kw_only=True):
    """Closes a poll. It is written only once all the poll's rows are acknowledged."""

    poll_id: str
    rows: int
    outcome: Ending = "finished"
    deletes_allowed: bool = False
    reason: str | None = None
    """Why the poll failed, or why it may not delete."""
    forecast: Forecast | None = None


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """The payload that a row points at."""

    payload_sha256: str
    size: int
    place: str
    idempotency_key: str


class Stamp(msgspec.Struct, frozen=True, kw_only=True):
    """What the poller learned about a row from the outside world. Most rows have none."""

    kind: Literal["sound", "invalid", "held", "deleted"] = "sound"
    reason: str | None = None
    line: int | None = None
    order: str | None = None
    document: Document | None = None


@dataclass(slots=True)
class Rows:
    """A block of one poll's rows, by column."""

    poll_id: str
    keys: list[bytes]
    """A message carries only the keys of stamped rows. In its block, the others are empty."""
    contents: list[bytes]
    stamps: dict[int, Stamp] = field(default_factory=dict)
    """The stamps of the rows that have one, by index."""
    fingerprints: list[bytes] | None = None
    """Where the differ is in the poller's process, one pass over the rows serves them both."""
    offset: int = 0
    """Where the block lies in its partition, once it has been sent."""

    def extend(self, later: "Rows") -> None:
        self.stamps |= {len(self.keys) + index: stamp for index, stamp in later.stamps.items()}
        self.keys += later.keys
        self.contents += later.contents
        if later.fingerprints:
            self.fingerprints = self.fingerprints or []
            self.fingerprints += later.fingerprints

    def only(self, indexes: Sequence[int]) -> "Rows":
        """A block of some of the rows."""
        keys, contents, fingerprints = (
            column and list(map(column.__getitem__, indexes))
            for column in (self.keys, self.contents, self.fingerprints or [])
        )
        numbered = enumerate(indexes if self.stamps else ())
        stamps = {new: self.stamps[old] for new, old in numbered if old in self.stamps}
        return Rows(self.poll_id, keys, contents, stamps, fingerprints or None, self.offset)


def runs_of_distinct_keys(keys: Sequence[bytes]) -> Iterator[range]:
    """Cut some rows' indexes before each row whose key has come since the last cut."""
    start, met = 0, set[bytes]()
    for index, key in enumerate(keys):
        if key and key in met:
            yield range(start, index)
            start, met = index, set()
        met.add(key)
    yield range(start, len(keys))


@dataclass(frozen=True, slots=True)
class Marker:
    message: Begin | End
    offset: int
    timestamp_ms: int
    """When the broker appended it."""


@dataclass(frozen=True, slots=True)
class Approved:
    """Keys that a person has approved: their poll deletes those it lacks, whatever its end says."""

    poll_id: str
    keys: list[bytes]
    offset: int


@dataclass(frozen=True, slots=True)
class Undecodable:
    """A message on one of our topics that is none of ours."""

    raw: bytes
    offset: int


Input = Rows | Marker | Approved | Undecodable
