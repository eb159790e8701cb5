"""Takes the rows that two snapshots share out of both, so that only the rest need be compared.

Files in the same order are read abreast, and their shared lines are neither hashed nor parsed.
A pair is taken out only if its key is in each snapshot once, so the rest compare as they would
among all. Far from its partner, a row is known by Python's own 64-bit hash of it, whose key is new
in each process.
"""

import threading
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, count, pairwise, repeat
from operator import attrgetter, ne
from typing import Any
from weakref import finalize

from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.keys import KEYLESS, KeyReader
from streams.core.rows.policy import CompiledPolicy
from streams.service.disk import DiskQueue
from streams.service.processes import Child
from streams.service.progress import progress
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.csv_dialect import CsvTable
from streams.sources.formats.items import Item, Items, LineCheck

WINDOW_BLOCKS = 64
"""How much of the old file may wait for the new one to catch up."""
_STRIDE = 256
_NEAR = 32
_OUT_OF_STEP = b"\1" * 4
CheckLines = Callable[[LineCheck, list[bytes]], bool]
Read = Callable[[CheckLines], Items]
"""Reads a file from its start, with this as `ReadRequest.check_lines`."""
_CLASHES_MAX = 200
_FEW_ROWS = 50_000
"""The differ compares this many about as fast as they could be paired."""
_TRIES = 3
_MarksOf = Callable[[RowBlock], Sequence[Hashable]]
"""Gives rows that are alike the same mark."""


class Aligner:
    """Pairs each new line with an equal old one, where both come in the same order.

    It may miss a pair, and never makes a false one.
    """

    def __init__(self) -> None:
        self.waiting: list[Hashable] = []
        """The old lines that were added here, and that the new file has not passed."""

    def match(self, new: Sequence[Hashable]) -> tuple[list[int], list[int]]:
        """Give the indexes of the old lines that were passed, and of the new, that have no partner.

        The passed lines leave `waiting`.
        """
        old, at_old, at_new = self.waiting, 0, 0
        gone: list[int] = []
        come: list[int] = []
        while at_old < len(old) and at_new < len(new):
            unlike = bytes(map(ne, old[at_old : at_old + _STRIDE], new[at_new : at_new + _STRIDE]))
            in_step = unlike.partition(_OUT_OF_STEP)[0]
            steps = (len(in_step),) * 2 if in_step else self._next_meeting(at_old, new[at_new:])
            gone += compress(range(at_old, at_old + steps[0]), in_step or b"\1" * steps[0])
            come += compress(range(at_new, at_new + steps[1]), in_step or b"\1" * steps[1])
            at_old, at_new = at_old + steps[0], at_new + steps[1]
        del old[:at_old]
        return gone, [*come, *range(at_new, len(new))]

    def _next_meeting(self, start: int, new: Sequence[Hashable]) -> tuple[int, int]:
        """Say how many lines of each side to skip. Beyond the nearest, it only takes samples."""
        for reach, step in ((_NEAR, 1), (len(self.waiting) + len(new), _NEAR)):
            indexes = dict(zip(new[:reach], count()))
            for skipped, line in zip(count(0, step), self.waiting[start : start + reach : step]):
                if line in indexes:
                    return skipped, indexes[line]
        return 0, len(new)


class SharedChecks:
    """Has the lines that two tables share checked once, and on another core if there is a child."""

    def __init__(self) -> None:
        self._passed: defaultdict[LineCheck, Aligner] = defaultdict(Aligner)
        self._told: Iterator[tuple[Hashable, bool]] = iter(())
        self._verdicts: dict[Hashable, bool] = {}

    def check_ahead(self, read: Read) -> Child:
        """Start a child that reads the old file too, and tells us what each check says."""
        child = Child(partial(_tell_verdicts, read))
        self._told = child.messages(threading.Event())
        return child

    def read_old(self, read: Read) -> Items:
        self._passed.clear()
        return read(partial(self._check_old, count()))

    def read_new(self, read: Read) -> Items:
        return read(self._check_new)

    def _check_old(self, numbers: Iterator[int], check: LineCheck, lines: list[bytes]) -> bool:
        name = _name_of(next(numbers), lines)
        while name not in self._verdicts:
            self._verdicts.update([next(self._told, None) or (name, check(lines))])
        if self._verdicts[name]:
            waiting = self._passed[check].waiting
            waiting += lines
            del waiting[: -WINDOW_BLOCKS * len(lines)]
        return self._verdicts[name]

    def _check_new(self, check: LineCheck, lines: list[bytes]) -> bool:
        _, unknown = self._passed[check].match(lines)
        return check(list(map(lines.__getitem__, unknown)))


def _name_of(number: int, lines: list[bytes]) -> Hashable:
    """Name a run of lines, so that a verdict is not taken for a file that was replaced since."""
    return number, len(lines), sum(map(len, lines)), lines[-1][:256]


def _tell_verdicts(read: Read, tell: Callable[[Any], None], _stop: threading.Event) -> None:
    numbers = count()

    def telling(check: LineCheck, lines: list[bytes]) -> bool:
        tell((_name_of(next(numbers), lines), verdict := check(lines)))
        return verdict

    deque(read(telling), maxlen=0)


class Snapshot:
    """One side's items, which can be read again and again."""

    def __init__(self, items: Callable[[], Items]) -> None:
        self.items = items

    def blocks(self) -> Generator[RowBlock, None, None]:
        return (item for item in self.items() if isinstance(item, RowBlock))


class Spool(Snapshot):
    """Items that are kept in a temporary file."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.rows = 0
        self._queue = queue = DiskQueue[Item]()
        finalize(self, queue.close)
        super().__init__(lambda: (item for item in queue))
        for item in items:
            self.add(item)

    @classmethod
    def of(cls, side: Snapshot) -> "Spool":
        return side if isinstance(side, Spool) else cls(side.items())

    def add(self, item: Item) -> None:
        if not isinstance(item, RowBlock):
            self._queue.add(item, len(getattr(item, "raw", b"")))
        elif item.records:
            self.rows += len(item.records)
            self._queue.add(item, sum(map(len, item.records)))


class Pairing:
    """Two snapshots, less the pairs that were taken out of them."""

    def __init__(self, old: Snapshot, new: Snapshot, key: tuple[str, ...]) -> None:
        self.old, self.new = old, new
        self.pairs = 0
        self._key = key
        self._contested = {hash(KEYLESS)}
        self._key_reader = KeyReader("", key)
        firsts = (block for side in (old, new) if (block := next(side.blocks(), None)))
        self._one_table = len({block.table and block.table.id for block in firsts}) == 1

    def take_out(self, policy: CompiledPolicy) -> None:
        """Take out pairs by ever dearer means, until few rows are left."""
        hasher, unlike_any = BulkHasher(policy, "", self._key), count()

        def by_fingerprint(block: RowBlock) -> list[int]:
            keys, fingerprints = hasher.hash(block.rows())
            contents = (fingerprint or next(unlike_any) for fingerprint in fingerprints)
            return list(map(hash, zip(keys, contents, strict=True)))

        if self._one_table:  # so records that are spelled alike are alike, and none is parsed
            self._take_out(_Pass.abreast, attrgetter("records"))
        if self._one_table and self._are_many() and self._are_reordered():
            self._take_out(_Pass.in_any_order, lambda block: list(map(hash, block.records)))
        if self._are_many():
            self._take_out(_Pass.in_any_order, by_fingerprint)

    def clashes(self, side: Snapshot) -> list[bytes]:
        """List some of one side's rows that share their key with a row that differs."""
        repeated = _repeated(map(self._key_hashes, side.blocks())) - {hash(KEYLESS)}
        rows: dict[int, dict[bytes, None]] = {}
        for block in side.blocks() if repeated else ():
            for key, row in zip(self._key_hashes(block), block.rows(), strict=True):
                if key in repeated and (key in rows or len(rows) < _CLASHES_MAX):
                    alike = rows.setdefault(key, {})
                    alike |= {row: None} if len(alike) < 2 else {}
        return [row for alike in rows.values() if len(alike) > 1 for row in alike]

    def _are_many(self) -> bool:
        """Say whether enough rows are left to be worth pairing. From here on, they are spooled."""
        self.old, self.new = old, new = Spool.of(self.old), Spool.of(self.new)
        return min(old.rows, new.rows) > _FEW_ROWS

    def _are_reordered(self) -> bool:
        """Say whether the old side has any record of a sample of the new side's."""
        sample = {block.records[0] for block in self.new.blocks()}
        return not all(sample.isdisjoint(block.records) for block in self.old.blocks())

    def _take_out(
        self, pair: "Callable[[_Pass, Snapshot, Snapshot], None]", marks_of: _MarksOf
    ) -> None:
        """Pair the rows off. If a pair's key turns out to be contested, begin again without it."""
        for _ in range(_TRIES):
            pair(rest := _Pass(marks_of, self._key_hashes, self._contested), self.old, self.new)
            if (contested := rest.contested()) <= self._contested:
                self.old, self.new = rest.old, rest.new
                self.pairs += rest.old_rows - rest.old.rows
                return
            self._contested |= contested

    def _key_hashes(self, block: RowBlock) -> list[int]:
        """Give rows with one key one hash, and keyless rows that of `KEYLESS`."""
        table = block.table
        if (
            self._one_table
            and isinstance(table, CsvTable)
            and {*self._key} <= {*table.header.names}
        ):
            return list(map(hash, table.joined_cells(block.records, self._key)))
        return list(map(hash, self._key_reader.keys(block.rows())))


class _Pass:
    """One pass over both sides, in which a new row takes out an old one with the same mark."""

    def __init__(
        self, marks_of: _MarksOf, keys_of: Callable[[RowBlock], list[int]], contested: set[int]
    ) -> None:
        """Old rows whose keys have the hashes in `contested` are not paired."""
        self.old, self.new = Spool(), Spool()
        """The rows that are left."""
        self.old_rows = 0
        self._marks_of, self._keys_of, self._contested = marks_of, keys_of, contested
        self._old_keys: list[Sequence[int]] = []
        self._unlike_any = count()

    def abreast(self, old: Snapshot, new: Snapshot) -> None:
        """Pair the rows that come in the same order. Only a few blocks are in memory."""
        aligner, olds, held, gone = Aligner(), self._old_marks(old), deque[Item](), deque[int]()
        settled, is_lost = 0, False
        for item, marks in self._marks(new):
            wanted = len(aligner.waiting) * is_lost + 2 * len(marks)
            while len(aligner.waiting) < wanted and (read := next(olds, None)):
                held.append(read[0])
                aligner.waiting += read[1]
                if len(held) > WINDOW_BLOCKS:  # its rows are given up
                    passed = self.old_rows - len(aligner.waiting)
                    late = range(passed, settled + _rows(held[0]))
                    gone += late
                    del aligner.waiting[: len(late)]
                    settled = self._settle(held.popleft(), settled, gone)
                    wanted -= len(late)
            passed = self.old_rows - len(aligner.waiting)
            old_odd, new_odd = aligner.match(marks)
            gone += (passed + index for index in old_odd)
            self.new.add(_only(item, new_odd))
            is_lost = len(new_odd) == len(marks)
            while held and settled + _rows(held[0]) <= self.old_rows - len(aligner.waiting):
                settled = self._settle(held.popleft(), settled, gone)
        gone += range(self.old_rows - len(aligner.waiting), self.old_rows)
        for item in held:
            settled = self._settle(item, settled, gone)
        for item, _ in olds:
            self.old.add(item)

    def in_any_order(self, old: Snapshot, new: Snapshot) -> None:
        """Pair the rows wherever they are. The marks are hashes, and all the old ones are kept."""
        old_marks = [array("q", marks) for _, marks in self._old_marks(old)]
        waiting = dict.fromkeys(chain.from_iterable(old_marks), False)
        for item, marks in self._marks(new):
            self.new.add(_only(item, compress(count(), map(waiting.pop, marks, repeat(True)))))
        for item, marks in zip(old.items(), old_marks, strict=True):
            self.old.add(_only(item, compress(count(), map(waiting.__contains__, marks))))

    def contested(self) -> set[int]:
        """Give the hashes of the keys that are twice in the old side, or paired and left too."""
        keys = set(chain.from_iterable(self._old_keys))
        repeated = _repeated(self._old_keys) if len(keys) < self.old_rows else set()
        old_left, new_left = (
            chain.from_iterable(map(self._keys_of, side.blocks())) for side in (self.old, self.new)
        )
        keys.difference_update(old_left)
        return repeated | keys.intersection(new_left)

    def _settle(self, item: Item, first: int, gone: deque[int]) -> int:
        """Keep an old item's rows whose numbers are in `gone`. Gives the next item's first."""
        end, indexes = first + _rows(item), []
        while gone and gone[0] < end:
            indexes.append(gone.popleft() - first)
        self.old.add(_only(item, indexes))
        return end

    def _old_marks(self, side: Snapshot) -> Iterator[tuple[Item, Sequence[Any]]]:
        for item, marks in self._marks(side):
            keys = self._keys_of(item) if isinstance(item, RowBlock) else []
            if not self._contested.isdisjoint(keys):
                marks = [
                    next(self._unlike_any) if key in self._contested else mark
                    for key, mark in zip(keys, marks, strict=True)
                ]
            self._old_keys.append(array("q", keys))
            self.old_rows += len(keys)
            yield item, marks

    def _marks(self, side: Snapshot) -> Iterator[tuple[Any, Sequence[Any]]]:
        for item, following in pairwise(chain(side.items(), [None])):
            marks = self._marks_of(item) if isinstance(item, RowBlock) else []
            if marks and not _rows(following):  # the guard knows a cut file by its last row
                marks = [*marks[:-1], next(self._unlike_any)]
            progress.advance(len(marks))
            yield item, marks


def _rows(item: Item | None) -> int:
    return len(item.records) if isinstance(item, RowBlock) else 0


def _only(item: Item, indexes: Iterable[int]) -> Item:
    if not isinstance(item, RowBlock) or len(kept := list(indexes)) == len(item.records):
        return item
    lines = list(map(item.lines.__getitem__, kept)) if item.lines else ()
    return replace(item, records=list(map(item.records.__getitem__, kept)), lines=lines)


def _repeated(hashes: Iterable[Sequence[int]]) -> set[int]:
    return {one for one, times in Counter(chain.from_iterable(hashes)).items() if times > 1}
