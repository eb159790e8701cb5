"""What could bring an erased row back, what `erase` owns up to, and who may read the home."""

import shutil
import stat
from unittest.mock import patch

import msgspec
import pytest
from admin.test_erase import MIRROR, NEVER, SECRET, erase, on_disk, people, read
from delivery.sinks.driving import run, sink
from harness import counts

import streams
from streams.admin.erase import lift
from streams.core.protocol.delta_batch import batches_of
from streams.core.protocol.erasure import Exclusion
from streams.runtime.pipeline import open_poller
from streams.stages.poller.kept_out import KeptOut
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import entries
from streams.store.tables import quarantine


def codes(project):
    status = streams.status(project.file, connections=project.connections)
    return [finding.code for finding in status.findings]


@pytest.fixture
def restored(embedded):
    """Call it with a backup's rows: 1 then has a row, is erased, and the backup is put back."""

    def restore(rows):
        ledger, backup = embedded.folder / "home/streams.db", embedded.folder / "backup.db"
        embedded.poll(rows)
        shutil.copy(ledger, backup)
        embedded.poll(people(2))
        erase(embedded)
        shutil.copy(backup, ledger)

    return restore


def test_a_copy_must_have_its_entrys_id_though_the_entry_is_erased(embedded):
    for value in (1, 2):
        embedded.poll([{"id": n, "value": value} for n in (1, 2)])
    latest = {delta.key["id"]: delta for delta in embedded.ledger()}
    erase(embedded)
    with embedded.database() as database:

        def append(delta, **changes):
            copy = msgspec.structs.replace(delta, **changes)
            return entries.append(database, embedded.epoch().partition_id(0), batches_of([copy]))

        for delta in latest.values():
            assert append(delta).seq == 5
            with pytest.raises(streams.StreamsError, match="differs from its ledger entry"):
                append(delta, id="0" * 64)


def test_a_restored_file_loses_the_content_as_it_is_opened(embedded, restored):
    restored([*people(), {"id": 1, "street": SECRET}])
    assert SECRET not in embedded.call("export").stdout
    assert SECRET.encode() not in on_disk(embedded)
    assert counts(embedded.poll()) == {"unchanged": 1, "held": 1}
    assert "erasure_unfinished" in codes(embedded)
    assert erase(embedded).deleted
    assert codes(embedded) == []
    assert streams.verify(embedded.file, connections=embedded.connections).ok


def test_a_key_that_the_backup_never_had_is_kept_out_by_its_hash(embedded, restored):
    restored(people()[1:])
    assert b'"1"' not in (embedded.folder / "home/erased" / embedded.name).read_bytes()
    assert embedded.results("check")[0]["poll"]["held"] == 1
    assert counts(embedded.poll()) == {"unchanged": 1, "held": 1}
    assert SECRET.encode() not in on_disk(embedded)


@pytest.mark.parametrize("rows", [people(), people()[1:]], ids=["known", "unknown"])
def test_a_key_can_be_let_in_after_a_restore(embedded, restored, rows):
    restored(rows)
    lift(embedded.feed, embedded.mode, Exclusion("", {"id": "1"}), NEVER)
    assert counts(embedded.poll(people())) == {"unchanged": 1, "new": 1}
    assert read(embedded)[-1].after == people()[0]


def test_the_file_of_erasures_is_made_from_the_ledger_and_outlasts_a_cut_line(embedded):
    embedded.poll(people())
    erase(embedded)
    path = embedded.folder / "home/erased" / embedded.name
    line = path.read_text()
    path.write_text(line[:70])
    embedded.poll()
    assert path.read_text() == f"{line[:70]}\n{line}"


def test_a_keyless_row_with_an_erased_key_is_counted_without_its_content(embedded):
    embedded.poll(people())
    erase(embedded)
    report = embedded.poll([people()[1], f'{{"id": 1, "street": "{SECRET}', '{"id": 12, "oak'])
    assert report["quarantined"] == 2
    with embedded.database() as database:
        kept = [subject.latest.raw for subject in quarantine.subjects(database, embedded.epoch())]
    assert sorted(kept) == [b"", b'{"id": 12, "oak']


def test_the_nearest_key_is_one_with_other_zeros(embedded):
    embedded.poll([{"id": "00007"}, {"id": "00017"}])
    assert "nearest key is id=00007" in embedded.call("ledger erase", "0007", status=3).stdout


def test_a_mistyped_key_is_kept_out_and_the_nearest_is_named(embedded):
    embedded.poll([{"id": "ada@example.org"}, {"id": "bob@example.org"}])
    said = embedded.call("ledger erase", "Ada@exmaple.org", status=3).stdout
    assert "nothing was found" in said
    assert "nearest key is id=ada@example.org" in said
    assert counts(embedded.poll([{"id": "Ada@exmaple.org"}], allow_deletes=True))["held"] == 1
    assert embedded.results("ledger erase", "ada@example.org")[0]["found"]


def test_each_place_that_keeps_the_content_is_named(embedded):
    files = sink("lake", type="files", path="lake")
    embedded.configure(MIRROR + files)
    run(embedded, people())
    embedded.configure(files)
    [done] = embedded.results("ledger erase", 1, status=3)
    uncleared = [left["what"] for left in done["remains"] if left["uncleared"]]
    assert sorted(uncleared) == ["the sink lake", "the sink out"]


@pytest.mark.parametrize("made_before", [False, True])
def test_a_new_home_is_its_owners_alone_and_check_reports_one_that_is_not(embedded, made_before):
    home = embedded.folder / "home"
    if made_before:
        home.mkdir(0o755)
    embedded.poll(people())
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, home / "streams.db")] == [
        *(0o700, 0o600)
    ]
    assert "chmod" not in embedded.call("check").stdout
    home.chmod(0o755)
    assert f"chmod -R go-rwx {home}" in embedded.call("check").stdout


def test_a_folder_with_other_uses_keeps_its_mode(embedded):
    embedded.settings["STREAMS_HOME"] = str(embedded.folder)
    embedded.folder.chmod(0o755)
    embedded.poll(people())
    assert stat.S_IMODE(embedded.folder.stat().st_mode) == 0o755
    assert stat.S_IMODE((embedded.folder / "streams.db").stat().st_mode) == 0o600


def test_reprocessing_leaves_out_a_keyless_row_from_before_a_key_was_let_in(kafka):
    kafka.poll([*people(), f'{{"id": 1, "street": "{SECRET}'])
    erase(kafka)
    lift(kafka.feed, kafka.mode, Exclusion("", {"id": "1"}), NEVER)
    kafka.poll([{"id": 1}, people()[1]])
    [done] = kafka.results("reprocess", "--dry-run")
    assert (done["new"], done["quarantined"]) == (2, 0)


@pytest.mark.parametrize("stalls", ["before its begin marker", "after it"])
@pytest.mark.parametrize("tables", ["", '[cursor]\norder = "at"'], ids=["snapshot", "cursor"])
def test_a_poll_that_stalls_over_an_erasure_gives_no_delta_for_the_key(kafka, tables, stalls):
    def read_then_stall(kept_out):
        read_erased(kept_out)
        if turns and turns.pop(0):
            erase(kafka)

    read_erased, turns = KeptOut.read_erased, [stalls != "after it", stalls == "after it"]
    kafka.configure(f"{tables}\n[topics]\npartitions = 1")
    kafka.poll(people())
    kafka.write(people(2))
    with (
        open_poller(kafka.feed, kafka.mode, NEVER) as poller,
        patch.object(KeptOut, "read_erased", read_then_stall),
    ):
        poller.poll("", PollOptions())  # as one that has lost its lease
    kafka.poll()
    assert [delta.op for delta in kafka.ledger() if delta.key == {"id": "1"}] == ["new", "deleted"]
    with kafka.database() as database:
        assert not list(quarantine.subjects(database, kafka.epoch()))
