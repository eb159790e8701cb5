"""The lines of a table: which is the header, and which are no rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from unicodedata import normalize

import msgspec

from streams.core.errors import BadRow, PollFailed
from streams.feed.file import Feed
from streams.feed.secrets import uncut

HEADER_SEARCH_ROWS = 100
_SPELLINGS_MAX = 4096
_RIVAL_ROWS = 10
_Candidate = tuple[int, int, list[str]]
"""A row's index, the way it was read, and its cells."""
_encode = msgspec.json.Encoder().encode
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


def _folded(name: str) -> str:
    return " ".join(normalize("NFC", name).casefold().split())


class Columns:
    """The columns that a feed file names."""

    def __init__(self, feed: Feed) -> None:
        needed, transform = (
            [*feed.key, *([feed.cursor.order] if feed.cursor else [])],
            feed.transform,
        )
        origins = (transform.origins(name) if transform else [name] for name in needed)
        self._choices = list(filter(None, origins))
        """For each field that a row needs, the columns that can give it."""
        self.required = [name for names in self._choices for name in names]
        self._may_quote = not feed.hides_values
        policy, documents = feed.policy, feed.documents
        optional = [
            *(*policy.ignore, *policy.only, *policy.timestamps, *policy.numbers, *policy.unordered),
            *policy.text,
            feed.cursor.deleted if feed.cursor else None,
            *((documents.field, documents.sha256_at) if documents else ()),
            *((*needed, *transform.source_names) if transform else ()),
        ]
        self._compared = () if transform else policy.only
        self.with_comma = policy.numbers if policy.decimal == "," else ()
        """The columns whose numbers are compared with a decimal comma."""
        self._declared = list(dict.fromkeys([*self.required, *filter(None, optional)]))

    def missing(self, cells: Sequence[str], nested: bool = False) -> list[str]:
        """List the key columns that `cells` lacks. With `nested`, a key may lead into one."""
        present = set(map(_folded, cells))
        return [
            names[-1]
            for names in self._choices
            if present.isdisjoint(map(_folded, names))
            and not (nested and any(name.partition(".")[0] in cells for name in names))
        ]

    def key_places(self, names: list[str]) -> list[int]:
        return [at for at, name in enumerate(names) if name in self.required]

    def lack(self, cells: Sequence[str], nested: bool = False) -> PollFailed:
        names = ", ".join(f"`{name}`" for name in self.missing(cells, nested))
        present = ", ".join(ascii(uncut(cell)) for cell in cells[:20] if cell.strip())
        if not present:
            return PollFailed(f"it is empty: expected a header with {names or 'its columns'}")
        present = f"; found {present}" if self._may_quote else ""  # the line may be a row
        return PollFailed(f"there is no column {names}, which the feed file names{present}")

    def given(self, names: Sequence[str]) -> list[str]:
        """Check the names that `columns` gives to a table without a header."""
        if self.missing(names):
            raise PollFailed(f"`columns` under [source] lacks `{self.missing(names)[0]}`")
        return list(names)

    def find_header(self, readings: Iterable[Sequence[list[str]]]) -> tuple[int, int]:
        """Say which of the first rows is the header, and which of the ways to read that row.

        It is the first that names the key, unless that is a title above a wider header.
        """
        best: _Candidate | None = None
        nearest: list[str] = []
        for index, ways in enumerate(readings):
            if best and index > best[0] + _RIVAL_ROWS:
                break
            for way, cells in enumerate(ways):
                if self.missing(cells) or not _filled(cells):
                    nearest = max(nearest, cells, key=self._likeness)
                elif best is None or self._outranks((index, way, cells), best):
                    best = index, way, cells
        if best is None:
            raise self.lack(nearest)
        return best[:2]

    def _outranks(self, rival: _Candidate, best: _Candidate) -> bool:
        cells, above = rival[2], best[2]
        if _filled(above) == 1 and _filled(cells) > 1:
            return True
        if rival[0] != best[0] and not self.required:  # nothing tells a wide row from a header
            return False
        # A later row split by another delimiter is only a cell that happens to hold the key's name.
        if rival[0] != best[0] and rival[1] != best[1]:
            return False
        # Blank cells at the end may pad a title, or be a header's columns without a name.
        padded = self._spelled(cells) >= self._spelled(above)
        return _reach(cells) > (_reach(above) if padded else len(above))

    def _spelled(self, cells: list[str]) -> int:
        return sum(name in cells for name in self.required)

    def _likeness(self, cells: list[str]) -> tuple[int, int]:
        return -len(self.missing(cells)), _filled(cells)

    def names(self, cells: Sequence[str], seen: list[str]) -> list[str]:
        """Give each column's field name, which is empty if it has none.

        A name is spelled as in the feed file, or else as in `seen`, to which new ones are added.
        """
        names = [cell.strip() for cell in cells]
        given, declared = set(names), set(self._declared)
        spellings = {_folded(name): name for name in reversed(seen) if name not in given}
        settled = set(seen)
        names = [name if name in settled else spellings.get(_folded(name), name) for name in names]
        spellings = {_folded(name): name for name in self._declared if name not in names}
        names = [name if name in declared else spellings.get(_folded(name), name) for name in names]
        fresh = [name for name in dict.fromkeys(names) if name and name not in settled]
        seen += fresh[: max(_SPELLINGS_MAX - len(seen), 0)]
        names = _numbered(names)
        roots = {root for path in self._compared for root in (path, path.partition(".")[0])}
        if roots and roots.isdisjoint(names):
            raise PollFailed(
                f"there is no column `{'` or `'.join(self._compared)}`, so no change would show: "
                "correct `only` under [policy]"
            )
        return names


def _numbered(names: list[str]) -> list[str]:
    """Call the second column named `note` `note 2`, unless another column has that name."""
    taken, counts, unique = set(names), dict[str, int](), []
    for name in names:
        own = name
        if name and name in counts:
            while own in taken:
                counts[name] += 1
                own = f"{name} {counts[name]}"
            taken.add(own)
        counts.setdefault(name, 1)
        unique.append(own)
    return unique


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _reach(cells: Sequence[str]) -> int:
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


class Header:
    """Turns the cells of a table's rows into JSON."""

    def __init__(self, columns: Columns, cells: list[str], seen: list[str]) -> None:
        self.cells = cells
        names = columns.names(cells, seen)
        self.width = len(names)
        self.key_places = columns.key_places(names)
        self.unnamed = [f"column {at}" for at, name in enumerate(names, 1) if not name]
        self.names = [name or f"column {at}" for at, name in enumerate(names, 1)]
        if len(set(self.names)) < self.width:
            raise PollFailed("a column has no name: give it one")

    def is_row(self, cells: list[str]) -> bool:
        """False for an empty row and for the header again. Too many cells raise `BadRow`."""
        if "".join(cells[self.width :]).strip():
            raise BadRow(
                f"the row has {len(cells)} cells and the header {self.width}: "
                "put quotes around a cell that holds the delimiter"
            )
        padded = cells + [""] * (self.width - len(cells))
        if padded == self.cells:
            return False
        if padded[0] and padded[0] in self.cells and sorted(padded) == sorted(self.cells):
            raise PollFailed(
                "the header comes again with its columns in another order: join only files whose "
                "columns are in the same order"
            )
        return bool("".join(cells).strip())

    def to_json(self, cells: list[str]) -> bytes:
        if len(cells) < self.width:
            cells = cells + [""] * (self.width - len(cells))
        fields = dict(zip(self.names, cells, strict=False))
        for name in self.unnamed:
            if not fields[name].strip():
                del fields[name]
        return _encode(fields)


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


def shape_of(text: str) -> str:
    """Give a text with each run of digits as 9, and each run of letters as a."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", text))
