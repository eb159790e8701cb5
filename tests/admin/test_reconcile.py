"""`streams reconcile` and `ledger history`."""

import json
import threading
from contextlib import closing

from delivery.subscribers.reading import ONE_PARTITION, rows
from redis import Redis

from streams.admin import reconcile

CURSOR = """[cursor]\norder = "at"\ndeleted = "gone"
[documents]\nfield = "file"\nfolder = "."\nstore = "store" """


def findings(project, *flags, status):
    *found, summary = project.results("reconcile", *flags, status=status)
    assert summary["ok"] == (status == 0)
    return sorted((item["kind"], item["key"] and item["key"]["id"]) for item in found)


def in_process(project):
    found = reconcile.reconcile(project.feed, project.mode, threading.Event(), documents=False)
    return [(item.kind, item.key and item.key["id"]) for item in found]


def test_each_kind_of_difference_is_listed_and_nothing_changes(project):
    (project.folder / "schema.json").write_text('{"properties": {"value": {"minimum": 0}}}')
    project.configure('[policy]\nignore = ["at"]', top='schema = "schema.json"')
    project.poll(rows(7))
    project.poll(rows(6))
    project.call("hold add", 4, "--reason", "a case")
    aside = [{"id": 4, "value": 9}, {"id": 5, "value": -1}, {"no": "key"}]
    project.write([*({**row, "at": "noon"} for row in rows(4)), *aside])
    assert findings(project, status=0) == [("held", "4"), ("quarantined", "5")]
    before = project.ledger()
    project.write([*rows(2), {"id": 2, "value": 1}, {"id": 6, "value": 0}, *aside])
    assert findings(project, status=3)[:4] == [
        ("differing", "2"),
        ("extra", "3"),
        ("held", "4"),
        ("missing", "6"),
    ]
    assert project.ledger() == before
    (project.folder / "rows.jsonl").unlink()
    assert project.call("reconcile", status=1).stdout == ""


def test_a_state_that_strays_from_the_ledger(project, monkeypatch):
    project.configure(ONE_PARTITION)
    project.poll(rows(3))
    lost, ghost = b'["","1"]', b'["","9"]'
    if project.connections.embedded:
        with project.database() as database:
            ((packed,),) = database.query("SELECT packed FROM digest_segments")
            database.execute("UPDATE digest_segments SET packed = ?", packed.replace(lost, ghost))
        assert in_process(project) == [("state", "1"), ("state", "9")]
        return
    epoch = project.epoch()
    with closing(Redis.from_url(project.connections.redis_url)) as redis:
        [name] = redis.scan_iter(f"*{project.name}*digests*", 10_000)
        redis.hset(name, 0, redis.hget(name, 0).replace(lost, ghost))
        assert in_process(project) == [("state", "1"), ("state", "9")]
    with project.database() as database, project.mode.open_states(database, epoch) as states:
        states[0].erase()
    monkeypatch.setattr("streams.admin.state_check.CATCH_UP_SECONDS", 0)
    assert in_process(project) == [("state", None)]


def test_a_poll_during_the_run_is_no_discrepancy(project, monkeypatch):
    project.poll(rows(3))
    check_state = reconcile.check_state

    def poll_first(*arguments, **options):
        monkeypatch.undo()
        project.poll(rows(4, value=1)[1:])
        return check_state(*arguments, **options)

    monkeypatch.setattr(reconcile, "check_state", poll_first)
    assert in_process(project) == []


def test_a_cursor_feed_and_its_documents(project):
    project.configure(CURSOR)
    records = [{"id": n, "at": 10 + n, "file": f"{n}.txt"} for n in range(6)]
    for n in range(5):
        (project.folder / f"{n}.txt").write_text(f"document {n}")
    project.poll(records)
    project.poll(records := [*records, {"id": 4, "at": 20, "gone": True}])
    assert findings(project, status=3) == [("undelivered", "5")]
    project.call("quarantine dismiss", "--all", "--reason", "it was never filed")
    assert findings(project, "--documents", status=0) == [("quarantined", "5")]

    late, beyond = {"id": 7, "at": 1}, {"id": 8, "at": 30}
    project.write([records[0] | {"title": "edited"}, *records[2:], late, beyond])
    (project.folder / "2.txt").write_text("swapped")
    [stored] = [d.document for d in project.ledger() if d.key == {"id": "3"}]
    (project.folder / "store" / stored.place).write_text("document X")
    assert findings(project, "--documents", status=3) == [
        ("differing", "0"),
        ("document", "3"),
        ("document_drift", "2"),
        ("extra", "1"),
        ("missing", "7"),
        ("pending", "8"),
        ("quarantined", "5"),
    ]


def test_history_says_when_a_row_was_last_seen(project):
    project.configure(ONE_PARTITION)

    def poll(source):
        project.poll(source)
        with project.database() as database:
            sql = "SELECT record FROM polls WHERE feed = ? ORDER BY next_offset DESC LIMIT 1"
            return json.loads(database.query(sql, project.name)[0][0])["polled_at"]

    poll(rows(30))
    poll(rows(30, value=1))
    with_29 = poll([*rows(30, value=1), {"id": "other"}])
    with_28 = poll(rows(29, value=1))
    poll(rows(2, value=1))  # its deletes are withheld
    life = project.results("ledger history", 29)
    assert [entry["op"] for entry in life] == ["new", "changed", "deleted"]
    assert life[-1]["last_seen_at"] == with_29
    assert project.results("ledger history", "id=28")[-1]["last_seen_at"] == with_28
    assert "no entry for id=77" in project.call("ledger history", 77, status=1).stderr
