"""`streams reprocess`."""

import copy

from delivery.subscribers.reading import ONE_PARTITION, admin, expire, rows
from harness import counts


def sibling(project, tables="", **settings):
    other = copy.copy(project)
    other.name, other.file = f"{project.name}-again", project.folder / "again.toml"
    other.configure(tables, **settings)
    return other


def story(project):
    return sorted((d.polled_at, d.key_bytes, d.op, d.after) for d in project.ledger())


def test_the_same_policy_gives_the_same_history(kafka):
    kafka.poll(rows(30))
    kafka.poll([*rows(28, value=1), {"id": 3, "value": "a duplicate"}, {"no": "key"}])
    assert kafka.poll(rows(5, value=2))["deletes_withheld"]
    kafka.call("hold add", 1, "--reason", "a case")
    kafka.poll(rows(27, value=3))
    (kafka.folder / "rows.jsonl").unlink()
    assert kafka.poll()["outcome"] == "failed"
    live, again = story(kafka), sibling(kafka)
    [report] = kafka.results("reprocess", "--into", again.file, status=3)
    assert story(again) == live == story(kafka)
    assert report["later_deltas"] == report["live_later_deltas"] == len(live) - 30
    assert "already" in kafka.call("reprocess", "--into", again.file, status=2).stderr

    # The new feed goes on by itself, with the hold and with a guard that knows its keys.
    assert counts(again.poll(rows(3, value=3))) == {"unchanged": 2, "held": 1, "missing": 24}


def test_a_dry_run_counts_from_the_first_complete_snapshot(kafka):
    kafka.configure(ONE_PARTITION)
    for value in range(4):
        kafka.poll([{"id": n, "value": value, "rate": value // 3} for n in range(5)])
    expire(kafka, "snapshots", before=3)
    again = sibling(kafka, '[policy]\nignore = ["value"]')
    [report] = kafka.results("reprocess", "--into", again.file, "--dry-run")
    assert (report["polls"], report["new"], report["changed"]) == (3, 5, 5)
    assert (report["later_deltas"], report["live_later_deltas"]) == (5, 10)
    assert (again.epoch(), admin(kafka).describe(again.name)) == (None, {})


def test_another_key_deletes_only_on_evidence(kafka):
    kafka.poll([{"id": 1, "code": "a"}, {"id": 2, "code": "b"}])
    kafka.poll([{"id": 1, "code": "a"}, {"id": 2}])
    kafka.poll([{"id": 1, "code": "c"}, {"id": 2, "code": "b"}])
    again = sibling(kafka, key=("code",))
    kafka.call("reprocess", "--into", again.file, status=3)
    assert [(key, op) for _, key, op, _ in story(again)] == [
        (b'["","a"]', "new"),
        (b'["","b"]', "new"),
        (b'["","a"]', "deleted"),
        (b'["","c"]', "new"),
    ]


def test_a_cursor_feed_with_scopes_keeps_its_documents(kafka):
    tables = """[scopes]\nlist = ["a", "b"]\n[cursor]\norder = "at"\ndeleted = "gone"
        [documents]\nfield = "file"\nfolder = "."\nstore = "store" """
    source = '[source]\ntype = "file"\npath = "{scope}.jsonl"'
    kafka.configure(tables, source=source)
    (kafka.folder / "one.txt").write_text("one")
    for row in ({"id": 1, "at": 1, "file": "one.txt"}, {"id": 1, "at": 2, "gone": True}):
        for scope in "ab":
            kafka.write([row], f"{scope}.jsonl")
        kafka.poll()
    (kafka.folder / "one.txt").unlink()
    again = sibling(kafka, tables, source=source)
    kafka.call("reprocess", "--into", again.file)
    assert story(again) == story(kafka)
    documents = [{d.document for d in feed.ledger() if d.document} for feed in (again, kafka)]
    assert documents[0] == documents[1] != set()


def test_only_a_row_whose_document_was_not_stored_stays_invalid(kafka):
    documents = '[documents]\nfield = "file"\nfolder = "."\nstore = "store"\n'
    (kafka.folder / "row.json").write_text('{"properties": {"rate": {"type": "number"}}}')
    kafka.configure(ONE_PARTITION + documents, top='schema = "row.json"')
    (kafka.folder / "one.txt").write_text("one")
    lost, unfetched = {"id": 1, "file": "gone.txt"}, {"id": 2, "file": "one.txt", "rate": "n/a"}
    assert kafka.poll([lost, unfetched, {"id": 3, "rate": "n/a"}])["quarantined"] == 3
    again = sibling(kafka, documents + '[policy]\nignore = ["seen"]')
    [report] = kafka.results("reprocess", "--into", again.file, "--dry-run", status=3)
    assert (report["new"], report["quarantined"]) == (1, 2)
