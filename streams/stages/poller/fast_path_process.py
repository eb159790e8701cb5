"""The fast path in a child process, which hashes the next blocks while this one stores the last.

The child does only what is a pure function of the rows. If it dies, its work is done here instead.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import msgspec

from streams.core.rows.policy import compiled_policy
from streams.service.deadline import Deadline
from streams.service.log import log
from streams.stages.poller.fast_path import FastPath
from streams.stages.poller.validator import SchemaValidator

FILE_BYTES_MIN = 16 << 20
"""A smaller file is hashed in little more time than the child takes to start."""
_PIPE_BYTES = 1 << 20
_pack = msgspec.msgpack.Encoder().encode


def is_worth_it(file_bytes: int) -> bool:
    return file_bytes >= FILE_BYTES_MIN and log.owns_process and (os.cpu_count() or 1) > 1


class FastPathProcess:
    """Takes over from a `FastPath` that has seen no row. `submit` a block, then `identify` it."""

    def __init__(self, local: FastPath, deadline: Deadline) -> None:
        self._local = local
        self._stack = ExitStack()
        self._child: subprocess.Popen[bytes] | None = None
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        with suppress(OSError):
            self._child = child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, pipesize=_PIPE_BYTES
            )
            self._stack.enter_context(deadline.interrupting(child.kill))
        self._send(local.settings)

    def submit(self, rows: list[bytes]) -> None:
        self._send(rows)

    def identify(self, rows: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """The answer for the oldest block that was submitted, which `rows` must be."""
        if self._child and self._child.stdout and (found := _read(self._child.stdout)):
            return found[0], found[1]
        self._end_child()
        self._local.close(finished=False)  # it goes on without the cache
        return self._local.identify(rows)

    def close(self, *, finished: bool) -> None:
        if finished and self._child and self._child.stdout:
            self._send(True)
            _read(self._child.stdout)
        self._end_child()

    def _send(self, message: object) -> None:
        if self._child and self._child.stdin:
            try:
                _write(self._child.stdin, _pack(message))
            except OSError:
                self._end_child()

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError), child:
                self._stack.close()


def _write(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def _read(pipe: IO[bytes]) -> Any:
    """The next message, or None if the other side has gone."""
    size = int.from_bytes(pipe.read(8))
    data = pipe.read(size)
    return msgspec.msgpack.decode(data) if 0 < size == len(data) else None


def _main() -> None:
    """Threads keep both pipes moving. The queues hold only what the parent has run ahead by."""
    requests: SimpleQueue[Any] = SimpleQueue()
    answers: SimpleQueue[bytes] = SimpleQueue()

    def receive() -> None:
        while (request := _read(sys.stdin.buffer)) is not None:
            requests.put(request)
        os._exit(0)

    def answer() -> None:
        while True:
            _write(sys.stdout.buffer, answers.get())

    gc.set_threshold(100_000)
    sys.setswitchinterval(0.0005)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for work in (receive, answer):
        threading.Thread(target=work, daemon=True).start()
    scope, key_fields, policy, schema_digest, schema_path, cache_file = requests.get()
    validator = SchemaValidator(Path(os.fsdecode(schema_path))) if schema_path else None
    if validator and validator.digest != schema_digest:
        os._exit(1)  # the file was edited since the parent read it
    cache = Path(os.fsdecode(cache_file)) if cache_file else None
    fast_path = FastPath(compiled_policy(policy), scope, key_fields, validator, cache)
    while (rows := requests.get()) is not True:
        answers.put(_pack(fast_path.identify(rows)))
    fast_path.close(finished=True)


if __name__ == "__main__":
    try:
        _main()
    finally:
        os._exit(0)  # a thread is still reading standard input
