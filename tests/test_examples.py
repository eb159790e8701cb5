"""Each example, against its own server, doing what its README says."""

import json
import re
import shutil
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from harness import ROOT, Project, counts, eventually


def serve(project: Project, example: str) -> None:
    """Copy an example into the project, under the project's name and on a free port."""
    shutil.copytree(
        ROOT / "examples" / example,
        project.folder,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".streams"),
    )
    server = project.spawn([sys.executable, "server.py", "0"])
    address = eventually(lambda: re.search(r"(127\.0\.0\.1:\d+)\n", server.stdout))[1]
    settings = re.sub(r"127\.0\.0\.1:\d+", address, project.file.read_text())
    project.file.write_text(re.sub(r'^name = ".*"', f'name = "{project.name}"', settings))


def edit(path: Path, old: str, new: str) -> None:
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def edit_record(path: Path, index: int, **fields: object) -> None:
    records = json.loads(path.read_text())
    records[index] |= fields
    path.write_text(json.dumps(records))


def test_grant_portal(project: Project, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PORTAL_TOKEN", "example-token")
    serve(project, "grant_portal")
    awards = project.folder / "awards.json"
    assert counts(project.poll()) == {"new": 5}
    assert counts(project.poll()) == {"unchanged": 5}

    awards.write_text(json.dumps(json.loads(awards.read_text())[:-1]))
    edit_record(awards, 0, amount=85000)
    edit_record(awards, 1, status="unknown")
    [report] = project.results("run", "--once", status=3)
    assert counts(report) == {"changed": 1, "deleted": 1, "quarantined": 1, "unchanged": 2}
    [changed] = [delta for delta in project.ledger() if delta.op == "changed"]
    assert list(changed.changed_fields) == ["amount"]
    [quarantined] = project.results("quarantine list")
    assert 'status: "unknown"' in quarantined["reason"]


@pytest.mark.slow
def test_hotel_inventory(project: Project) -> None:
    serve(project, "hotel_inventory")
    listing, hotels = project.folder / "hotels.toml", project.folder / "hotels.json"
    address = re.search(r"127\.0\.0\.1:\d+", project.file.read_text())[0]
    edit(listing, "127.0.0.1:8802", address)
    edit(listing, 'name = "hotels"', f'name = "{project.name}-list"')
    edit(project.file, 'feed = "hotels"', f'feed = "{project.name}-list"')

    def run(at, status=0):
        return list(
            map(counts, project.results("run", listing, "--once", "--at", at, status=status))
        )

    assert run("2026-03-01") == [{"new": 3}, {"new": 2190}]
    (project.folder / "bookings.csv").write_text("harbour,twin,2026-03-05\n")
    edit_record(hotels, 2, down=True)
    assert run("2026-03-02", status=1)[1] == {"new": 4, "changed": 1, "unchanged": 1455}

    hotels.write_text(json.dumps(json.loads(hotels.read_text())[:2]))
    assert run("2026-03-02") == [
        {"unchanged": 2, "deleted": 1},
        {"unchanged": 1460, "deleted": 730},
    ]


def test_public_records(project: Project) -> None:
    serve(project, "public_records")
    permits = project.folder / "repository/permits.json"
    minutes = project.folder / "repository/minutes.json"
    assert counts(project.poll()) == {"new": 5}
    documents = [delta.document for delta in project.ledger() if delta.document]
    originals = [path.read_bytes() for path in (project.folder / "documents").iterdir()]
    store = project.folder / ".streams/documents"
    assert {doc.payload_sha256: (store / doc.place).read_bytes() for doc in documents} == {
        sha256(content).hexdigest(): content for content in originals
    }
    assert counts(project.poll()).keys() == {"duplicates"}

    hold = "P-1", "--scope", "permits", "--reason", "Under appeal"
    project.call("hold add", *hold)
    edit_record(permits, 0, title="Footbridge closure", modified_at="2026-03-01T09:00:00Z")
    edit_record(minutes, 0, withdrawn=True, modified_at="2026-03-01T09:00:00Z")
    report = project.poll()
    assert (report["held"], report["changed"], report["deleted"]) == (1, 0, 1)
    project.call("hold release", *hold)
    assert project.poll()["changed"] == 1

    edit_record(permits, 0, title="Edited in silence")
    report = project.poll()
    assert (report["quarantined"], report["changed"]) == (1, 0)
    [verdict] = project.results("ledger verify")
    assert (verdict["ok"], verdict["entries"]) == (True, 7)
