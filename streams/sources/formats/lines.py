"""The lines of a text file, with a look ahead."""

from streams.sources.formats.content import Content


class Lines:
    """Lines are in UTF-8, without their line ends."""

    def __init__(self, content: Content) -> None:
        self.number = 1
        """The number of the next line."""
        self._blocks = content.blocks()
        self._lines: list[bytes] = []
        self._at = 0
        self._last_is_open = False

    @property
    def ended_open(self) -> bool:
        """Whether the line last taken ends the file, and has no line end."""
        return self._last_is_open and self._at == len(self._lines)

    def ahead(self, count: int) -> bytes | None:
        """Give the line that is `count` lines past the next, or None past the end."""
        while self._at + count >= len(self._lines):
            if (block := next(self._blocks, None)) is None:
                return None
            del self._lines[: self._at]
            self._at = 0
            self._lines += block.splitlines()
            self._last_is_open = not block.endswith(b"\n")
        return self._lines[self._at + count]

    def held(self) -> list[bytes]:
        """Give the lines that were read and not yet taken."""
        return self._lines[self._at :]

    def take(self, count: int) -> list[bytes]:
        """Pass over lines that were looked at."""
        self._at += count
        self.number += count
        return self._lines[self._at - count : self._at]
