"""The README and the getting-started page, in an empty folder; and the links of every page."""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import forked
import pytest
from delivery.subscribers.test_docs import follow, page
from harness import ROOT, eventually
from sources.rig import Reply
from standardwebhooks import Webhook

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("examples/*/README.md"))


@pytest.mark.slow
def test_the_first_screen_leads_to_a_running_feed(embedded):
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[:2])
    embedded.file.unlink()
    for export in (ROOT / "examples/quickstart").glob("*.csv"):
        shutil.copy(export, embedded.folder)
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
    assert "1 deleted (by room)" in done.stdout
    for shown in ("1 changed", 'rate: "120.00" → "129.50"', "changed {'room': '102'}"):
        assert shown in done.stdout


@pytest.mark.slow
def test_an_address_leads_to_a_table_and_a_webhook(embedded, server):
    [script] = re.findall(r"```sh\n([^`]*\[\[sink\]\][^`]*)```", PAGES[0].read_text())
    rooms = [{"room": 101 + number, "rate": 120.5} for number in range(3)]
    server.on("/rooms", {"rooms": rooms})
    server.on("/hook", Reply(b"", 204))
    secret = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
    embedded.settings |= {"API_URL": f"{server.url}/rooms", "HOOK_URL": f"{server.url}/hook"}
    embedded.settings["HOOK_SECRET"] = secret
    embedded.file.unlink()
    environment = forked.for_shell(embedded.environment)
    subprocess.run(["bash", "-ec", script], cwd=embedded.folder, env=environment, check=True)
    server.on("/rooms", {"rooms": [rooms[0] | {"rate": 99}, rooms[1]]})
    embedded.call("run", "--once")

    with closing(sqlite3.connect(embedded.folder / "mirror.db")) as mirror:
        assert mirror.execute("SELECT * FROM rooms").fetchall() == [(101, 99), (102, 120.5)]
    sent = [request for request in server.requests if request.target == "/hook"]
    events = [Webhook(secret).verify(request.body, dict(request.headers)) for request in sent]
    assert [(event["type"], event["data"]["key"]["room"]) for event in events] == [
        *(("row.changed", "101"), ("row.deleted", "103"))
    ]


def test_getting_started_leads_from_a_csv_to_kafka(embedded, servers):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    text = page("getting-started.md").replace("rooms", embedded.name).replace("8099", str(port))
    start = text[: text.rindex("Add this to `feed.toml`")]
    hook, on_kafka = text[len(start) :].split("\n## Move to Kafka\n")
    embedded.file.unlink()
    follow(embedded, start)
    receiver = embedded.spawn([sys.executable, "receiver.py"])
    eventually(lambda: listens(port))
    follow(embedded, hook)
    embedded.settings |= servers
    follow(embedded, on_kafka)
    *received, last = receiver.stdout.splitlines()
    assert received == [
        "row.changed {'room': '102'}",
        "row.deleted {'room': '201'}",
        "finding.opened the last poll failed",
        *["row.changed {'room': '101'}"] * 2,
        "finding.closed the last poll failed",
        "row.changed {'room': '301'}",
    ]
    assert last.startswith(f"finding.opened subscriber {embedded.name}-rates is stopped")


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_each_link_leads_to_one_place(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists()
        assert not anchor or anchors(target).count(anchor) == 1, (name, anchor)


def test_each_page_that_a_message_or_an_alert_names_is_there():
    files = [ROOT / "docker-compose.yml"]
    files += [path for top in ("streams", "ops", "examples") for path in (ROOT / top).rglob("*.*")]
    texts = (path.read_bytes() for path in files if path.is_file() and path.suffix != ".pyc")
    named = {pair for text in texts for pair in re.findall(rb"(docs/[\w-]+\.md)#?([\w-]*)", text)}
    assert len(named) > 20
    for name, anchor in named:
        assert anchor.decode() in ["", *anchors(ROOT / name.decode())], (name, anchor)


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("\n## Manual\n")[2]
    assert set(re.findall(r"docs/([\w-]+\.md)", manual)) == {p.name for p in ROOT.glob("docs/*.md")}


def test_the_architecture_page_shows_the_tree_as_it_is():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(?!streams/)([a-z_]+/[a-z_/.]*)`", text)
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "streams" / path).exists()] == []
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = " | ".join(linter["contracts"][0]["layers"]).split(" | ")
    assert re.findall(r"(?m)^\| `(\w+)` \|", text.partition("## The code")[2]) == layers
