"""`streams check` foretells a poll, and leaves no trace."""

from harness import counts

from ops.servers import Redis
from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.topics import Admin

ROWS = [{"id": number, "price": 10} for number in range(30)]


def test_on_a_new_feed_it_creates_nothing(project):
    project.write(ROWS)
    files = set(project.folder.rglob("*"))
    [found] = project.results("check")
    assert (found["ok"], counts(found["poll"]), len(found["deltas"])) == (True, {"new": 30}, 3)
    assert set(project.folder.rglob("*")) == files
    if not project.connections.embedded:
        assert Admin(Cluster(project.connections)).describe(project.name) == {}
        assert project.epoch() is None


def test_it_gives_the_counts_of_the_next_poll_and_changes_no_state(project):
    def remembered():
        with project.database() as database:
            scopes = database.query("SELECT * FROM scopes WHERE feed = ?", project.name)
        return scopes, project.ledger()

    project.poll(ROWS)
    before = remembered()
    # More than one batch, so that the last row repeats one that an earlier batch brought.
    more = [{"id": number} for number in range(100, 5200)]
    project.write([{"id": 0, "price": 11}, *ROWS[2:], *more, more[0]])
    [found] = project.results("check")
    assert remembered() == before
    [changed] = (delta for delta in found["deltas"] if delta["op"] == "changed")
    assert (changed["before"], changed["changed_fields"]) == (ROWS[0], ["price"])
    assert found["poll"] == project.poll()
    assert (found["poll"]["deleted"], found["poll"]["duplicates"]) == (1, 1)


def test_it_foretells_withheld_deletes_a_storm_and_a_misspelled_field(embedded):
    embedded.poll(ROWS)
    embedded.configure('[policy]\nignore = ["prise"]')
    embedded.write([{"id": number, "price": 11} for number in range(10)])
    shown = embedded.call("check", status=3).stdout
    for expected in ("deletes withheld", "all only in `price`", "none of 10 rows has `prise`"):
        assert expected in shown


def test_each_failure_is_told_and_the_rest_is_still_tried(kafka, tmp_path_factory):
    kafka.settings["STREAMS_REDIS_URL"] = Redis(tmp_path_factory.mktemp("never-started")).url
    [found] = kafka.results("check", status=1)
    results = {check["check"]: check["ok"] for check in found["checks"]}
    assert results == {"ledger": True, "kafka": True, "redis": False, "source": False}
