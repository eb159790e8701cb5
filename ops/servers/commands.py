"""Running a command to its end, within a deadline."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ops.servers.errors import StackError

Command = Sequence[str | Path]


def run(command: Command, *, timeout: float = 120, input: str = "", **options: Any) -> str:
    """Return what the command wrote to both streams. `options` go to `subprocess.run`."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            **options,
        )
    except subprocess.TimeoutExpired:
        raise StackError(f"{name} did not finish within {timeout:g} s") from None
    except OSError as error:
        raise StackError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        raise StackError(f"{name} exited with {result.returncode}:\n{last_lines(result.stdout)}")
    return result.stdout


def last_lines(output: str) -> str:
    """The end of a program's output, indented for an error message."""
    return "\n".join(f"  {line}" for line in output.splitlines()[-20:])
