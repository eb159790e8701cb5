"""Prints pip constraints that pin each dependency to the lowest version that all extras allow."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    floors: dict[str, list[int]] = {}
    for requirement in [*project["dependencies"], *(name for extra in extras for name in extra)]:
        if floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
            floors[floor[1]] = max(floors.get(floor[1], []), list(map(int, floor[2].split("."))))
    for name, version in floors.items():
        print(f"{name}=={'.'.join(map(str, version))}")
