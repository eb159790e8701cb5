"""Snapshot feeds, from the source to the ledger, in both modes."""

import json
from hashlib import sha256

import pytest
from harness import counts, eventually


def rooms(count, **changes):
    return [{"id": n, "rate": changes.get(f"r{n}", 100)} for n in range(count)]


def test_a_rows_life(project):
    """A→B→A is two deltas; a delete is one, once; a row that comes back is new."""
    other = {"id": "other"}
    for rows in (["A"], ["A"], ["B"], ["A"], [], [], ["A"]):
        project.poll([other, *({"id": "row", "state": state} for state in rows)])
    life = [delta for delta in project.ledger() if delta.key == {"id": "row"}]
    assert [(delta.op, delta.version) for delta in life] == [
        ("new", 1),
        ("changed", 2),
        ("changed", 3),
        ("deleted", 4),
        ("new", 5),
    ]
    assert [d.previous_fingerprint for d in life] == [None, *(d.fingerprint for d in life[:-1])]
    assert [d.before for d in life] == [None, *(d.after for d in life[:-1])]
    assert life[1].changed_fields == ["state"]
    assert life[0].fingerprint == life[2].fingerprint != life[1].fingerprint


def test_a_stored_fingerprint_is_reproduced_from_its_row(project):
    project.configure('[policy]\nignore = ["at"]')
    project.poll(['{"name": "Zo\\u00eb", "id": 7, "at": "noon", "rate": 1.50}'])
    (delta,) = project.ledger()
    row = json.loads(delta.after)
    assert row.pop("at") == "noon"
    canonical = json.dumps(row, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert delta.fingerprint == sha256(canonical.encode()).hexdigest()


def test_an_unchanged_poll_logs_no_change_once(project):
    project.poll(rooms(20))
    done = project.call("run", "--once", "--json")
    assert counts(json.loads(done.stdout)) == {"unchanged": 20}
    assert [json.loads(line)["event"] for line in done.stderr.splitlines()] == ["poll.no_change"]
    assert len(project.ledger()) == 20


def test_ignoring_one_more_field_emits_nothing(project):
    project.poll([{"id": 1, "etag": "a"}])
    project.configure('[policy]\nignore = ["etag"]')
    assert counts(project.poll([{"id": 1, "etag": "b"}])) == {"unchanged": 1}
    project.configure()
    assert counts(project.poll()) == {"changed": 1}


@pytest.mark.slow
def test_many_batches_of_rows_and_of_deletes(project):
    assert counts(project.poll(rooms(12_000))) == {"new": 12_000}
    report = project.poll(rooms(12_000, r5=1, r9000=2)[:9_699] + rooms(12_000)[-1:])
    assert counts(report) == {"changed": 2, "unchanged": 9_698, "deleted": 2_300}
    assert project.results("ledger verify")[0]["entries"] == 14_302


def test_a_bad_row_is_listed_once_and_stops_no_other(project):
    for _ in range(2):
        report = project.poll([{"id": 1}, '{"id": 2, "rate": NaN}', {"id": 3}])
        assert report["quarantined"] == 1
    (listed,) = project.results("quarantine list")
    assert (listed["line"], listed["times"], listed["row"]) == (2, 2, '{"id": 2, "rate": NaN}')
    assert counts(project.poll([{"id": 1}, {"id": 2}, {"id": 3}])) == {"new": 1, "unchanged": 2}
    assert project.results("quarantine list") == []


def test_a_row_that_fails_the_schema_is_seen_but_silent(project):
    (project.folder / "row.json").write_text('{"properties": {"rate": {"minimum": 0}}}')
    project.configure(top='schema = "row.json"')
    project.poll(rooms(2))
    assert counts(project.poll(rooms(2, r1=-5))) == {"unchanged": 1, "quarantined": 1}
    assert counts(project.poll(rooms(2, r1=5))) == {"unchanged": 1, "changed": 1}


def test_a_nul_reaches_the_ledger_in_a_key_and_in_a_row(project):
    project.poll([{"id": "a\0b", "note": "\0"}, {"id": "a\0b", "note": "again"}])
    (delta,) = project.ledger()
    assert (delta.key, json.loads(delta.after)["note"]) == ({"id": "a\0b"}, "\0")
    assert project.results("quarantine list")[0]["key"] == {"id": "a\0b"}


def test_the_service_polls_on_schedule_and_tail_follows(project):
    project.configure(top='every = "200ms"')
    project.poll(rooms(3))
    tail = project.start("tail", "--from-start", "--json")
    service = project.start("run")
    eventually(lambda: service.events("poll.no_change"))
    # Partitions have no order among them, so the edit must not race the first three deltas.
    eventually(lambda: tail.stdout.count("\n") == 3)
    project.write(rooms(3, r1=7))
    eventually(lambda: tail.stdout.count("\n") == 4)
    assert json.loads(tail.stdout.splitlines()[-1])["after"] == {"id": 1, "rate": 7}
    assert (service.stop(), tail.stop()) == (0, 0)


@pytest.mark.slow
def test_a_service_outlives_a_secret_that_is_empty_for_a_while(embedded):
    secret = embedded.folder / "secret"
    secret.write_text("rows")
    embedded.write([{"id": 1}])
    embedded.configure(
        top='every = "1s"', source='[source]\ntype = "file"\npath = "${file:secret}.jsonl"'
    )
    service = embedded.start("run")
    eventually(lambda: service.events("poll.no_change"))
    secret.write_text("")
    eventually(lambda: service.events("poll.failed"))
    embedded.write([{"id": 1}, {"id": 2}])
    secret.write_text("rows")
    eventually(lambda: len(embedded.ledger()) == 2)
    assert service.stop() == 0


def test_bad_rows_that_are_alike_in_one_block_are_each_accounted_for(project):
    rows = [{"id": 1, "v": 1}, {"no": "key"}, {"no": "key"}, {"id": 1, "v": 2}, {"id": 1, "v": 3}]
    summary = project.poll(rows)
    assert counts(summary) == {"new": 1, "quarantined": 2, "duplicates": 2}
    with project.database() as database:
        sql = "SELECT times_in_poll FROM quarantine WHERE feed = ?"
        assert database.query(sql, project.name) == [(2,), (2,)]
