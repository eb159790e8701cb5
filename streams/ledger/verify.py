"""Checks a feed's chains, in every epoch."""

from zlib import crc32

import msgspec

from streams.core.chain import Head, flaw
from streams.core.errors import StreamsError
from streams.core.records import Place
from streams.ledger import entries, epochs
from streams.ledger.database import Database, Row


class Break(msgspec.Struct, frozen=True):
    """The first bad entry of a chain."""

    epoch: int
    partition: int
    seq: int
    reason: str


class Verification(msgspec.Struct, kw_only=True):
    entries: int = 0
    """How many were found sound."""
    breaks: list[Break] = []

    @property
    def ok(self) -> bool:
        return not self.breaks


def verify(database: Database, feed: str) -> Verification:
    epochs.required(database, feed)
    result = Verification()
    for epoch in epochs.listed(database, feed):
        for place in epoch.places:
            sound, reason = _walk(database, place)
            result.entries += sound.seq
            if reason:
                result.breaks.append(Break(place.epoch, place.partition, sound.seq + 1, reason))
    return result


def _walk(database: Database, place: Place) -> tuple[Head, str | None]:
    sound = Head()
    for rows in entries.pages(database, place, after_seq=-(2**63)):
        for row in rows:
            if reason := _flaw_in(sound, row):
                return sound, reason
            sound = Head(sound.seq + 1, row[-2])
    return sound, None


def _flaw_in(previous: Head, row: Row) -> str | None:
    try:
        entry = entries.from_row(row)
    except StreamsError:
        return "one of its JSON columns cannot be read"
    if reason := flaw(previous, entry):
        return reason
    if crc32(entry.delta.key_bytes) != row[-1]:
        return "its `key_crc` does not match its key"
    return None
