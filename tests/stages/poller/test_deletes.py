"""A delete needs evidence."""

import signal
import threading

import pytest
from harness import counts, eventually

from streams.runtime.pipeline import open_poller
from streams.stages.poller.poll import PollOptions

SOURCE = '[source]\ntype = "python"\nfunction = "portal:rows"'
PORTAL = """
import json, pathlib, time
HERE = pathlib.Path(__file__).parent

def rows(**_):
    yield from map(json.loads, (HERE / "rows.jsonl").read_text().splitlines())
    if (HERE / "fail").exists():
        raise OSError("the portal went away")
    while (HERE / "hang").exists():
        (HERE / "hanging").touch()
        time.sleep(0.05)
"""


def ids(*bounds):
    return [{"id": n} for n in range(*bounds)]


def with_portal(project):
    module = project.name.replace("-", "_")
    (project.folder / f"{module}.py").write_text(PORTAL)
    project.configure(source=SOURCE.replace("portal", module))


def test_a_mass_delete_waits_for_allow_deletes(project):
    project.poll(ids(100))
    for _ in range(2):
        report = project.poll(ids(50))
        assert counts(report) == {"unchanged": 50, "missing": 50}
        assert report["deletes_withheld"]
    assert counts(project.poll(allow_deletes=True)) == {"unchanged": 50, "deleted": 50}
    assert counts(project.poll(ids(49))) == {"unchanged": 49, "deleted": 1}


def test_confirm_after_needs_polls_in_a_row_that_agree(project):
    project.configure("[deletes]\nconfirm_after = 2")
    project.poll(ids(100))
    assert project.poll(ids(50))["deleted"] == 0
    assert project.poll(ids(40))["deleted"] == 0
    assert project.poll(ids(40))["deleted"] == 60


def test_confirm_after_never_excuses_unreadable_rows(embedded):
    embedded.configure("[deletes]\nconfirm_after = 2")
    embedded.poll(ids(3))
    assert [embedded.poll([*ids(2), "{broken"])["deleted"] for _ in range(3)] == [0, 0, 0]


def test_a_row_that_is_always_unreadable_does_not_block_deletes_for_ever(project):
    project.poll([*ids(5), "{broken"])
    assert project.poll([*ids(4), "{broken"])["deleted"] == 1


@pytest.mark.slow
def test_a_much_larger_snapshot_of_other_keys_is_no_evidence(embedded):
    embedded.poll(ids(30))
    assert embedded.poll(ids(100, 40_000))["missing"] == 30


def test_a_failed_poll_deletes_nothing_and_its_keys_are_guarded(project):
    with_portal(project)
    project.poll(ids(20))
    (project.folder / "fail").touch()
    report = project.poll(ids(10, 200), allow_deletes=True)
    assert (report["outcome"], report["deleted"]) == ("failed", 0)
    (project.folder / "fail").unlink()
    assert counts(project.poll(ids(20))) == {"unchanged": 20, "missing": report["new"]}


def test_a_killed_pollers_keys_are_guarded_and_its_lease_is_freed(project):
    with_portal(project)
    project.poll(ids(20))
    project.write(ids(6000))
    (project.folder / "hang").touch()
    poller = project.start("poll", "--once")
    eventually((project.folder / "hanging").exists)
    with project.database() as database, database.lease(f"poll {project.name} ", 60) as ours:
        assert not ours
    poller.stop(signal.SIGKILL)
    (project.folder / "hang").unlink()
    report = project.poll(ids(20))
    assert report["deleted"] == 0
    assert report["missing"] == len(project.ledger()) - 20
    assert counts(project.poll(ids(6000))).keys() <= {"new", "unchanged"}


def test_a_lost_sample_withholds_deletes_until_it_is_drawn_again(project):
    project.poll(ids(100))
    with project.database() as database:
        database.execute("DELETE FROM scopes WHERE feed = ?", project.name)
    assert counts(project.poll(ids(99))) == {"unchanged": 99, "missing": 1}
    assert counts(project.poll()) == {"unchanged": 99, "deleted": 1}


def test_a_poller_that_gave_up_on_the_differ_waits_for_it_once_it_is_back(kafka, monkeypatch):
    def poll_without_a_sample(rows, seconds):
        monkeypatch.setattr("streams.modes.kafka.snapshot_log._DIFFER_SECONDS", seconds)
        poller.database.execute("UPDATE scopes SET settled = 0 WHERE feed = ?", kafka.name)
        kafka.write(rows)
        poller.poll("", PollOptions())

    kafka.poll(ids(100))
    with open_poller(kafka.feed, kafka.mode, threading.Event()) as poller:
        poll_without_a_sample(ids(100), seconds=0)
        kafka.poll()  # its differ catches up, and ends
        kafka.start("diff")
        poll_without_a_sample(ids(99), seconds=60)
    assert counts(kafka.poll()) == {"unchanged": 99}
    assert [delta.key for delta in kafka.ledger() if delta.op == "deleted"] == [{"id": "99"}]


@pytest.mark.parametrize(
    ("name", "rows", "footer"),
    [
        ("a.csv", "id,a,b\n1,x,y\n2,x,y\n3,x,y\n", ",total,3\n"),
        ("a.csv", "id,a,b\n1,x,y\n2,x,y\n3,x,y\n", "The end"),
        ("a.jsonl", '{"id":1}\n{"id":2}\n{"id":3}\n', '{"total":3}\n'),
        ("a.jsonl", '{"id":1}\n{"id":2}\n{"id":3}\n', "The end"),
    ],
)
def test_a_cut_does_not_pass_for_the_footer_that_it_took_away(embedded, name, rows, footer):
    def poll(text):
        (embedded.folder / name).write_text(text)
        return embedded.poll()

    embedded.configure(source=f'[source]\ntype = "file"\npath = "{name}"')
    poll(rows + footer)
    report = poll(rows[:-4])
    assert (report["deleted"], report["deletes_withheld"]) == (0, True)
    assert poll("".join(rows.splitlines(True)[:-1]) + footer)["deleted"] == 1
