"""A detached process, found again through a pid file."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ops.servers.commands import Command, run
from ops.servers.errors import StackError
from ops.servers.files import write_private

_PROC = Path("/proc")
_HAS_PROC = (_PROC / "self/stat").exists()


class Process:
    """The pid file holds the pid and its start time, so a reused pid is never taken for ours."""

    def __init__(self, pid_file: Path) -> None:
        self._pid_file = pid_file

    @property
    def pid(self) -> int | None:
        """None unless the very process that was spawned is still alive."""
        try:
            pid, started = self._pid_file.read_text().splitlines()
            return int(pid) if _start_time(int(pid)) == started else None
        except (FileNotFoundError, ValueError):
            return None

    def spawn(self, command: Command, log: Path, **options: Any) -> None:
        """Start the command in a session of its own, so that it outlives the caller."""
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        write_private(self._pid_file, f"{child.pid}\n{_start_time(child.pid) or 'exited'}\n")
        # A caller that lives on, such as a test, must not collect zombies.
        threading.Thread(target=child.wait, daemon=True).start()

    def stop(self, request: signal.Signals, patience: float) -> None:
        """Ask the process to end, and kill it if it has not after `patience` seconds."""
        if pid := self.pid:
            _send(pid, request)
            _send(pid, signal.SIGCONT)  # A paused process would not see the request.
            _wait_for_exit([pid], patience)
        self.kill()

    def kill(self) -> None:
        """SIGKILL the process and its children, and wait until they are gone."""
        if pid := self.pid:
            _send(pid, signal.SIGSTOP)  # So that it starts no child after they are listed.
            family = [*_children(pid), pid]
            for member in family:
                _send(member, signal.SIGKILL)
            if not _wait_for_exit(family, 30):
                raise StackError(f"process {pid} is still there after SIGKILL")
        self._pid_file.unlink(missing_ok=True)


def _send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _wait_for_exit(pids: list[int], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(_start_time(pid) for pid in pids):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _start_time(pid: int) -> str | None:
    """Text that tells this process from any other with its pid; None once it has exited."""
    if not _HAS_PROC:
        return _start_time_from_ps(pid)
    fields = _stat(pid)
    # A zombie that still has other threads has not yet let go of its ports and files.
    if not fields or (fields["state"] in "ZX" and int(fields["threads"]) <= 1):
        return None
    boot = (_PROC / "sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {fields['started']}"


def _start_time_from_ps(pid: int) -> str | None:
    environment = os.environ | {"LC_ALL": "C", "TZ": "UTC"}
    try:
        line = run(["ps", "-o", "stat=", "-o", "lstart=", "-p", str(pid)], env=environment)
    except StackError:
        return None
    state, started = line.strip().split(maxsplit=1)
    return None if state.startswith("Z") else started


def _children(parent: int) -> list[int]:
    if not _HAS_PROC:
        rows = map(str.split, run(["ps", "-A", "-o", "pid=", "-o", "ppid="]).splitlines())
        return [int(pid) for pid, its_parent in rows if int(its_parent) == parent]
    pids = [int(entry.name) for entry in _PROC.iterdir() if entry.name.isdigit()]
    return [pid for pid in pids if _stat(pid).get("parent") == str(parent)]


def _stat(pid: int) -> dict[str, str]:
    """Some fields of proc_pid_stat(5); none if there is no such process."""
    try:
        after_name = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return {}
    places = {"state": 0, "parent": 1, "threads": 17, "started": 19}
    return {name: after_name[place] for name, place in places.items()}
