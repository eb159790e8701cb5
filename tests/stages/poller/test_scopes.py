"""Scopes are polled alone, and deletes never cross them."""

import json

from harness import counts, eventually

SOURCE = '[source]\ntype = "file"\npath = "{scope}.jsonl"'


def with_scopes(project, *names, top=""):
    project.configure(f"[scopes]\nlist = {json.dumps(names)}", source=SOURCE, top=top)


def test_one_scopes_outage_touches_no_other(project):
    with_scopes(project, "a", "ab", "b")
    for name in ("a", "ab", "b"):
        project.write([{"id": 1}, {"id": 2}], f"{name}.jsonl")
    assert counts(project.poll()) == {"new": 6}
    project.write([{"id": 1}], "a.jsonl")
    (project.folder / "b.jsonl").unlink()
    (report,) = project.results("run", "--once", status=1)
    assert counts(report) == {"unchanged": 3, "deleted": 1}
    assert "b.jsonl" in report["reasons"][0]
    assert [(d.scope, d.key) for d in project.ledger() if d.op == "deleted"] == [("a", {"id": "2"})]


def test_an_unlisted_scope_stays_until_it_is_removed(project):
    with_scopes(project, "a", "b")
    for name in "ab":
        project.write([{"id": 1}, {"id": 2}], f"{name}.jsonl")
    project.poll()
    assert "still lists" in project.call("scope remove", "b", status=2).stderr
    with_scopes(project, "a")
    assert counts(project.poll()) == {"unchanged": 2}
    assert [row["listed"] for row in project.results("scope list")] == [True, False]
    assert project.results("scope remove", "b")[0]["deleted"] == 2
    assert [row["scope"] for row in project.results("scope list")] == ["a"]


def test_a_scope_that_hangs_delays_no_other(embedded):
    (embedded.folder / "hotels.py").write_text(
        "import time\n"
        "def rows(scope, **_):\n"
        "    time.sleep(600 if scope == 'slow' else 0)\n"
        "    yield {'id': 1}\n"
    )
    source = '[source]\ntype = "python"\nfunction = "hotels:rows"'
    embedded.configure('[scopes]\nlist = ["slow", "quick"]', source=source, top='every = "100ms"')
    service = embedded.start("run")
    eventually(lambda: len(service.events("poll.no_change")) >= 3)
    assert {event["scope"] for event in service.events("poll.no_change")} == {"quick"}
