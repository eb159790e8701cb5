"""The pages for subscribers and auditors, followed from top to bottom."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import forked
import pytest
from harness import ROOT

BLOCK = re.compile(r"(?:(as|to) `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def follow(project, text):
    """Save each block as, or add it to, its file. Each command must print its comment."""
    for how, name, language, body in BLOCK.findall(text):
        if language != "sh":
            if name:
                with (project.folder / name).open("a" if how == "to" else "w") as file:
                    file.write(body)
            continue
        for line in body.splitlines():
            done = subprocess.run(
                ["bash", "-o", "pipefail", "-c", line],
                cwd=project.folder,
                env=forked.for_shell(project.environment),
                capture_output=True,
                encoding="utf-8",
            )
            assert done.returncode == 0, (line, done.stdout, done.stderr)
            assert line.partition("  # ")[2] in done.stdout, (line, done.stdout)


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.slow
def test_subscribers(project):
    text = page("subscribers.md").replace("inventory", project.name)
    text = re.sub(r'(group[= ]"?)pricing', rf"\1{project.name}", text)
    follow(project, text.split("\n## With a broker")[0] if project.connections.embedded else text)
    assert len(project.ledger()) == 5


@pytest.mark.slow
def test_python(project):
    text = page("python.md")
    for name in ("rates", "rooms"):
        text = re.sub(
            rf'((?:\(|name = )"|streams [a-z ]+ ){name}\b(?!\.)', rf"\1{project.name}-{name}", text
        )
    follow(project, text)
    with closing(sqlite3.connect(project.folder / "warehouse.db")) as warehouse:
        assert warehouse.execute("SELECT count(rate) FROM rooms").fetchone() == (40,)


@pytest.mark.slow
def test_auditors(project):
    follow(project, page("auditing.md").replace('"awards"', f'"{project.name}"'))
    assert len(project.ledger()) == 6


@pytest.mark.parametrize("key", ['"\\\n\x00\x1f\x7f', "é\u2028😀"])
def test_the_auditors_checker_agrees_on_awkward_text_and_catches_an_edit(embedded, key):
    embedded.file.write_text(embedded.file.read_text().replace('"id"', '"😀", "～"'), "utf-8")
    embedded.poll([{"😀": key, "～": 1, key: "old"}])
    embedded.poll([{"😀": key, "～": 1, key: "other"}])
    checker = {name: body for _, name, _, body in BLOCK.findall(page("auditing.md"))}["check.py"]
    exported = embedded.call("ledger export").stdout
    verdicts = [
        subprocess.run([sys.executable, "-c", checker], input=text.encode(), capture_output=True)
        for text in (exported, exported.replace("other", "forged"))
    ]
    assert [done.returncode for done in verdicts] == [0, 1]
    assert b"seq 2" in verdicts[1].stderr
