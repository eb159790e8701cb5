"""Under [changes], a poll that would change too much publishes nothing."""

import pytest
from harness import counts

from streams.admin.approvals import approve
from streams.core.errors import SettingsError
from streams.monitor.watcher import Watcher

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


def test_an_approval_covers_the_fields_that_were_seen_and_one_poll(embedded):
    def release():
        with embedded.database() as database:
            return approve(database, embedded.feed, "changes").approved

    embedded.configure(BREAKER)
    embedded.poll(rows(etag="a"))
    assert embedded.poll(rows(etag="b"))["outcome"] == "held_back"
    assert release() == 20
    assert embedded.poll(rows(etag="c", rate=0))["outcome"] == "held_back"
    assert embedded.poll(rows(etag="d"))["outcome"] == "held_back"
    assert release() == 20
    assert counts(embedded.poll(rows(etag="e"))) == {"changed": 20}
    assert embedded.poll(rows(etag="f"))["outcome"] == "held_back"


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
