"""Legal holds, on snapshot feeds."""

import pytest
from harness import counts

from streams.core.errors import StreamsError


def test_a_held_keys_changes_and_delete_wait_for_its_release(project):
    project.poll([{"id": n, "text": "public"} for n in (1, 2, 3)])
    for key in ("1", "id=2"):
        project.call("hold add", key, "--reason", "case 26-114")
    report = project.poll([{"id": 1, "text": "sealed"}, {"id": 3, "text": "public"}])
    assert counts(report) == {"held": 1, "unchanged": 1, "deletes_held": 1}
    assert not report["deletes_withheld"]
    assert len(project.ledger()) == 3
    assert [hold["reason"] for hold in project.results("hold list")] == ["case 26-114"] * 2
    for key in "12":
        project.call("hold release", key, "--reason", "closed")
    assert counts(project.poll()) == {"changed": 1, "unchanged": 1, "deleted": 1}
    assert len(project.results("hold list", "--history")) == 4


def test_a_key_of_the_wrong_shape_or_state_is_refused(embedded):
    embedded.poll([{"id": 1}])
    assert "one value" in embedded.call("hold add", 1, 2, "--reason", "r", status=2).stderr
    assert "not held" in embedded.call("hold release", 1, "--reason", "r", status=1).stderr
    assert "spelling" in embedded.call("hold add", 9, "--reason", "r").stdout


def test_the_poll_fails_if_the_holds_cannot_be_read(embedded):
    embedded.poll([{"id": 1}])
    with embedded.database() as database:
        database.execute("ALTER TABLE holds RENAME TO away")
    with pytest.raises(StreamsError, match="holds"):
        embedded.poll([{"id": 2}])
    assert len(embedded.ledger()) == 1


def test_an_argument_in_another_charset_is_refused(embedded):
    assert "UTF-8" in embedded.call("hold add", "caf\udce9", "--reason", "r", status=2).stderr
