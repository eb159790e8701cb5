"""Takes the rows that two snapshots share out of both, so that only the rest need be compared.

A row is known by Python's own 64-bit hash of it, whose key is new in each process. A pair is taken
out only if its key is in each snapshot once, so the rest compare as they would among all.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, count, zip_longest
from operator import not_, or_
from weakref import finalize

from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.keys import KEYLESS, KeyReader
from streams.core.rows.policy import CompiledPolicy
from streams.service.disk_queue import DiskQueue
from streams.service.progress import progress
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.csv_dialect import CsvTable
from streams.sources.formats.items import Item, Items

_CLASHES_MAX = 200
_Hashes = list[Sequence[int]]
"""For each block, a hash of each of its rows."""


class Snapshot:
    """What a source gave, kept in a temporary file to be read again."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.hashes: _Hashes = []
        """Of the records as they are spelled."""
        self.tables: set[bytes] = set()
        """The ids of the tables that give its records their meaning. For JSON it is empty bytes."""
        self._items = DiskQueue[tuple[Item, bytes | None]]()
        finalize(self, self._items.close)
        for item in items:
            if not isinstance(item, RowBlock):
                self._items.add((item, None), len(getattr(item, "raw", b"")))
            elif item.records:
                self._add(item)

    def _add(self, block: RowBlock) -> None:
        self.hashes.append(array("q", list(map(hash, block.records))))
        self.tables.add(block.table.id if block.table else b"")
        text = b"\n".join(block.records)  # which is stored and split far faster than a list
        if text.count(b"\n") < len(block.records):
            self._items.add((replace(block, records=[]), text), len(text))
        else:
            self._items.add((block, None), len(text))

    def __len__(self) -> int:
        return sum(map(len, self.hashes))

    def items(self) -> Items:
        for item, text in self._items:
            if isinstance(item, RowBlock) and text is not None:
                item = replace(item, records=text.split(b"\n"))
            yield item

    def blocks(self) -> Iterator[RowBlock]:
        return (item for item in self.items() if isinstance(item, RowBlock))


class Pairing:
    """Two snapshots, less the pairs that were taken out of them."""

    def __init__(self, old: Snapshot, new: Snapshot, key: tuple[str, ...]) -> None:
        self.old, self.new = old, new
        self.pairs = 0
        self._key = key
        self._key_reader = KeyReader("", key)
        self._one_table = len(old.tables | new.tables) == 1

    def by_spelling(self) -> None:
        """Take out the records that are spelled alike. None of them is parsed."""
        if self._one_table:
            self._take_out(self.old.hashes, self.new.hashes)

    def by_fingerprint(self, policy: CompiledPolicy) -> None:
        """Take out the rows that are alike under a policy."""
        hasher, unlike_any = BulkHasher(policy, "", self._key), count()

        def hashes(block: RowBlock) -> Sequence[int]:
            keys, fingerprints = hasher.hash(block.rows())
            contents = (fingerprint or next(unlike_any) for fingerprint in fingerprints)
            progress.advance(len(keys))
            return array("q", list(map(hash, zip(keys, contents, strict=True))))

        self._take_out(*(list(map(hashes, side.blocks())) for side in (self.old, self.new)))

    def clashes(self, side: Snapshot) -> list[bytes]:
        """List some of one side's rows that share their key with a row that differs."""
        repeated, rows = self._repeated(side), dict[bytes, dict[bytes, None]]()
        for block in side.blocks() if repeated else ():
            for name, row in zip(self._names(block), block.rows(), strict=True):
                if name in repeated and (name in rows or len(rows) < _CLASHES_MAX):
                    alike = rows.setdefault(name, {})
                    alike |= {row: None} if len(alike) < 2 else {}
        return [row for alike in rows.values() if len(alike) > 1 for row in alike]

    def _take_out(self, old_hashes: _Hashes, new_hashes: _Hashes) -> None:
        odd = _unpaired(old_hashes, new_hashes)
        if len(odd) >= len(self.old) + len(self.new):
            return
        paired: set[bytes] = set()

        def keep_odd(block: RowBlock, hashes: Sequence[int]) -> list[bool]:
            return list(map(odd.__contains__, hashes))

        def note_paired(block: RowBlock, hashes: Sequence[int]) -> list[bool]:
            keep = keep_odd(block, hashes)
            paired.update(compress(self._names(block), map(not_, keep)))
            return keep

        old, new = _rest(self.old, old_hashes, note_paired), _rest(self.new, new_hashes, keep_odd)
        left = chain([KEYLESS], *map(self._names, chain(old.blocks(), new.blocks())))
        is_one_for_one = len(paired) == len(self.old) - len(old) == len(self.new) - len(new)
        if not (is_one_for_one and paired.isdisjoint(left)):
            contested = {KEYLESS, *self._repeated(self.old), *self._repeated(self.new)}

            def keep_contested(block: RowBlock, hashes: Sequence[int]) -> list[bool]:
                are_contested = map(contested.__contains__, self._names(block))
                return list(map(or_, keep_odd(block, hashes), are_contested))

            old = _rest(self.old, old_hashes, keep_contested)
            new = _rest(self.new, new_hashes, keep_contested)
        self.pairs += len(self.old) - len(old)
        self.old, self.new = old, new

    def _repeated(self, side: Snapshot) -> set[bytes]:
        times = Counter(chain.from_iterable(map(self._names, side.blocks())))
        return {name for name, number in times.items() if number > 1 and name != KEYLESS}

    def _names(self, block: RowBlock) -> list[bytes]:
        """Name each row so that rows with one key have one name, and keyless ones `KEYLESS`."""
        table = block.table
        if (
            self._one_table
            and isinstance(table, CsvTable)
            and {*self._key} <= {*table.header.names}
        ):
            return table.joined_cells(block.records, self._key)
        return self._key_reader.keys(block.rows())


def _unpaired(old: _Hashes, new: _Hashes) -> set[int]:
    """Find the hashes that occur an odd number of times, and those of the two last rows.

    The guard knows a cut file and a footer by the last row. Where both files have one order, the
    set stays small, which makes it quick.
    """
    odd: set[int] = set()
    for hashes in chain.from_iterable(zip_longest(old, new, fillvalue=())):
        odd.symmetric_difference_update(hashes)
    return {*odd, *(side[-1][-1] for side in (old, new) if side)}


def _rest(
    side: Snapshot, hashes: _Hashes, keeps: Callable[[RowBlock, Sequence[int]], list[bool]]
) -> Snapshot:
    def items() -> Iterator[Item]:
        remaining = iter(hashes)
        for item in side.items():
            if isinstance(item, RowBlock):
                keep = keeps(item, next(remaining))
                records = list(compress(item.records, keep))
                item = replace(item, records=records, lines=list(compress(item.lines, keep)))
            yield item

    return Snapshot(items())
