"""Running a contestant, checking its counts, and keeping its figures."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple


class Usage(NamedTuple):
    wall: float
    cpu: float
    mebibytes: float
    """Of the largest process."""


def environment_with(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, with these STREAMS_* settings and no others."""
    return {name: text for name, text in os.environ.items() if "STREAMS_" not in name} | {
        **settings
    }


def run(
    command: Sequence[Any],
    environment: Mapping[str, str] = {},
    lines: int | None = None,
    exit_status: int = 0,
) -> tuple[Usage, list[Any]]:
    """Run a process. Returns what it used, with its children, and the JSON lines that it printed.

    With `lines`, its output is only counted, and must be that long.
    """
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.monotonic()
        process = subprocess.Popen(
            list(map(str, command)), env=environment_with(environment), stdout=out, stderr=err
        )
        _, status, used = os.wait4(process.pid, 0)
        wall = time.monotonic() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode != exit_status:
            sys.exit(f"{command} ended with {process.returncode}:\n{err.read()[-3000:]}")
        if lines is not None:
            check(str(command), {"lines": sum(1 for _ in out)}, {"lines": lines})
        printed = [json.loads(line) for line in out if line.startswith("{")]
    return Usage(wall, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024), printed


def start(stack: ExitStack, command: Sequence[Any], settings: Mapping[str, str]) -> None:
    """Start a service, which is stopped when the stack is left."""
    environment = environment_with(settings)
    service = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    stack.enter_context(service)
    stack.callback(service.terminate)


def check(who: str, found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if any(found[name] != count for name, count in expected.items()):
        sys.exit(f"{who} gave {dict(found)}, not {dict(expected)}")


class Figures:
    def __init__(self) -> None:
        self._runs: defaultdict[tuple[str, int], list[Usage]] = defaultdict(list)

    def add(self, who: str, snapshot: int, usage: Usage) -> None:
        self._runs[who, snapshot].append(usage)
        print(f"{who}, snapshot {snapshot}: {usage.wall:.2f} s", file=sys.stderr)

    def median(self, who: str, snapshot: int) -> Usage:
        return Usage(*map(median, zip(*self._runs[who, snapshot], strict=True)))

    def table(self) -> str:
        lines = [
            "| | First load: wall s | CPU s | MiB | Second snapshot: wall s | CPU s | MiB |",
            "|---|--:|--:|--:|--:|--:|--:|",
        ]
        for who in dict.fromkeys(who for who, _ in self._runs):
            cells = [
                "{:.2f} | {:.2f} | {:.0f}".format(*self.median(who, snapshot))
                if (who, snapshot) in self._runs
                else " | | "
                for snapshot in (1, 2)
            ]
            lines.append(f"| {who} | {' | '.join(cells)} |")
        return "\n".join(lines)
