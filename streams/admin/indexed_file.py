"""One file's rows by key. Their text waits in a temporary file, so that memory holds little."""

from array import array
from itertools import accumulate
from tempfile import SpooledTemporaryFile

from streams.core.protocol.messages import Rows
from streams.core.protocol.records import Counts
from streams.core.rows.keys import KEYLESS

_CLASHES_KEPT = 200
_IN_MEMORY_BYTES = 4 << 20


class IndexedFile:
    """As in a poll, the first row with a key wins, and a quarantined row's key counts as seen."""

    def __init__(self) -> None:
        self.numbers: dict[bytes, int] = {}
        """Each key's row, in the order of the file."""
        self.digests: list[bytes] = []
        self.set_aside: set[bytes] = set()
        self.counts = Counts()
        self.reasons: list[str] = []
        """Why the first few rows were quarantined."""
        self.clashes: list[bytes] = []
        """Some rows that share their key with another, different one."""
        self._texts = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._ends = array("Q", [0])

    @property
    def is_clean(self) -> bool:
        return not (self.counts.quarantined or self.counts.duplicates)

    def close(self) -> None:
        self._texts.close()

    def add(self, rows: Rows) -> None:
        first = len(self._ends) - 1
        contents = rows.contents
        self._texts.seek(self._ends[-1])
        self._texts.write(b"".join(contents))
        self._ends.extend(accumulate(map(len, contents), initial=self._ends.pop()))
        self.digests += rows.fingerprints or []
        numbers = list(range(first, first + len(contents)))
        if rows.stamps or list(map(self.numbers.setdefault, rows.keys, numbers)) != numbers:
            self._add_each(rows, first)

    def _add_each(self, rows: Rows, first: int) -> None:
        for index, key in enumerate(rows.keys):
            if stamp := rows.stamps.get(index):
                self.counts.quarantined += 1
                self.set_aside.update([key] if key != KEYLESS else [])
                if len(self.reasons) < 3:
                    self.reasons.append(
                        f"line {stamp.line}: " * bool(stamp.line) + f"{stamp.reason}"
                    )
            elif (earlier := self.numbers.setdefault(key, first + index)) != first + index:
                self.counts.duplicates += 1
                if self.digests[earlier] != self.digests[first + index]:
                    self.counts.conflicts += 1
                    if len(self.clashes) < _CLASHES_KEPT:
                        self.clashes += self.text(earlier), self.text(first + index)

    def text(self, number: int) -> bytes:
        self._texts.seek(self._ends[number])
        return self._texts.read(self._ends[number + 1] - self._ends[number])
