"""Runs the command line in a fork of an interpreter that has already imported it.

A command sets signal handlers, the log and the environment for its whole process, so it cannot run
in the test's own. A fork is as separate as a new process, and spares the half second of imports.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from streams.cli import main
from streams.cli.app import FILES

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"streams.cli.commands.{file}" for file in FILES),
        *("streams.modes.embedded.mode", "streams.modes.kafka.mode"),
        *("pytest", "structlog", "rich.console", "rich.table"),
    ]
)


class Process:
    """`streams ARGUMENTS`, running, with what the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, cwd, env, out, err):
        for path in (out, err):
            path.touch()
        self.args = list(map(str, arguments))
        self._process = _CONTEXT.Process(target=_run, args=(self.args, cwd, env, out, err))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(arguments, cwd, env, out, err):
    """Start `streams ARGUMENTS`, with its output in the files `out` and `err`."""
    if "PYTHONPATH" not in env:
        return Process(arguments, cwd, env, out, err)
    # Perhaps another release, which only a new process imports.
    return spawn([sys.executable, "-m", "streams", *map(str, arguments)], cwd, env, out, err)


def spawn(command, cwd, env, out, err):
    """Start any program as `start` does ours."""
    with out.open("w") as stdout, err.open("w") as stderr:
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr)


def streams(*arguments, cwd=None, env=None, timeout=180):
    """`streams ARGUMENTS`, as `subprocess.run` would give it, with its output as text."""
    env = dict(os.environ if env is None else env)
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = start(arguments, cwd or os.getcwd(), env, out, err)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout, stderr = out.read_text("utf-8"), err.read_text("utf-8")
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def _run(arguments, cwd, env, out, err):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((out, err), 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.argv = ["streams", *arguments]
    main()
