"""The README's first screen, in an empty folder; and the links of every page."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def test_the_first_screen_leads_to_a_running_feed(embedded):
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[:2])
    embedded.file.unlink()
    shutil.copy(ROOT / "examples/quickstart/rooms.csv", embedded.folder)
    (embedded.folder / "pricing.py").write_text(blocks["python"])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", blocks["sh"] + "python pricing.py"],
        cwd=embedded.folder,
        env=embedded.environment | {"PATH": path},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    for shown in ("1 changed", 'rate: "120.00" → "129.50"', "changed {'room': '102'}"):
        assert shown in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
