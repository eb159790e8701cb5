"""The records that two files spell alike. The second file's copies need not be parsed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, count, repeat
from operator import not_

from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import Item


class SameRecords:
    """Knows a record by Python's own 64-bit hash of it, whose key is new in each process."""

    def __init__(self) -> None:
        self._unmatched: dict[bytes, dict[int, int]] = {}
        """By table and hash, each record's number in the first file, from 1."""
        self._count = 0

    def note(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass on the first file's items."""
        for item in items:
            if isinstance(item, RowBlock):
                numbers = count(self._count + 1)
                self._of(item).update(zip(map(hash, item.records), numbers, strict=False))
                self._count += len(item.records)
            yield item

    def drop(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass on the second file's items, without one copy of each record of the first."""
        for item in items:
            if isinstance(item, RowBlock):
                found = map(self._of(item).pop, map(hash, item.records), repeat(0))
                item = replace(
                    item, records=list(compress(item.records, map(not_, found))), lines=()
                )
            yield item

    def unmatched(self) -> set[int]:
        """Give the index of each record of the first file that the second lacks."""
        return {number - 1 for table in self._unmatched.values() for number in table.values()}

    def _of(self, block: RowBlock) -> dict[int, int]:
        return self._unmatched.setdefault(block.table.id if block.table else b"", {})
