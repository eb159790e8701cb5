"""A snapshot's rows in a temporary file, to be read again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from streams.core.errors import PollFailed
from streams.core.protocol.messages import Rows

_decode = msgspec.msgpack.Decoder(Rows).decode


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PollFailed(
            f"the snapshot could not be spooled: {error.strerror}. Under [changes] a poll needs "
            "room for all its rows in the folder that TMPDIR names"
        ) from None


class Spool:
    """The file has no name, so it goes with the process, however that ends."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        with _explained():
            self._file = tempfile.TemporaryFile(prefix="streams-")  # noqa: SIM115

    def send(self, rows: Rows) -> None:
        with _explained():
            self._sizes.append(self._file.write(msgspec.msgpack.encode(rows)))

    def __iter__(self) -> Iterator[Rows]:
        with _explained():
            self._file.seek(0)
            for size in self._sizes:
                yield _decode(self._file.read(size))

    def close(self) -> None:
        with suppress(OSError):  # it would write what a full disk has refused already
            self._file.close()
