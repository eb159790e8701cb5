"""What the parts found, kept from run to run so that each can be run alone."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec

from ops.bench.environment import FOLDER

FULL_ROWS = 200_000
FIRST_PARTS = ("whole", "variants", "differs", "scale", "baseline", "cursor", "breadth", "compare")
ROOT = Path(__file__).resolve().parents[2]


class Target(msgspec.Struct):
    work: str
    measured: float
    least: float | None = None
    most: float | None = None
    unit: str = "×"

    @property
    def is_met(self) -> bool:
        return (self.least or 0) <= self.measured <= (self.most or self.measured)


class Result(msgspec.Struct):
    table: str
    targets: list[Target] = []
    seconds_by_workload: dict[str, dict[str, float]] = {}
    """For the chart: each contestant's wall time."""
    title: str = ""
    day: str = ""
    seconds: float = 0
    rounds: int = 3


class Results:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.root = ROOT if rows == FULL_ROWS else FOLDER / f"pages-{rows}"
        """Where README.md and docs/ are written."""
        self._file = self.root / "docs/performance.json"
        stored = self._file.read_bytes() if self._file.exists() else b"{}"
        self.parts = msgspec.json.decode(stored, type=dict[str, Result])

    @property
    def targets(self) -> list[Target]:
        names = [name for name in dict.fromkeys([*FIRST_PARTS, *self.parts]) if name in self.parts]
        return [target for name in names for target in self.parts[name].targets]

    def keep(
        self, name: str, title: str, found: Result | str, seconds: float, rounds: int
    ) -> Result:
        result = self.parts[name] = Result(found) if isinstance(found, str) else found
        result.title, result.seconds, result.rounds = title, round(seconds), rounds
        result.day = datetime.now(UTC).date().isoformat()
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_bytes(msgspec.json.format(msgspec.json.encode(self.parts)) + b"\n")
        return result


def targets_table(targets: list[Target]) -> str:
    lines = ["| Work | Measured | Target | |", "|---|--:|--:|---|"]
    for target in targets:
        digits = 2 if target.unit == "×" else 0
        goal = f"at least {target.least:g}" if target.least else f"at most {target.most:g}"
        cells = f"{target.measured:,.{digits}f}{target.unit} | {goal}{target.unit}"
        lines.append(f"| {target.work} | {cells} | {'met' if target.is_met else '**missed**'} |")
    return "\n".join(lines)
