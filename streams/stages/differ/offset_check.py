"""Notices a consumer that skips a message, which for a differ could be a lost change."""

from collections.abc import Sequence

from streams.core.errors import Unavailable

_GAPS_MAX = 1000


class OffsetCheck:
    """One partition. Our own writes leave no gap in its offsets, but another's transaction may."""

    def __init__(self, name: str) -> None:
        self.expected = 0
        self._name = name
        self._gaps: set[int] = set()

    def follow(self, offsets: Sequence[int]) -> None:
        """Raise `Unavailable`, to have the partition read again, unless a gap was there before."""
        if offsets[0] != self.expected or offsets[-1] - offsets[0] != len(offsets) - 1:
            wanted = [self.expected, *(offset + 1 for offset in offsets)]
            gaps = {at for at, offset in zip(wanted, offsets, strict=False) if at != offset}
            if new := gaps - self._gaps:
                self._gaps = gaps | (self._gaps if len(self._gaps) < _GAPS_MAX else set())
                raise Unavailable(f"offset {min(new)} of {self._name} was skipped: reading again")
        self.expected = offsets[-1] + 1
