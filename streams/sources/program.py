"""Runs a program without a shell, and reads its output until a poll's deadline."""

import os
import selectors
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from streams.core.errors import PollFailed
from streams.service.deadline import Deadline
from streams.sources.formats.content import CHUNK_BYTES
from streams.sources.formats.items import ReadRequest

_LOOK_SECONDS = 0.1
_END_SECONDS = 2
_ERRORS_BYTES_KEPT = 1 << 16


class ProgramFailed(PollFailed):
    """A program ended with a status that is not 0. `said` is the end of its standard error."""

    def __init__(self, status: int, said: str) -> None:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        super().__init__(f"the program {how}")
        self.said = said


class Program:
    """A running program. Leaving the block ends it, and whatever it has started."""

    def __init__(self, arguments: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        # Our own connections hold passwords that no source needs.
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith("STREAMS_")
        }
        try:
            self._process = subprocess.Popen(
                arguments,
                cwd=folder,
                env=inherited | dict(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise PollFailed(
                f"cannot run it: {getattr(error, 'strerror', None) or error}"
            ) from None
        self._errors = b""

    def output(self, reading: ReadRequest) -> Iterator[bytes]:
        """Yield its standard output as it comes. At the end, raise unless its status is 0."""
        process = self._process
        with selectors.DefaultSelector() as selector:
            for pipe in filter(None, (process.stdout, process.stderr)):
                selector.register(pipe, selectors.EVENT_READ)
            is_open = True
            while True:
                reading.check()
                has_ended = not is_open and process.poll() is not None
                ready = selector.select(0 if has_ended else _LOOK_SECONDS if is_open else 0.01)
                if has_ended and not ready:
                    break
                for key, _ in ready:
                    chunk = os.read(key.fd, CHUNK_BYTES)
                    if not chunk:
                        selector.unregister(key.fileobj)
                        is_open = is_open and key.fileobj is not process.stdout
                    elif key.fileobj is process.stdout:
                        yield chunk
                    else:
                        self._keep(chunk)
        if process.returncode:
            raise ProgramFailed(process.returncode, self._errors.decode(errors="replace"))

    def _keep(self, chunk: bytes) -> None:
        """Keep whole lines only, since half a secret could not be scrubbed."""
        self._errors += chunk
        if len(self._errors) > _ERRORS_BYTES_KEPT:
            self._errors = self._errors[-_ERRORS_BYTES_KEPT:].partition(b"\n")[2]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process as process:
            if process.poll() is None:
                self._signal(signal.SIGTERM)
                Deadline.after(_END_SECONDS).until(lambda: process.poll() is not None, 0.01)
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
