"""Keys that come back in another spelling, as when a spreadsheet strips zeros or changes case."""

import re
import string
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from streams.core.rows.canonical import number_text
from streams.core.rows.instants import read_instant
from streams.core.rows.keys import key_parts

_SHAPES_MAX = 64
_IRREGULAR, _ZERO_LED = "irregular", "0"
_CLASSES = bytes.maketrans(
    (string.digits + string.ascii_uppercase + string.ascii_lowercase).encode()
    + bytes(range(128, 256)),
    b"9" * 10 + b"A" * 26 + b"a" * 26 + b"x" * 128,
)
_NUMBER = re.compile(r"\+?\d+(\.\d*)?(e\+?\d{1,3})?", re.ASCII)


class KeyShapes:
    """Notices a key of a shape that the scope has not had, such as `A-999` among `A-9999`.

    That costs little, and only then must keys be compared one by one. Where keys have too many
    shapes, as names do, only their lengths and their kinds of character are noted.
    """

    def __init__(self, known: Iterable[str], scope_key: bytes) -> None:
        self._known = set(known)
        self._prefix_bytes = len(scope_key)
        self.seen = {_IRREGULAR} & self._known
        self.has_new = False
        self.are_blind = _are_blind(self._known)
        """Whether a key can be respelled without taking a new shape."""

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
            shapes |= {kind for kind in "Aax " if kind.encode() in text}
        if _ZERO_LED not in self.seen and b'"0' in lines:
            shapes.add(_ZERO_LED)
        shapes.discard("")
        self.seen |= shapes
        self.has_new = self.has_new or bool(self._known and shapes - self._known)


def _are_blind(known: set[str]) -> bool:
    """Say whether two of a scope's shapes may spell one key. Only ASCII letters show their case."""
    shapes = known - {_ZERO_LED}
    if not shapes or any("x" in shape for shape in shapes):
        return True
    if _IRREGULAR in shapes:
        is_padded = " " in known or _ZERO_LED in known
        return {"A", "a"} <= shapes or (is_padded and sum(" bytes" in one for one in shapes) != 1)
    if _ZERO_LED not in known:  # then whole numbers of other lengths are other numbers
        shapes = {re.sub(r"(?<![.9])9+", "9", shape) for shape in shapes}
    return len(shapes) > len({re.sub('[^a"]', "", shape.lower()) for shape in shapes})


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
