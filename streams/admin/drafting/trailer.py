"""A table's last lines that are no rows, such as the time of the export."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streams.sources.formats.content import Content

_LINES_KEPT = 200
_TRAILER_LINES_MAX = 3
_OPENING = re.compile(r"[^\d\n]{0,60}")
_DATE_NAME = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?"
    r"|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?",
    re.IGNORECASE,
)
_WORDS = re.compile(
    r"\b(made|generated|exported|extracted|created|creation|printed|produced|as of|trailer|trl|eof"
    r"|end of|last updated)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Ends:
    """The first and the last lines of a table's text."""

    first: list[str]
    last: list[str]

    @classmethod
    def of(cls, content: Content) -> "Ends":
        first: list[bytes] = []
        last: list[bytes] = []
        for block in content.blocks():
            first += block.split(b"\n", _LINES_KEPT)[: _LINES_KEPT - len(first)]
            last = (last + block.rsplit(b"\n", _LINES_KEPT + 1))[-_LINES_KEPT:]
        texts = (
            [line.decode(errors="replace") for line in part if line.strip()]
            for part in (first, last)
        )
        return cls(*texts)


def trailer_pattern(reads: Sequence[Ends], width: int) -> str | None:
    """Return a `skip_lines` for the trailer that each of the reads ends with, if there is one."""
    openings = list(_openings(reads, width))
    if not openings:
        return None
    patterns = [re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", opening) for opening in openings]
    return "|".join(f"^{pattern}" for pattern in patterns)


def _openings(reads: Sequence[Ends], width: int) -> Iterator[str]:
    for back in range(1, min(_TRAILER_LINES_MAX, *(len(read.last) - 2 for read in reads)) + 1):
        lines = [read.last[-back] for read in reads]
        opening = _shared_opening(lines)
        cells = [cell for cell in re.split(r"[,;\t|]", lines[-1]) if cell.strip(' "')]
        is_sparse = len(cells) == 1 < width or len(cells) <= width / 2
        has_words = bool(_WORDS.search(re.split(r"[,;\t|]", opening)[0]))
        differs = len(set(lines)) > 1 and opening.strip() != lines[-1].strip()
        # A row's key may be a phrase too, so two of the three signs are needed.
        is_phrase = " " in opening or ":" in opening or has_words
        if not is_phrase or is_sparse + has_words + differs < 2:
            return
        if not (has_words or len(cells) == 1 or opening.endswith(":")):
            return
        for read in reads:
            if sum(line.startswith(opening) for line in {*read.first, *read.last}) > 1:
                return
        yield opening


def _shared_opening(lines: list[str]) -> str:
    """Return the words that the lines begin with, up to a digit, a date's name or a difference."""
    words = [re.findall(r"\W+|\w+", "".join(_OPENING.findall(line)[:1])) for line in lines]
    shared = ""
    for same in zip(*words, strict=False):
        if len(set(same)) > 1 or _DATE_NAME.fullmatch(same[0]):
            break
        shared += same[0]
    return shared.rstrip(' ,;\t|"')
