"""Keeps a field of numbers to one decimal mark, where the feed file names none.

`1.200` is taken for 1.2, so its change to `1,2` would be lost in a field that has both.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, count

from streams.core.errors import BadRow
from streams.core.rows.canonical import parse
from streams.core.rows.paths import locate
from streams.core.rows.policy import Policy
from streams.core.source_memory import SourceMemory

_COMMA = r"\d[\d.'’\s]*,(\d\d?|\d{4,})|(0|\d{4,}|\d[\d.]*\.\d{3}),\d{3}"
_SHAPES = {
    ",": re.compile(rf"[^\d.,]*({_COMMA})[^\d.,]*"),
    ".": re.compile(r"[^\d.,]*[1-9]\d{0,2}\.\d{3}[^\d.,]*"),
}
"""A number that surely has a decimal comma, and one whose point may separate thousands."""
_SIGNS = {",": re.compile(rb",(?<=\d,)\d"), ".": re.compile(rb"\.(?<=\d\.)\d{3}[^\d,}Z+]")}
"""What a row's JSON must hold to have such a number as text."""
_BOTH = (
    '{path}: this field has numbers such as 1,5 and 1.500: under [policy], set decimal = "," if '
    'the point separates thousands, or decimal = "." if it is the decimal mark'
)


class DecimalMarks:
    """The first mark that a scope's field shows stands. Within one block, the comma does."""

    def __init__(self, policy: Policy, memory: SourceMemory) -> None:
        self._paths = () if policy.decimal else policy.numbers
        self._marks = memory.decimal_marks

    def problems(self, rows: list[bytes]) -> dict[int, str]:
        """Give the reason, by its index, for each row whose number has the other mark."""
        problems = {}
        for mark in _SHAPES:
            if paths := [path for path in self._paths if self._marks.get(path) != mark]:
                for index, path in _showing(mark, paths, rows):
                    if self._marks.setdefault(path, mark) != mark:
                        problems[index] = _BOTH.format(path=path)
        return problems


def _showing(mark: str, paths: list[str], rows: list[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the index of each row that shows this mark, with the field in which it does."""
    if not _SIGNS[mark].search(b"".join(rows)):
        return
    for index in compress(count(), map(_SIGNS[mark].search, rows)):
        with suppress(BadRow):
            fields = parse(rows[index])
            for path in paths:
                values = (container[step] for container, step in locate(fields, path))
                if any(type(value) is str and _SHAPES[mark].fullmatch(value) for value in values):
                    yield index, path
