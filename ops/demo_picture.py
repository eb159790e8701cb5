"""Records a real session into docs/demo.svg: python -m ops.demo_picture"""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).resolve().parents[1] / "docs/demo.svg"
_COLUMNS = 88
# Rich's own template loads its font from the web.
_TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
  font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace;
  font-size: {char_height}px;
}}
.{unique_id}-title {{ font-size: 18px; font-weight: bold; font-family: sans-serif; }}
{styles}
</style>
<defs>
<clipPath id="{unique_id}-clip-terminal">
<rect x="0" y="0" width="{terminal_width}" height="{terminal_height}" />
</clipPath>
{lines}
</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" clip-path="url(#{unique_id}-clip-terminal)">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def _export(path: Path, hour: int, rates: dict[int, int]) -> None:
    lines = (f"{room},{rate},{hour:02}:00\n" for room, rate in rates.items())
    path.write_text("room_id,rate,exported_at\n" + "".join(lines), encoding="utf-8")


def record(folder: Path) -> str:
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    environment = {name: value for name, value in os.environ.items() if "STREAMS_" not in name}
    environment |= {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(_COLUMNS)}
    environment.pop("NO_COLOR", None)

    def run(words: str, remark: str = "", last: int = 0) -> None:
        command = [sys.executable, "-m", "streams", *shlex.split(words)]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", check=True
        )
        typed = f"streams {words}" + (f" | tail -{last}" if last else "")
        console.print(Text.assemble(("$ ", "green"), (typed, "bold"), (remark, "dim")))
        console.print(Text.from_ansi("\n".join(done.stdout.splitlines()[-last:])))

    rates = {room: 90 + room % 7 * 10 for room in range(101, 341)}
    _export(folder / "rooms.csv", 6, rates)
    shutil.copy(folder / "rooms.csv", folder / "earlier.csv")
    _export(folder / "rooms.csv", 7, rates)
    run("init earlier.csv rooms.csv")
    run("run feed.toml --once")
    _export(folder / "rooms.csv", 8, rates)
    run("run feed.toml --once", "  # a new export, in which only exported_at differs")
    rates |= {204: 135, 341: 180}
    del rates[117]
    _export(folder / "rooms.csv", 9, rates)
    run("run feed.toml --once", "  # and one with three real changes")
    run("tail feed.toml --from-start --no-follow", last=6)
    run("status feed.toml")
    return console.export_svg(title="Snapshot Streams", code_format=_TEMPLATE, unique_id="demo")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PICTURE.write_text(record(Path(scratch)), encoding="utf-8")
