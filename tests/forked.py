"""Runs the command line in a fork of an interpreter that has already imported it.

A command sets signal handlers, the log and the environment for its whole process, so it cannot run
in the test's own. A fork is as separate as a new process, and spares the half second of imports.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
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


def streams(*arguments, cwd=None, env=None, timeout=180):
    """`streams ARGUMENTS`, as `subprocess.run` would give it, with its output as text."""
    arguments = list(map(str, arguments))
    if env and "PYTHONPATH" in env:  # perhaps another release, which only a new process imports
        command = [sys.executable, "-m", "streams", *arguments]
        return subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=timeout
        )
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        given = arguments, cwd or os.getcwd(), dict(os.environ if env is None else env), out, err
        process = _CONTEXT.Process(target=_run, args=given)
        process.start()
        try:
            process.join(timeout)
            status = process.exitcode
        finally:
            if process.is_alive():
                process.kill()
                process.join()
            process.close()
        stdout, stderr = out.read_text("utf-8"), err.read_text("utf-8")
    assert status is not None, f"{arguments} did not end in {timeout} s: {stderr[-2000:]}"
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def _run(arguments, cwd, env, out, err):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((out, err), 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.argv = ["streams", *arguments]
    main()
