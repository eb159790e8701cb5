"""A file of the keys and digests that a scope's last poll worked out, by each row's hash.

It remembers the results of a pure function, and says nothing of the differ's state. So it cannot
be out of date, and may be lost at any time. It holds keys and hashes, and no other row content.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, repeat
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import msgspec

from streams.service.log import log

ROWS_MIN = 200
"""A smaller poll is parsed in less time than its file is written."""
_ROWS_AHEAD = 8000
_ROWS_HELD_MAX = 250_000
_MAGIC = b"row-cache/1"
_UNKNOWN = (b"", b"")
_Chunk = tuple[list[bytes], list[bytes], list[bytes]]
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(_Chunk).decode


class RowCache:
    """Reads the last poll's file while it writes the next.

    Rows tend to come in the same order each time, so only the part of the file near the current
    row is in memory. When many rows are not found there, more of it is read.
    """

    def __init__(self, path: Path, settings_id: bytes) -> None:
        """`settings_id` is a hash of all that a row's key, digest and validity depend on."""
        self._path = path
        self._draft_path = path.with_suffix(".draft")
        self._header = _MAGIC + settings_id
        self._stored = self._read_chunks()
        self._known: dict[bytes, tuple[bytes, bytes]] = {}
        self._rows_ahead = 0
        self._waiting: list[bytes] = []
        self._rows = 0
        self._draft: BinaryIO | None = None
        self._failed = False

    def recall(self, hashes: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Each row's key and digest, or empty bytes for a row that the last poll did not have."""
        self._read_ahead(len(hashes) + _ROWS_AHEAD)
        found = list(map(self._known.pop, hashes, repeat(_UNKNOWN)))
        keys, digests = [pair[0] for pair in found], [pair[1] for pair in found]
        self._rows_ahead -= len(hashes)
        if keys.count(b"") * 2 > len(hashes):
            self._read_ahead(_ROWS_HELD_MAX // 2)
        return keys, digests

    def remember(self, hashes: list[bytes], keys: list[bytes], digests: list[bytes]) -> None:
        if self._failed:
            return
        chunk = _pack((hashes, keys, digests))
        self._waiting += len(chunk).to_bytes(4), crc32(chunk).to_bytes(4), chunk
        self._rows += len(hashes)
        if self._rows < ROWS_MIN:
            return
        try:
            self._draft = self._draft or self._begin_draft()
            self._draft.writelines(self._waiting)
            self._waiting.clear()
        except OSError as error:
            self._failed = True
            log.info("cache.not_written", folder=str(self._path.parent), reason=error.strerror)

    def close(self, *, keep: bool) -> None:
        """With `keep`, what was remembered replaces the last poll's file."""
        self._known.clear()
        with suppress(OSError):
            if self._draft:
                try:
                    self._draft.close()
                    if keep and not self._failed:
                        # Renaming over a file would have ext4 write the new one out at once.
                        self._path.unlink(missing_ok=True)
                        self._draft_path.rename(self._path)
                finally:
                    self._draft_path.unlink(missing_ok=True)
            elif keep:
                self._path.unlink(missing_ok=True)

    def _begin_draft(self) -> BinaryIO:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._draft_path.unlink(missing_ok=True)  # a poller that lost its lease may have it open
        draft = open(self._draft_path, "xb", opener=lambda p, f: os.open(p, f, 0o600))  # noqa: SIM115
        self._waiting.insert(0, self._header)
        return draft

    def _read_ahead(self, rows: int) -> None:
        while self._rows_ahead < rows and (chunk := next(self._stored, None)):
            hashes, keys, digests = chunk
            if len(self._known) > _ROWS_HELD_MAX:
                self._known = dict(islice(self._known.items(), _ROWS_HELD_MAX // 2, None))
            self._known.update(zip(hashes, zip(keys, digests, strict=True), strict=True))
            self._rows_ahead += len(hashes)

    def _read_chunks(self) -> Iterator[_Chunk]:
        """Stops at the first sign of damage."""
        with suppress(OSError, msgspec.DecodeError), self._path.open("rb") as file:
            if file.read(len(self._header)) != self._header:
                return
            most = os.fstat(file.fileno()).st_size
            while lead := file.read(8):
                chunk = file.read(min(int.from_bytes(lead[:4]), most))
                if crc32(chunk) != int.from_bytes(lead[4:]):
                    return
                yield _unpack(chunk)
