"""The lines of a table that are no rows: those that `skip_lines` names, prose, and totals."""

import re
from collections.abc import Callable, Sequence

FOOTER_ROWS = 6
"""How far from the end of a table its row of totals may be."""
TOTALS = (
    "the last row looks like a row of totals: set `skip_lines` under [source] to a pattern such "
    'as "^Total", or to "" if it is a record'
)
PROSE = (
    "the line has no delimiter and reads like a note or an error message: set `skip_lines` under "
    '[source] to a pattern for it, or to "" if it is a record'
)
# A label, markup, a rule, another table's delimiters, or three words: no key looks like these.
_PROSE = re.compile(r": |^\s*<|^\W+$|[,;\t|].*[,;\t|]|\S +\S+ +\S")
# A Markdown fence, the row count of psql or sqlcmd, and the end-of-file mark of DOS.
_NEVER_A_ROW = re.compile(r"\s*((```+|~~~+)[\w-]*|\(\d+ rows?( affected)?\)|\x1a)\s*$")
_LABEL = re.compile(
    r"((grand|sub|overall|report)[ -]?)?"
    r"(totals?|totaal|totale|totalt|sum|summe|gesamt(summe)?|итого|合計|合计)"
    r"( général| general| amount| \(\d+( \w+)?\))?\s*:?",
    re.IGNORECASE,
)
_LONG_LABEL = re.compile(r"((grand|sub)[ -]?)?totals?[ :].{1,40}", re.IGNORECASE)
_AMOUNT = re.compile(r"\W*(\w{3} )?[\d\W]*([Ee][+-]?\d+| (\w{2,3}|items|rows|records))?")


def skipper(skip_lines: str | None) -> Callable[[str], bool]:
    """Give the test for a line that is to be skipped."""
    pattern = re.compile(skip_lines) if skip_lines else None
    return lambda line: bool(_NEVER_A_ROW.match(line) or (pattern and pattern.search(line)))


def is_prose(cells: list[str], width: int) -> bool:
    """Whether a line of a table is one cell of text, as when an export ends in an error."""
    return len(cells) == 1 < width and bool(_PROSE.search(cells[0][:200]))


def totals_among(last_rows: Sequence[list[str]]) -> int | None:
    """Give the index of the first of the last rows that hold only "Total" and amounts.

    Only notes may stand below them.
    """
    first = None
    for index in reversed(range(len(last_rows))):
        cells = [cell.strip() for cell in last_rows[index]]
        label, *amounts = [*filter(None, cells)] or [""]
        above = last_rows[:index]
        is_total = all(len(amount) < 64 and _AMOUNT.fullmatch(amount) for amount in amounts) and (
            _LABEL.fullmatch(label) or (_LONG_LABEL.fullmatch(label) and _has_gap(cells, above))
        )
        if is_total and not _is_too_small(cells, above):
            first = index
        elif amounts or (first is not None and len(cells) == 1):
            break
    return first


def _has_gap(cells: list[str], above: Sequence[list[str]]) -> bool:
    """Whether a row leaves a cell empty that all the rows above it fill."""
    return any(
        not cell and all("".join(row[at : at + 1]).strip() for row in above)
        for at, cell in enumerate(cells)
    )


def _is_too_small(cells: list[str], above: Sequence[list[str]]) -> bool:
    """Whether a row is as full as those above, and none of its numbers could be their sum."""
    if len(cells) == 1:
        return all(len(row) == 1 for row in above)
    if not cells[0] or _has_gap(cells, above) or not any(cells[1:]):
        return False
    try:
        return all(
            float(cells[at]) < sum(float(row[at]) for row in above if not _LABEL.match(row[0])) - 1
            for at in range(1, len(cells))
            if cells[at]
        )
    except (ValueError, IndexError):
        return False
