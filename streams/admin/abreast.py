"""Reads two files abreast, to find the lines that they share without hashing or parsing them."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from operator import ne
from typing import Any

from streams.service.processes import Child
from streams.sources.formats.items import Items, LineCheck

WINDOW_BLOCKS = 64
"""How much of the old file may wait for the new one to catch up."""
_STRIDE = 256
_NEAR = 32
_OUT_OF_STEP = b"\1" * 4
CheckLines = Callable[[LineCheck, list[bytes]], bool]
Read = Callable[[CheckLines], Items]
"""Reads a file from its start, with this as `ReadRequest.check_lines`."""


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
