"""One line on a terminal that says how far a long command has come."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

QUIET_SECONDS = 1.0
_DRAW_SECONDS = 0.2
_LABEL_CHARS = 40
_ERASE = "\r\x1b[K"


class Progress:
    """Work calls `advance` wherever it runs. Only a command in a terminal shows anything."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows = 0
        self._writers = 0
        self._is_showing = self._is_drawn = False
        self._quiet_until = 0.0

    def advance(self, rows: int) -> None:
        self._rows += rows

    @contextmanager
    def showing(self, label: str) -> Iterator[None]:
        """Show the rows and the seconds so far on standard error, once nothing else is printed."""
        if self._is_showing or not sys.stderr.isatty():
            yield
            return
        self._is_showing = True
        self._rows, self._quiet_until = 0, time.monotonic() + QUIET_SECONDS
        done = threading.Event()
        drawer = threading.Thread(target=self._draw, args=(label, done), daemon=True)
        drawer.start()
        try:
            yield
        finally:
            done.set()
            drawer.join()
            self._erase()
            self._is_showing = False

    @contextmanager
    def hidden(self, *, is_terminal: bool = True) -> Iterator[None]:
        """Keep the line out of the way of other output, if that goes to the terminal."""
        if not is_terminal:
            yield
            return
        with self._lock:
            self._writers += 1
            self._erase()
        try:
            yield
        finally:
            with self._lock:
                self._writers -= 1
                self._quiet_until = time.monotonic() + QUIET_SECONDS

    def _draw(self, label: str, done: threading.Event) -> None:
        began = time.monotonic()
        while not done.wait(_DRAW_SECONDS):
            with self._lock:
                if not self._writers and (now := time.monotonic()) >= self._quiet_until:
                    rows = f"{self._rows:,} rows, " if self._rows else ""
                    _write(f"{_ERASE}{label[:_LABEL_CHARS]}: {rows}{now - began:.0f} s")
                    self._is_drawn = True

    def _erase(self) -> None:
        if self._is_drawn:
            _write(_ERASE)
            self._is_drawn = False


def _write(text: str) -> None:
    with suppress(OSError):  # the terminal has gone, and the work goes on
        sys.stderr.write(text)
        sys.stderr.flush()


progress = Progress()
