"""An upgrade finds everything half done: sinks behind, an approval unused, a poll still open."""

import json
import sqlite3
from contextlib import closing

import psycopg
import pytest
from delivery.sinks.driving import sink
from harness import counts, eventually, json_lines
from sources.rig import Reply
from upgrade.test_stored import running, write_key_pair

from ops.chaos.evidence import raw_messages

MARKER = "to-be-forgotten"
STALLING_SOURCE = """
import json, pathlib, time

def rows(**_):
    here = pathlib.Path(__file__).parent
    yield from map(json.loads, (here / "rows.jsonl").read_text().splitlines())
    if (here / "stall").exists():
        time.sleep(600)
"""


def sinks(project, server):
    declared = [
        sink("mirror", type="sql", url="sqlite:///mirror.db", table="rows", history_table="past"),
        sink("hook", type="webhook", url=f"{server.url}/hook"),
        sink("lake", type="files", path="lake"),
    ]
    if "STREAMS_KAFKA" in project.settings:
        declared.append(sink("topic", type="kafka", topic=f"{project.name}-out"))
    return "".join(declared)


def test_sinks_holds_approvals_erasures_heads_and_proofs_go_on(unmigrated, last_release, server):
    project, folder = unmigrated, unmigrated.folder
    server.on("/hook", Reply())
    declared = sinks(project, server)
    write_key_pair(folder)
    rows = {n: {"id": n, "rate": 1.5, "name": "Zoë"} for n in range(100)}
    rows[3]["name"] = MARKER

    def poll(status=0):
        project.write(rows.values())
        (report,) = project.results("run", "--once", status=status)
        return counts(report)

    with running(project, last_release):
        project.configure(declared)
        assert poll() == {"new": 100}
        project.call("hold add", 2, "--reason", "case 7")
        project.call("ledger erase", 3, "--reason", "request 9", status=None)
        project.call("sink", "--once")
        head = project.call("ledger head", "--sign", "private.pem").stdout
        (folder / "head.json").write_text(head)
        proof = project.call("ledger prove", 1, "--head", "head.json").stdout
        (folder / "proof.json").write_text(proof, "utf-8")

        project.configure()  # so that the sinks fall behind
        rows[1]["rate"] = rows[2]["rate"] = 2.5
        for number in range(20, 70):
            del rows[number]
        assert poll(status=3)["changed"] == 1
        assert len(project.results("deletes list", status=None)) >= 50
        project.call("deletes approve", "--reason", "closed")

    project.configure(declared)
    assert poll() == {"unchanged": 48, "deleted": 50, "held": 2}
    assert poll() == {"unchanged": 48, "held": 2}

    deltas = project.results("tail", "--from-start", "--no-follow")
    assert len(deltas) == 100 + 1 + 1 + 50
    assert MARKER not in json.dumps(deltas)
    ids = sorted(delta["id"] for delta in deltas)
    assert sorted(json.loads(seen.body)["data"]["id"] for seen in server.requests) == ids
    lake = [json_lines(file.read_text("utf-8")) for file in folder.glob("lake/**/*.jsonl")]
    assert sorted(delta["id"] for file in lake for delta in file) == ids
    with closing(sqlite3.connect(folder / "mirror.db")) as mirror:
        mirrored = {int(key): rate for key, rate in mirror.execute('SELECT id, rate FROM "rows"')}
        assert mirrored == {n: 2.5 if n == 1 else 1.5 for n in rows if n != 3}
        assert mirror.execute("SELECT count(*) FROM past WHERE id = 1").fetchone() == (2,)
    if bootstrap := project.settings.get("STREAMS_KAFKA"):
        sent = raw_messages(bootstrap, f"{project.name}-out", "read_committed")
        assert sorted(json.loads(value)["id"] for _, value in sent if value) == ids

    signed = ("--head", "head.json", "--public-key", "public.pem")
    (verdict,) = project.results("ledger verify", *signed)
    assert (verdict["ok"], verdict["entries"]) == (True, len(deltas))
    (verdict,) = project.results("ledger verify", *signed, "--proof", "proof.json")
    assert (verdict["ok"], verdict["entries"]) == (True, 1)
    again = project.call("ledger prove", 1, "--head", "head.json").stdout
    assert json.loads(again) == json.loads(proof)

    project.call("hold release", 2, "--reason", "closed")
    assert poll() == {"unchanged": 48, "changed": 1, "held": 1}


@pytest.mark.parametrize("unmigrated", ["kafka"], indirect=True)
def test_a_poll_left_open_on_the_topic_loses_and_repeats_nothing(unmigrated, last_release):
    project = unmigrated
    (project.folder / "stalling.py").write_text(STALLING_SOURCE)
    project.configure(source='[source]\ntype = "python"\nfunction = "stalling:rows"\n')
    rows = [{"id": n, "rate": 1} for n in range(8000)]  # more than a batch

    def on_topic():
        bootstrap = project.settings["STREAMS_KAFKA"]
        return len(list(raw_messages(bootstrap, f"{project.name}.snapshots", "read_committed")))

    with running(project, last_release):
        project.write(rows)
        project.call("run", "--once")
        before = on_topic()
        rows[0]["rate"] = 2
        project.write(rows)
        (project.folder / "stall").touch()
        poller = project.start("poll", "--once")
        eventually(lambda: on_topic() > before + 100)
        poller.process.kill()
        poller.process.wait()
    with psycopg.connect(project.connections.database_url) as database:
        database.execute("DELETE FROM streams.leases")  # as 20 s would

    (project.folder / "stall").unlink()
    project.write(rows[:-1])
    (report,) = project.results("run", "--once")
    assert counts(report) == {"unchanged": 7999, "deleted": 1}
    assert "superseded" in [poll["outcome"] for poll in project.results("polls")]
    later = [(d.key["id"], d.op) for d in project.ledger() if d.version > 1]
    assert sorted(later) == [("0", "changed"), ("7999", "deleted")]
