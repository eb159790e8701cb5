"""Spares a poll the reading of a large file whose bytes are those that the last poll read."""

import os
import time
from hashlib import sha256
from typing import IO

from streams.sources.formats.items import CacheValidators, NotModified, ReadRequest

BYTES_MIN = 1 << 20
"""A smaller file is read in less time than the process takes to start."""
SECONDS_MAX = 86_400
"""A whole snapshot is sent at least this often, so that the topic has one for `reconcile`."""
_READ_BYTES = 1 << 18


def compare_bytes(
    file: IO[bytes], kind: str | None, reading: ReadRequest, bytes_max: int
) -> NotModified | CacheValidators | None:
    """Hash the file and rewind it. Returns None for a file that is not worth it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not BYTES_MIN <= size <= bytes_max:
        return None
    digest, now = sha256(str(kind).encode()), time.time()
    while chunk := file.read(_READ_BYTES):
        digest.update(chunk)
        reading.check()
    file.seek(0)
    last = reading.validators
    if last.get("sha256") == digest.hexdigest() and 0 <= now - float(last["at"]) < SECONDS_MAX:
        return NotModified()
    return CacheValidators({"sha256": digest.hexdigest(), "at": repr(now)}, size)
