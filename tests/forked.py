"""Runs commands and Python programs in forks of an interpreter that has imported the package.

A command sets signal handlers, the log and the environment for its whole process, so it cannot run
in the test's own. A fork is as separate as a new process, and spares the half second of imports.
"""

import atexit
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import fork_server

_starting = threading.Lock()


@cache
def _server(python_path):
    """Start a server, for today's code or for the release that `python_path` leads to.

    Its folder has its socket, and a `streams` and a `python` that a shell can call.
    """
    folder = Path(tempfile.mkdtemp(prefix="forks-"))
    server = subprocess.Popen(
        [sys.executable, "-P", fork_server.__file__, "serve", folder / "socket"],
        env=os.environ | {"PYTHONPATH": python_path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    client = shlex.join([sys.executable, "-IS", fork_server.__file__, str(folder / "socket")])
    for name, words in {"python": "", "streams": "-m streams"}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {client} {words} "$@"\n')
        (folder / name).chmod(0o700)
    return folder


def _folder(env):
    with _starting:
        return _server(env.get("PYTHONPATH", ""))


def for_shell(env):
    """The environment in which a shell's `streams` and `python` are forks."""
    return env | {"PATH": f"{_folder(env)}{os.pathsep}{env['PATH']}"}


class Process:
    """`python ARGUMENTS`, running, with what the tests use of `subprocess.Popen`.

    Its output goes to the files `out` and `err`.
    """

    def __init__(self, arguments, cwd, env, out, err):
        self.args, self._status = list(map(str, arguments)), None
        address, env = str(_folder(env) / "socket"), {name: str(env[name]) for name in env}
        with open(os.devnull) as stdin, out.open("w") as stdout, err.open("w") as stderr:
            files = [file.fileno() for file in (stdin, stdout, stderr)]
            self._line = fork_server.request(address, self.args, str(cwd), env, files)
        self.pid = fork_server.next_number(self._line)

    def poll(self, timeout=0):
        if self._status is None:
            (arrivals := select.poll()).register(self._line, select.POLLIN)
            if arrivals.poll(timeout and timeout * 1000):
                with self._line:
                    self._status = fork_server.next_number(self._line)
        return self._status

    returncode = property(poll)

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(command, cwd, env, out, err):
    """Start any program, with its output in the files `out` and `err`. Python's is a fork."""
    if command[0] == sys.executable:
        return Process(command[1:], cwd, env, out, err)
    with out.open("w") as stdout, err.open("w") as stderr:
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr)


def python(*arguments, cwd=None, env=None, timeout=180):
    """`python ARGUMENTS`, as `subprocess.run` would give it, with its output as text."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = Process(
            arguments, cwd or os.getcwd(), os.environ if env is None else env, out, err
        )
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout, stderr = out.read_text("utf-8"), err.read_text("utf-8")
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def streams(*arguments, **options):
    return python("-m", "streams", *arguments, **options)
