"""Under [changes], a poll that would change too much publishes nothing."""

import pytest
from harness import counts

from streams.admin.approvals import approve
from streams.core.errors import SettingsError
from streams.monitor.watcher import Watcher
from streams.stages.poller.guard.breaker import Breaker

BREAKER = "[changes]\nmax_fraction = 0.5\n"


def rows(count=20, **fields):
    return [{"id": number, "rate": 100} | fields for number in range(count)]


def findings(project):
    return [finding.code for finding in Watcher(project.feed, project.mode).look().findings]


def test_a_new_field_is_held_back_and_explained_until_the_policy_ignores_it(project):
    project.configure(BREAKER)
    assert counts(project.poll(rows())) == {"new": 20}
    report = project.poll(rows(25, etag="a"))
    assert (report["outcome"], counts(report)) == ("held_back", {})
    assert "20 of 20 known rows would change" in report["reasons"][0]
    assert 'ignore = ["etag"]' in report["reasons"][0]
    assert len(project.ledger()) == 20
    assert "changes_held_back" in findings(project)

    project.configure(BREAKER + '[policy]\nignore = ["etag"]')
    assert counts(project.poll()) == {"new": 5, "unchanged": 20}
    assert "changes_held_back" not in findings(project)


def release(project):
    with project.database() as database:
        return approve(database, project.feed, "changes").approved


def test_an_approval_covers_the_rows_that_were_shown_and_one_poll(project):
    project.configure(BREAKER)
    project.poll(rows())
    assert project.poll(rows(rate=105))["outcome"] == "held_back"
    assert release(project) == 20
    assert project.poll(rows(rate=0))["outcome"] == "held_back"
    assert project.poll(rows(rate=105))["outcome"] == "held_back"
    assert release(project) == 20
    assert counts(project.poll([*rows(19, rate=105), {"id": 19, "rate": 7}])) == {"changed": 20}
    assert project.poll(rows(rate=110))["outcome"] == "held_back"


def test_a_review_shows_all_that_its_approval_releases(project):
    def wide(*bounds, value):
        return [{"id": n} | {f"f{i}": value for i in range(12)} for n in range(*bounds)]

    project.configure(BREAKER)
    project.poll(wide(100, value="old"))
    project.poll(wide(8, 600, value="new"))
    [review] = project.results("breaker show")
    assert (review["count"], review["new"], review["deleted"]) == (92, 500, 8)
    assert sorted(key["id"] for key in review["deleted_keys"]) == list("01234567")
    assert {
        name: (one[0]["before"], one[0]["after"]) for name, one in review["values"].items()
    } == {f"f{i}": ('"old"', '"new"') for i in range(12)}
    shown = project.call("breaker show").stdout
    for words in ("92 in f11", '"old" → "new"', "500 rows would be new", "8 rows would be deleted"):
        assert words in shown
    release(project)
    report = project.poll(wide(10, 600, value="new"))
    assert counts(report) == {"changed": 90, "new": 500, "deleted": 8, "missing": 2}


def test_an_approval_releases_no_delete_that_the_guard_doubts(project):
    project.configure(BREAKER)
    project.poll(rows(100))
    project.poll(rows(60, rate=1))
    assert project.results("breaker show")[0]["withheld"] == 40
    release(project)
    assert counts(project.poll()) == {"changed": 60, "missing": 40}


def test_an_approved_loss_of_a_column_or_of_a_spelling_goes_through(project):
    project.poll([{"id": f"a{n}", "rate": 1} for n in range(20)])
    for key, expected in (("a", {"changed": 20}), ("A", {"new": 20, "deleted": 20})):
        assert project.poll([{"id": f"{key}{n}"} for n in range(20)])["outcome"] == "held_back"
        release(project)
        assert counts(project.poll()) == expected


def test_an_approval_that_comes_while_a_poll_is_judged_is_left_for_the_next(embedded, monkeypatch):
    def approving(self, *given):
        release(embedded)
        return judge(self, *given)

    embedded.configure(BREAKER)
    embedded.poll(rows())
    embedded.poll(rows(rate=1))
    judge = Breaker.judge
    with monkeypatch.context() as patch:
        patch.setattr(Breaker, "judge", approving)
        assert embedded.poll()["outcome"] == "held_back"
    assert counts(embedded.poll()) == {"changed": 20}


def test_an_approval_can_be_withdrawn(project):
    project.configure(BREAKER)
    project.poll(rows())
    project.poll(rows(rate=1))
    release(project)
    assert "is withdrawn" in project.call("breaker withdraw").stdout
    assert project.poll()["outcome"] == "held_back"


@pytest.mark.parametrize(
    ("changed", "advice"),
    [(rows(rate=1, etag="a"), 'ignore = ["etag"]'), (rows(rate=1), "all only in `rate`")],
)
def test_no_field_that_had_values_is_advised_to_be_ignored(project, changed, advice):
    project.configure(BREAKER)
    project.poll(rows())
    assert project.poll(changed)["reasons"][0].endswith(advice)


def test_the_share_is_of_the_known_rows_and_the_other_guards_still_work(embedded):
    embedded.configure(BREAKER)
    embedded.poll(rows(40))
    report = embedded.poll([*rows(20, rate=1), {"no": "key"}])
    assert counts(report) == {"changed": 20, "quarantined": 1, "missing": 20}
    assert embedded.poll(rows(21, rate=2))["outcome"] == "held_back"


def test_a_poll_that_fails_half_way_publishes_nothing(embedded):
    (embedded.folder / "half_way.py").write_text(
        "def rows():\n    yield from ({'id': n} for n in range(3000))\n    raise OSError('cut')"
    )
    embedded.configure(BREAKER, source='[source]\ntype = "python"\nfunction = "half_way:rows"')
    assert embedded.poll()["outcome"] == "failed"
    assert embedded.ledger() == []


def test_a_cursor_feed_cannot_have_a_breaker(embedded):
    embedded.configure(BREAKER + '[cursor]\norder = "id"')
    with pytest.raises(SettingsError, match="whole snapshots"):
        embedded.poll([])
