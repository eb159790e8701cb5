"""Writes the figures between `<!-- bench:NAME -->` and `<!-- /bench -->` in the README and docs."""

import os
import platform
import re

from ops.bench import chart
from ops.bench.results import ROOT, Results, targets_table

_PAGE = "docs/performance.md"
_UNMEASURED = "This has not been measured for this release."
_PLACE = re.compile(r"(<!-- bench:(\w+) -->).*?(<!-- /bench -->)", re.DOTALL)


def write(results: Results) -> None:
    texts = {name: result.table for name, result in results.parts.items()}
    texts |= {"targets": targets_table(results.targets), "machine": _machine(results)}
    if whole := results.parts.get("whole"):
        texts["headline"] = _headline(results.rows, whole.seconds_by_workload)
        picture = chart.bars(whole.seconds_by_workload, f"{results.rows:,} rows, in seconds")
        (results.root / "docs/performance.svg").write_text(picture, encoding="utf-8")
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    pages = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    placed = {found[1] for page in pages.values() for found in _PLACE.findall(page)}
    for name, result in results.parts.items():
        if name not in placed:
            pages[_PAGE] += f"\n## {result.title}\n\n<!-- bench:{name} -->\n<!-- /bench -->\n"

    def filled(place: re.Match[str]) -> str:
        return f"{place[1]}\n{texts.get(place[2], _UNMEASURED)}\n\n{place[3]}"

    for name, page in pages.items():
        if _PLACE.search(page):
            (results.root / name).write_text(_PLACE.sub(filled, page), encoding="utf-8")


def _machine(results: Results) -> str:
    parts = (
        f"`{name}` ({result.day}, {result.rounds} round{'s' * (result.rounds > 1)}, "
        f"{result.seconds:.0f} s)"
        for name, result in results.parts.items()
    )
    return (
        f"Measured with Python {platform.python_version()} on {platform.system()} "
        f"{platform.machine()} and {os.cpu_count()} cores, which the servers use too. The parts, "
        f"and how long each took: {', '.join(parts)}."
    )


def _headline(rows: int, seconds: dict[str, dict[str, float]]) -> str:
    names = dict.fromkeys(name for times in seconds.values() for name in times)
    lines = [f"| {rows:,} rows | {' | '.join(seconds)} |", "|---|" + "--:|" * len(seconds)]
    for name in names:
        cells = (f"{times[name]:.1f} s" if name in times else "" for times in seconds.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    picture = "![Seconds for a poll, beside dlt and a DuckDB join](docs/performance.svg)"
    return "\n".join([picture, "", *lines])
