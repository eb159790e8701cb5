"""An approval covers what was seen, and nothing else."""

import pytest
from harness import counts

from streams.admin.approvals import approve, mark_shown
from streams.core.errors import StreamsError
from streams.queries.page import every_item
from streams.queries.reviews import waiting, withheld_keys
from streams.store.ledger import decisions
from streams.store.tables import reviews

SCOPED = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n[scopes]\nlist = ["a", "b"]\n'


def rows(start, stop):
    return [{"id": number, "rate": number * 10} for number in range(start, stop)]


def listed(project, scope=None):
    """As `deletes list` does it, in small pages."""
    epoch = project.epoch()
    with project.database() as database:
        return [
            item
            for review in mark_shown(database, epoch, "deletes", scope)
            for item in every_item(
                lambda at, its=review: withheld_keys(database, epoch, its, cursor=at, limit=7)
            )
        ]


def approved(project, *scope, **more):
    with project.database() as database:
        return approve(database, project.feed, "deletes", *scope, **more)


def ids(items):
    return sorted(int(item.key["id"]) for item in items)


def deleted(project):
    return ids(delta for delta in project.ledger() if delta.op == "deleted")


def test_only_the_keys_that_were_listed_and_are_still_missing_are_deleted(project):
    project.poll(rows(0, 200))
    assert counts(project.poll(rows(50, 200))) == {"unchanged": 150, "missing": 50}
    seen = listed(project)
    assert ids(seen) == list(range(50))
    assert bytes(seen[1].row).replace(b" ", b"") == b'{"id":1,"rate":10}'

    project.poll(rows(100, 200))
    approval = approved(project, reason="sold", by="ana")
    assert (approval.approved, approval.outdated) == (50, True)
    report = project.poll(rows(0, 5) + rows(100, 200))
    assert counts(report) == {"unchanged": 105, "deleted": 45, "missing": 50}
    assert deleted(project) == list(range(5, 50))
    assert ids(listed(project)) == list(range(50, 100))

    # The approval is used up, so the five that came back are guarded again.
    assert counts(project.poll(rows(100, 200))) == {"unchanged": 100, "missing": 55}
    with project.database() as database:
        said = decisions.latest(database, project.name, "deletes.approved").statement
    assert (said.by, said.reason, said.detail["count"]) == ("ana", "sold", 50)


def test_the_poll_that_uses_an_approval_deletes_no_other_key(project):
    project.poll(rows(0, 200))
    project.poll(rows(50, 200))
    assert approved(project).approved == 50
    (project.folder / "rows.jsonl").unlink()
    assert project.poll()["outcome"] == "failed"
    assert counts(project.poll(rows(60, 200))) == {"unchanged": 140, "deleted": 50, "missing": 10}
    assert counts(project.poll()) == {"unchanged": 140, "deleted": 10}
    assert listed(project) == []
    with project.database() as database:
        assert not database.query("SELECT id FROM review_keys WHERE feed = ?", project.name)


def test_an_approval_ends_with_the_poll_that_is_under_way(project):
    project.poll(rows(0, 100))
    project.poll(rows(97, 100))
    report = project.poll(rows(0, 100), progress=lambda _: approved(project))
    assert counts(report) == {"unchanged": 100}
    assert counts(project.poll(rows(97, 100))) == {"unchanged": 3, "missing": 97}


@pytest.mark.slow
def test_an_approval_can_be_withdrawn(project):
    project.poll(rows(0, 100))
    project.poll(rows(50, 100))
    approved(project)
    assert project.results("deletes withdraw", "--reason", "too soon")[0]["approved"] == 50
    assert counts(project.poll()) == {"unchanged": 50, "missing": 50}
    assert "deletes.withdrawn" in project.call("ledger events").stdout


def test_an_approval_does_not_reach_a_scope_that_emptied_since(embedded):
    embedded.configure(source=SCOPED)
    for scope in "ab":
        embedded.write(rows(0, 30), f"{scope}.jsonl")
    embedded.poll()
    embedded.write(rows(20, 30), "a.jsonl")
    embedded.poll()
    assert {item.scope for item in listed(embedded)} == {"a"}
    embedded.write([], "b.jsonl")
    embedded.poll()
    assert approved(embedded).scopes == 1
    assert counts(embedded.poll()) == {"unchanged": 10, "deleted": 20, "missing": 30}
    assert approved(embedded, "b").approved == 30
    assert counts(embedded.poll()) == {"unchanged": 10, "deleted": 30}
    assert embedded.poll()["deletes_withheld"] is False


def test_a_listing_that_has_healed_does_not_approve_what_is_withheld_next(embedded):
    embedded.configure(source=SCOPED)
    whole, cut = rows(0, 30), rows(20, 30)
    for a, b in ((whole, whole), (cut, whole), (whole, [])):
        embedded.write(a, "a.jsonl")
        embedded.write(b, "b.jsonl")
        embedded.poll()
        if a is cut:
            listed(embedded)
    assert "List it again" in embedded.call("deletes approve", "--json", status=1).stderr
    assert len(listed(embedded)) == approved(embedded).approved == 30


def test_an_id_approves_what_it_names_or_nothing(embedded):
    embedded.poll(rows(0, 100))
    embedded.poll(rows(50, 100))
    with embedded.database() as database:
        [first] = waiting(database, embedded.epoch(), "deletes").items
    embedded.poll(rows(60, 100))
    with pytest.raises(StreamsError, match="nothing was approved"):
        approved(embedded, seen=first.seen)
    embedded.poll(rows(50, 100))
    assert approved(embedded, seen=first.seen).approved == 50
    with embedded.database() as database:
        assert waiting(database, embedded.epoch(), "deletes").items[0].approved


def test_a_scope_too_large_for_an_exact_sample_is_approved_to_the_key(embedded):
    embedded.poll(rows(0, 6000))
    embedded.poll(rows(2500, 6000))
    assert approved(embedded).approved == 2500 > 2 * reviews.CHUNK_KEYS
    report = embedded.poll(rows(4000, 6000))
    assert counts(report) == {"unchanged": 2000, "deleted": 2500, "missing": 1500}
    assert deleted(embedded) == list(range(2500))


def test_allowing_deletes_is_recorded(embedded):
    embedded.poll(rows(0, 20))
    assert embedded.poll([], allow_deletes=True, reason="closed")["deleted"] == 20
    with embedded.database() as database:
        [decision] = decisions.listed(database, embedded.name, "deletes.allowed")
    assert decision.statement.reason == "closed"
