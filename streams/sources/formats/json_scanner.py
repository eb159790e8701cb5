"""A place in a stream of JSON, which finds where values end without parsing them."""

import math
import re
from collections.abc import Iterator

import msgspec

from streams.core.errors import PollFailed
from streams.core.rows.canonical import items_of
from streams.sources.formats.content import HELD_BYTES_MAX, TOO_LONG

_TEXT = rb'"(?:[^"\\]++|\\.)*+"'
_SPACE = re.compile(rb"[ \t\r\n]*+")
_WHOLE_TEXT = re.compile(_TEXT, re.DOTALL)
_BARE = re.compile(rb'[^\s,:"\[\]{}]*+')
_FLAT = rb'[^"\[\]{}]++|' + _TEXT
_WITH_NESTS = _FLAT
for _ in range(4):
    _WITH_NESTS = rb"%b|[\[{](?:%b)*+[\]}]" % (_FLAT, _WITH_NESTS)
# It passes over whole nests of a few levels, since a turn in Python for each bracket is slow.
_UP_TO_OPEN_NEST = re.compile(b"(?:%b)*+" % _WITH_NESTS, re.DOTALL)
_OPENING = re.compile(rb'\{\s*+"[^"]{0,64}+|\[')
_GUESSES = 4


class Scanner:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = b""
        self._at = 0
        self._line = 1
        self._line_at = 0
        self._may_guess = True

    @property
    def line(self) -> int:
        self._line += self._buffer.count(b"\n", self._line_at, self._at)
        self._line_at = self._at
        return self._line

    def peek(self) -> bytes:
        """The next byte that is not white space; empty at the end."""
        while True:
            self._at = self._end_of(_SPACE, self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, mark: bytes) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def expect(self, mark: bytes) -> None:
        if not self.take(mark):
            raise self.surprise(f"`{mark.decode()}`")

    def surprise(self, expected: str) -> PollFailed:
        if not self.peek():
            return self._cut_short()
        return PollFailed(f"it is not valid JSON: expected {expected} on line {self.line}")

    def short_value(self, limit: int) -> bytes | None:
        """Pass over one value, and return it unless it is longer than `limit`."""
        if self.peek() not in (b"{", b"["):
            text = self.value()
            return text if len(text) <= limit else None
        length, whole = self._length_of_nest(limit)
        self._at += length
        return self._buffer[self._at - length : self._at] if whole and length <= limit else None

    def value(self) -> bytes:
        """Pass over one value, and return it."""
        first = self.peek()
        if first in (b"{", b"["):
            length, _ = self._length_of_nest(math.inf)
        elif first == b'"':
            while not (match := _WHOLE_TEXT.match(self._buffer, self._at)):
                self._need_more()
            length = match.end() - self._at
        else:
            while (end := self._end_of(_BARE, self._at)) == len(self._buffer):
                self._need_more()
            if not (length := end - self._at):
                raise self.surprise("a value")
        self._at += length
        return self._buffer[self._at - length : self._at]

    def items(self) -> tuple[bytes, list[bytes]]:
        """Pass over one or more items of a list: their text, and each of them.

        It guesses that a later item opens as this one does. What lies before the guess splits as
        a list only if the guess was right, and msgspec splits far faster than `value` does.
        """
        buffer, start = self._buffer, self._at
        opening = _OPENING.match(buffer, start) if self._may_guess else None
        end = len(buffer)
        for _ in range(_GUESSES if opening else 0):
            if not opening or (end := buffer.rfind(opening[0], start + 1, end)) < 0:
                break
            run = buffer[start:end].rstrip(b" \t\r\n")
            if run.endswith(b","):
                try:
                    items = items_of(b"[%b]" % run[:-1])
                except (msgspec.DecodeError, RecursionError):
                    continue
                self._at += len(run) - 1
                return run, list(map(bytes, items))
        self._may_guess = False
        item = self.value()
        return item, [item]

    def _length_of_nest(self, limit: float) -> tuple[int, bool]:
        """Return its length, or past `limit` that of its last part, and whether it is whole."""
        depth = length = 1
        whole = True
        while True:
            end = self._end_of(_UP_TO_OPEN_NEST, self._at + length)
            mark = self._buffer[end : end + 1]
            length = end - self._at
            if mark in (b"", b'"'):
                if length > limit or not whole:
                    self._at, length, whole = end, 0, False
                self._need_more()
                continue
            length += 1
            depth += 1 if mark in b"[{" else -1
            if depth == 0:
                return length, whole

    def _end_of(self, pattern: re.Pattern[bytes], start: int) -> int:
        match = pattern.match(self._buffer, start)
        return match.end() if match else start

    def _need_more(self) -> None:
        if not self._read_more():
            raise self._cut_short()

    def _cut_short(self) -> PollFailed:
        return PollFailed(
            f"the JSON is cut short, or has an unclosed quote or bracket, from line {self.line}"
        )

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > HELD_BYTES_MAX:
            raise PollFailed(f"line {self.line}: {TOO_LONG}")
        # As much again as is pending, since a long text is searched anew after each read.
        chunks = [next(self._chunks, b"")]
        room = min(pending, HELD_BYTES_MAX - pending)
        while chunks[-1] and (room := room - len(chunks[-1])) > 0:
            chunks.append(next(self._chunks, b""))
        chunk = b"".join(chunks)
        self._line = self.line
        self._buffer = self._buffer[self._at :] + chunk
        self._at = self._line_at = 0
        self._may_guess = True
        return bool(chunk)
