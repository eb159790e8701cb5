"""Keys that come back in another spelling, as when a spreadsheet strips zeros or changes case."""

import re
import string
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from streams.core.rows.canonical import number_text
from streams.core.rows.instants import read_instant
from streams.core.rows.keys import key_parts

_SHAPES_MAX = 64
_IRREGULAR = "irregular"
_CLASSES = bytes.maketrans(
    (string.digits + string.ascii_uppercase + string.ascii_lowercase).encode()
    + bytes(range(128, 256)),
    b"9" * 10 + b"A" * 26 + b"a" * 26 + b"x" * 128,
)
_NUMBER = re.compile(r"\+?\d+(\.\d*)?(e\+?\d{1,3})?", re.ASCII)


class KeyShapes:
    """Notices a key of a shape that the scope has not had, such as `A-999` among `A-9999`.

    That costs little, and only then must keys be compared one by one. Where keys have too many
    shapes, as names do, only their shortest length and their letters' case are noted.
    """

    def __init__(self, known: Iterable[str], scope_key: bytes) -> None:
        self._known = set(known)
        self._prefix_bytes = len(scope_key)
        self.seen = {_IRREGULAR} & self._known
        self.has_new = False

    @property
    def are_uniform(self) -> bool:
        """Whether all keys have one shape, so that none can be a respelling of another."""
        return len(self.seen | self._known) == 1

    def watch(self, keys: list[bytes], lines: bytes) -> None:
        """Take some keys, and the same keys joined by line ends."""
        text = lines.translate(_CLASSES)
        shapes: set[str] = set()
        if _IRREGULAR not in self.seen:
            first = text.partition(b"\n")[0]
            are_alike = text + b"\n" == (first + b"\n") * len(keys)
            distinct = {first} if are_alike else set(text.split(b"\n"))
            shapes = {shape[self._prefix_bytes :].decode() for shape in distinct}
            if len(self.seen | shapes) > _SHAPES_MAX:
                self.seen = {_IRREGULAR}
        if _IRREGULAR in self.seen:
            shapes = {f"{size} bytes" for size in set(map(len, keys)) if size < _SHAPES_MAX}
            shapes |= {letter for letter in "Aa" if letter.encode() in text}
        shapes.discard("")
        self.seen |= shapes
        self.has_new = self.has_new or bool(self._known and shapes - self._known)


def respelled(missing: Sequence[bytes], new: Sequence[bytes]) -> list[bytes]:
    """Give those of the missing keys that are among the new ones in another spelling."""
    candidates = []
    for date_order in ("dmy", "mdy") if missing and new else ():
        plain = {_plain(key, date_order) for key in new}
        candidates.append([key for key in missing if _plain(key, date_order) in plain])
    return max(candidates, key=len, default=[])


def _plain(key: bytes, date_order: str) -> tuple[str, ...]:
    return tuple(_plain_part(part, date_order) for part in key_parts(key)[1:])


def _plain_part(part: str, date_order: str) -> str:
    text = " ".join(normalize("NFKC", part).casefold().split()).removeprefix("'")
    if _NUMBER.fullmatch(text):
        return number_text(text)
    return read_instant(text, date_order) or text
