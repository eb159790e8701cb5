"""Keeps a run's figures, which the manual links to."""

import os
from pathlib import Path

from ops.chaos.campaign import Outcome

FOLDER = Path(__file__).resolve().parent / "figures"


def record(mode: str, seed: int, outcome: Outcome) -> None:
    """Replace that mode's figures."""
    lines = "\n".join(outcome.lines())
    machine = f"{os.cpu_count()} cores, at a load average of {os.getloadavg()[2]:.0f}"
    (FOLDER / f"{mode}.txt").write_text(f"Seed {seed}, on {machine}.\n\n{lines}\n")
