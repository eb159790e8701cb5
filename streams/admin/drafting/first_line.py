"""Whether a table's first line is a header, or already a row."""

import re
from collections.abc import Sequence
from itertools import pairwise

_YEAR_OR_DAY = re.compile(r"(19|20)\d\d([-/.]\d\d?){0,2}|\d\d?[-/.]\d\d?[-/.]\d{2,4}")
_NUMBER = re.compile(r"[-+$€£]?\d[\d.,:/ TZ+-]*%?")
_ADDRESS = re.compile(r"\S+@\S+\.\w+|https?://\S+")
_SERIES_MIN = 3


def reads_like_a_row(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Say whether some cell is like those below it, and none is a label above values.

    Years, days and counted numbers head the columns of many real tables.
    """
    cells = [cell.strip() for cell in first]
    rows = [row for row in below if list(row) != list(first)]
    is_series = _is_series([int(cell) for cell in cells if re.fullmatch("[0-9]{1,9}", cell)])
    is_like_a_row = False
    for at, cell in enumerate(cells):
        column = [text for row in rows if at < len(row) and (text := row[at].strip())]
        if not (cell and column):
            continue
        look, looks = _look(cell), set(map(_look, column))
        if look == "word":
            if "word" not in looks:
                return False
            is_like_a_row |= cell in column
        elif look == "day" and "number" in looks:  # such as 2001: a year's column, or an id
            is_like_a_row |= at == 0
        elif look not in looks:
            if look != "number" and looks <= {"number", "day"}:
                return False
        elif not (is_series and look == "number"):
            is_like_a_row |= look in ("number", "day", "address") or looks == {look}
    return is_like_a_row


def _look(cell: str) -> str:
    """Give a cell's kind or, for a code such as `A-17`, its shape."""
    if _YEAR_OR_DAY.fullmatch(cell):
        return "day"
    if _NUMBER.fullmatch(cell):
        return "number"
    if _ADDRESS.fullmatch(cell):
        return "address"
    if re.fullmatch(r"\S*\d\S*", cell):
        return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cell))
    return "word"


def _is_series(numbers: list[int]) -> bool:
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return len(numbers) >= _SERIES_MIN and steps == {1}
