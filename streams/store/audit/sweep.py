"""Verifies a feed's chains a few entries at a time, from where it had come to."""

from collections.abc import Mapping

from streams.core.protocol.chain import Head
from streams.core.protocol.records import PartitionId
from streams.store.audit.verify import Chains, Verification
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs

Marks = list[tuple[int, int, int, str]]
"""A head for each chain, as it is stored: its epoch, partition, `seq` and hash."""


def marks_of(heads: Mapping[PartitionId, Head]) -> Marks:
    return [(place.epoch, place.partition, at.seq, at.hash) for place, at in heads.items()]


def current_heads(database: Database, feed: str) -> dict[PartitionId, Head]:
    places = (place for epoch in epochs.listed(database, feed) for place in epoch.places)
    return {place: entries.head(database, place) for place in places}


class Sweep:
    def __init__(self, feed: str, start: Marks) -> None:
        self._feed = feed
        self._chains = Chains(feed)
        self.sound = self._chains.sound
        """How far each chain is verified."""
        self.sound.update({PartitionId(feed, *mark[:2]): Head(*mark[2:]) for mark in start})

    def advance(self, database: Database, ends: Mapping[PartitionId, Head], limit: int) -> bool:
        """Check at most `limit` entries. Returns whether each chain is at its end, or broken."""
        for place in {*ends, *self.sound}:
            end = ends.get(place, Head())
            if (limit := self._advance(database, place, end, limit)) < 0:
                return False
        return True

    def result(self) -> Verification:
        return self._chains.result()

    def _advance(self, database: Database, place: PartitionId, end: Head, limit: int) -> int:
        """Returns what is left of `limit`, which is negative if it was not enough."""
        pages = entries.pages(database, place, self.sound[place].seq)
        rows = (row for page in pages for row in page)
        while self.sound[place].seq < end.seq:
            if (limit := limit - 1) < 0:
                return limit
            if (row := next(rows, None)) is None:
                self._chains.fail(place, f"it is missing: the chain had reached seq {end.seq}")
                return limit
            if not self._chains.add_stored(database, place, row):
                return limit
        if self.sound[place] != end:
            self._chains.fail(place, "the chain was cut or rewritten after it was verified")
        return limit
