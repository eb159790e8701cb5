"""Erasing a key: nothing of its content stays, and everything else goes on."""

import json
import sqlite3
import threading
from contextlib import closing
from unittest.mock import patch

import pyarrow.parquet
import pytest
from delivery.sinks.driving import run, sink
from harness import counts

import streams
from streams.admin import erase as erasing
from streams.admin.feed_life import begin_epoch
from streams.admin.reconcile import reconcile
from streams.admin.reprocess import reprocess
from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.erasure import Exclusion
from streams.delivery.sinks.kafka import Debezium
from streams.delivery.sinks.sql.sink import SqlSink
from streams.feed.file import load_feed
from streams.stages.writer.stage import record_reports
from streams.store.audit import archive, heads, proofs
from streams.store.audit.verify import verify
from streams.store.ledger import erasures, findings, holds, polls
from streams.store.tables import quarantine

SECRET = "zebra-lane"
NEVER = threading.Event()
MIRROR = sink(type="sql", url="sqlite:///home/m.db", table="t", history_table="h")


def people(street=1, **more):
    return [
        {"id": 1, "at": street, "street": f"{SECRET} {street}", **more},
        {"id": 2, "at": 1, "street": "elm"},
    ]


def erase(project, **key):
    it = Exclusion("", key or {"id": "1"}, reason="a request")
    return erasing.erase(project.feed, project.mode, it, NEVER)


def read(project):
    return list(streams.subscribe(project.name, follow=False, connections=project.connections))


def on_disk(project):
    return b"".join(
        path.read_bytes() for path in project.folder.glob("home/**/*") if path.is_file()
    )


def test_the_content_goes_and_everything_else_goes_on(project):
    project.poll(people())
    project.poll([*people(2), {"id": 1, "street": SECRET}, f'{{"id": 1, "x": "{SECRET}'])
    with project.database() as database:
        before = heads.take(database, project.name)
    done = erase(project)
    assert (done.deleted, done.entries, done.quarantined, done.finished) == (True, 2, 2, True)
    assert SECRET.encode() not in on_disk(project)

    ours = [delta for delta in read(project) if delta.key == {"id": "1"}]
    assert [(delta.op, delta.erased, delta.before, delta.after) for delta in ours] == [
        ("new", True, None, {"id": "1"}),
        ("changed", True, {"id": "1"}, {"id": "1"}),
        ("deleted", True, {"id": "1"}, None),
    ]
    assert counts(project.poll(people(3))) == {"unchanged": 1, "held": 1}
    assert reconcile(project.feed, project.mode, NEVER, documents=False).summary()["ok"]
    again = erase(project)
    assert (again.deleted, again.entries) == (False, 2)
    with project.database() as database:
        found = verify(database, project.name, [before])
        assert (found.ok, found.entries, found.erased) == (True, 4, 2)
        assert not list(quarantine.subjects(database, project.epoch()))
        assert not findings.standing(database, project.name)
        assert SECRET not in repr(list(archive.lines(database, project.name, None, None, None)))

    erasing.lift(project.feed, project.mode, Exclusion("", {"id": "1"}), NEVER)
    assert counts(project.poll([{"id": 1, "street": "new"}, people()[1]])) == {
        "new": 1,
        "unchanged": 1,
    }
    last = streams.history(project.file, 1, connections=project.connections)[-1]
    assert (last.version, last.erased, last.after["street"]) == (4, False, "new")


def test_a_rebuilt_state_and_reprocessing_bring_nothing_back(kafka):
    kafka.poll(people())
    kafka.poll(people(2))
    erase(kafka)
    epoch = kafka.epoch()
    with kafka.database() as database, kafka.mode.open_states(database, epoch) as states:
        for state in states:
            state.erase()
    assert counts(kafka.poll(people(3))) == {"unchanged": 1, "held": 1}
    with kafka.database() as database, kafka.mode.open_states(database, epoch) as states:
        kept = [(state.load(), state.entries("", [b'["","1"]', b'["","2"]'])) for state in states]
    assert "elm" in repr(kept)
    assert SECRET not in repr(kept)

    copy = kafka.folder / "copy.toml"
    copy.write_text(kafka.file.read_text().replace(kafka.name, f"{kafka.name}-copy"))
    done = reprocess(kafka.name, load_feed(copy), kafka.mode, NEVER, dry_run=False)
    assert (done.new, done.changed, done.deleted) == (1, 0, 0)
    assert streams.poll(copy, connections=kafka.connections).held == 1


def test_a_ledger_from_before_the_erasure_learns_of_it_from_the_report(embedded):
    embedded.poll(people())
    path = embedded.folder / "home/streams.db"
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        erase(embedded)
        with embedded.database() as database:
            reports = polls.where(database, "outcome = 'erasure'")
        backup.backup(live)
    (embedded.folder / "home/erased" / embedded.name).unlink()
    with embedded.database() as database:
        record_reports(database, reports)
        assert list(erasures.excluded(database, embedded.name)) == [b'["","1"]']
        assert [it.code for it in findings.standing(database, embedded.name)] == [
            "erasure_unfinished"
        ]


def test_a_run_says_what_ends_the_wait_of_a_held_row(embedded):
    embedded.poll(people())
    assert "hold release" not in embedded.call("run", "--once").stdout
    assert "legal hold" in embedded.call("hold add", "1", "--reason", "case 9").stdout
    said = embedded.call("run", "--once").stdout
    assert "1 held" in said
    assert "until `streams hold release`" in said


def test_a_hold_refuses_it(embedded):
    embedded.poll(people())
    event = holds.HoldEvent(action="add", scope="", key={"id": "1"}, reason="case 9", by="a")
    with embedded.database() as database:
        holds.record(database, embedded.name, event)
    with pytest.raises(StreamsError, match=r"legal hold \(case 9\)"):
        erase(embedded)
    assert SECRET in repr(embedded.ledger())


@pytest.mark.parametrize(
    "step",
    ["_delete_for_subscribers", "erasing.covers", "erasing.clear_set_aside", "erase_in_sinks"],
)
def test_it_can_be_stopped_at_any_step_and_run_again(embedded, monkeypatch, step):
    embedded.poll([*people(), {"id": 1, "street": SECRET}])
    with monkeypatch.context() as patch:
        patch.setattr(
            f"streams.admin.erase.{step}", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        with pytest.raises(KeyboardInterrupt):
            erase(embedded)
    status = streams.status(embedded.file, connections=embedded.connections)
    assert "erasure_unfinished" in [finding.code for finding in status.findings]
    assert streams.verify(embedded.file, connections=embedded.connections).ok
    erase(embedded)
    assert SECRET.encode() not in on_disk(embedded)
    assert [delta.op for delta in embedded.ledger()].count("deleted") == 1


def test_an_epoch_under_another_key_is_erased_too(embedded):
    embedded.configure(key=["at", "id"])
    embedded.poll(people())
    embedded.poll(people(2))
    embedded.configure()
    begin_epoch(embedded.feed, embedded.mode, force=False)
    embedded.poll(people(3))
    assert erase(embedded).entries == 4
    assert SECRET.encode() not in on_disk(embedded)
    assert streams.verify(embedded.file, connections=embedded.connections).erased == 4
    embedded.configure(key=["at"])
    with pytest.raises(StreamsError, match="keeps erased keys out"):
        begin_epoch(embedded.feed, embedded.mode, force=False)


def test_parked_rows_and_documents_go_unless_another_key_shares_one(embedded):
    documents = '[documents]\nfield = "file"\nfolder = "in"\nstore = "home/store"\n'
    embedded.configure(documents + '[cursor]\norder = "at"')
    (embedded.folder / "in").mkdir()
    (embedded.folder / "in/own").write_text(SECRET)
    (embedded.folder / "in/shared").write_text("a form")
    embedded.poll([*people(1, file="shared")[:1], {"id": 2, "at": 1, "file": "shared"}])
    embedded.poll(people(2, file="own")[:1])
    assert embedded.poll(people(3, file="missing")[:1])["quarantined"] == 1
    done = erase(embedded)
    assert done.documents == 1
    assert any("share" in left.until for left in done.remains)
    assert embedded.poll(people(4, file="own")[:1])["held"] == 1
    assert SECRET.encode() not in on_disk(embedded)
    assert b"a form" in on_disk(embedded)


def test_a_document_of_a_poll_that_was_held_back_goes_and_is_not_missed(embedded):
    documents = '[documents]\nfield = "file"\nfolder = "in"\nstore = "home/store"\n'
    embedded.configure(documents + "[changes]\nmax_fraction = 0.1")
    (embedded.folder / "in").mkdir()
    for name in "ab":
        (embedded.folder / "in" / name).write_text(SECRET + name)
    embedded.poll(people(file="a"))
    assert embedded.poll(people(file="b"))["outcome"] == "held_back"
    assert erase(embedded).documents == 2
    assert SECRET.encode() not in on_disk(embedded)
    erasing.lift(embedded.feed, embedded.mode, Exclusion("", {"id": "1"}), NEVER)
    assert embedded.poll(people(file="a"))["new"] == 1
    with embedded.database() as database:
        assert not findings.standing(database, embedded.name)


def test_a_row_that_is_nothing_but_its_key_still_verifies(embedded):
    embedded.poll(['{"id":"1"}', '{"id":"2"}'])
    erase(embedded)
    assert streams.verify(embedded.file, connections=embedded.connections).ok


def mirrored(project):
    with closing(sqlite3.connect(project.folder / "home/m.db")) as mirror:
        return mirror.execute("SELECT _epoch, id FROM h ORDER BY 1, 2").fetchall()


def test_a_sql_sinks_history_is_erased_under_each_epochs_key(embedded):
    rows = [{"id": 1, "code": 2, "street": SECRET}, {"id": 2, "code": 1}]
    embedded.configure(MIRROR, key=["code"])
    run(embedded, rows)
    embedded.configure(MIRROR)
    begin_epoch(embedded.feed, embedded.mode, force=False)
    run(embedded, rows)
    done = json.loads(embedded.call("ledger erase", 1, "--json").stdout)
    assert (done["entries"], done["finished"]) == (2, True)
    assert SECRET.encode() not in on_disk(embedded)
    assert (run(embedded), mirrored(embedded)) == ({}, [(1, 2), (2, 2)])
    embedded.configure()
    assert "the sink out" in [left.what for left in erase(embedded).remains]


def test_a_database_that_a_sink_has_left_is_named(embedded):
    for declared in (MIRROR, MIRROR.replace("m.db", "other.db")):
        embedded.configure(declared)
        assert run(embedded, people()) == {}
    done = erase(embedded)
    uncleared = [left.what for left in done.remains if left.uncleared]
    assert (uncleared, done.needs_a_look) == (
        ["the sink out, earlier at sqlite:///home/m.db"],
        True,
    )


def test_a_sink_cannot_store_what_it_read_before_the_erasure(embedded, monkeypatch):
    def erase_first(*arguments):
        monkeypatch.undo()
        erase(embedded)
        SqlSink.deliver(*arguments)

    embedded.configure(MIRROR)
    embedded.poll(people())
    embedded.poll(people()[1:])  # so the erasure has no delete to send
    monkeypatch.setattr(SqlSink, "deliver", erase_first)
    assert (run(embedded), mirrored(embedded)) == ({}, [(1, 2)])


def test_a_sink_that_is_busy_is_tried_again_and_a_dead_one_leaves_it_unfinished(embedded):
    embedded.configure(MIRROR)
    run(embedded, people())
    with patch.object(SqlSink, "erase", side_effect=Unavailable("locked")) as erasure:
        with patch("streams.admin.erase.TRYING_SECONDS", 0.01):
            assert not erase(embedded).finished
        erasure.side_effect = [Unavailable("locked"), True]
        assert erase(embedded).finished


def test_erased_deltas_say_so_in_parquet_and_fit_connects_types(embedded):
    (embedded.folder / "s.json").write_text('{"properties": {"id": {"type": "integer"}}}')
    embedded.configure(sink(type="files", path="out", format="parquet"), top='schema = "s.json"')
    embedded.poll(people())
    erase(embedded)
    assert run(embedded) == {}
    (path,) = embedded.folder.glob("out/*/*")
    assert pyarrow.parquet.read_table(path)["erased"].to_pylist() == [True, False, True]
    encode = Debezium(embedded.feed, with_schema=True)
    assert [len(encode(delta)) for delta in embedded.ledger()] == [1, 1, 2]


def test_after_a_move_it_is_proven_and_reaches_or_names_the_ledger_that_was_left(kafka):
    servers, embedded = kafka.settings, {"STREAMS_HOME": kafka.settings["STREAMS_HOME"]}
    kafka.settings = embedded
    kafka.poll(people())
    kafka.settings = servers
    kafka.mode.move_feed(kafka.feed, "", NEVER)
    kafka.settings = servers | {"STREAMS_HOME": str(kafka.folder / "elsewhere")}
    assert "Not cleared, and until when:\n    the embedded ledger" in (
        kafka.call("ledger erase", 1, status=3).stdout
    )
    assert SECRET.encode() in on_disk(kafka)
    kafka.settings = servers
    assert not erase(kafka).needs_a_look
    assert SECRET.encode() not in on_disk(kafka)
    with kafka.database() as database:
        head = heads.take(database, kafka.name)
        assert verify(database, kafka.name, [head]).ok
        assert len(proofs.prove_key(database, kafka.epoch(), "", {"id": "1"}, head).entries) == 2
    kafka.settings = embedded
    with pytest.raises(StreamsError, match="feed move"):
        erase(kafka, id="2")
    with kafka.database() as database:
        assert list(erasures.excluded(database, kafka.name)) == [b'["","1"]']
