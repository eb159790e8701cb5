"""The life cycle that all the servers share."""

import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path

from ops.servers.commands import last_lines
from ops.servers.errors import StackError
from ops.servers.ports import is_free, remembered_port
from ops.servers.process import Process

START_SECONDS = 180.0
STOP_SECONDS = 30.0


class Server(ABC):
    """One server process with a folder of its own. Every operation is safe to repeat."""

    name: str
    _stop_signal = signal.SIGTERM

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self.log = self.folder / "server.log"
        self.port = remembered_port(self.folder, "clients")
        self._ports = [self.port]
        self._process = Process(self.folder / "pid")

    @property
    def pid(self) -> int | None:
        """None when the server is not running."""
        return self._process.pid

    def start(self, timeout: float = START_SECONDS) -> None:
        """Start the server unless it is running, and wait until it answers."""
        self.launch()
        self.wait(timeout)

    def launch(self) -> None:
        """Start the server unless it is running, without waiting for an answer."""
        if self.pid:
            return
        for port in self._ports:
            if not is_free(port):
                raise StackError(
                    f"{self.name} needs port {port}, which another program holds; end that "
                    f"program, or delete {self.folder / 'ports.json'} to get other ports"
                )
        self._spawn()

    def wait(self, timeout: float = START_SECONDS) -> None:
        """Wait until the server answers; fail at once if it exits."""
        deadline = time.monotonic() + timeout
        while self.pid:
            if self.answers():
                return
            if time.monotonic() > deadline:
                raise self._failure(f"did not answer within {timeout:g} s")
            time.sleep(0.1)
        raise self._failure("is not running")

    def stop(self) -> None:
        """Shut down cleanly. The data and the ports are kept."""
        self._process.stop(self._stop_signal, STOP_SECONDS)

    def kill(self) -> None:
        """Crash the server with SIGKILL. The data and the ports are kept."""
        self._process.kill()

    @abstractmethod
    def answers(self) -> bool:
        """Whether a client would be served now."""

    @abstractmethod
    def _spawn(self) -> None:
        """Create what is missing in the folder, and start the process."""

    def _failure(self, problem: str) -> StackError:
        output = self.log.read_text(errors="replace") if self.log.exists() else ""
        return StackError(f"{self.name} {problem}; {self.log} ends with:\n{last_lines(output)}")
