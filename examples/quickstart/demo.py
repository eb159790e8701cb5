"""Four polls of a copy of this folder's feed, in embedded mode."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
EXPORTS = [
    ("The first load: every row is new.", {}),
    (
        "A new export, with another time and another spelling of a rate: nothing has changed.",
        {"06:00": "07:00", "120.00": "120"},
    ),
    ("Room 102 is taken, at a higher rate.", {"120,free": "129.50,taken"}),
    ("Room 301 is gone from the export.", {"301,suite,240.00,free,2026-03-02 07:00\n": ""}),
]


def streams(folder: Path, title: str, words: str) -> None:
    print(f"\n# {title}\n$ streams {words}", flush=True)
    embedded = {name: value for name, value in os.environ.items() if "STREAMS_" not in name}
    command = [sys.executable, "-m", "streams", *words.split()]
    subprocess.run(command, cwd=folder, env=embedded, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(HERE / "feed.toml", folder)
        rows = (HERE / "rooms.csv").read_text(encoding="utf-8")
        for title, edits in EXPORTS:
            for old, new in edits.items():
                rows = rows.replace(old, new)
            (folder / "rooms.csv").write_text(rows, encoding="utf-8")
            streams(folder, title, "run feed.toml --once")
        streams(folder, "What a subscriber gets.", "tail feed.toml --from-start --no-follow")
        streams(folder, "What an auditor checks.", "ledger verify feed.toml")


if __name__ == "__main__":
    main()
