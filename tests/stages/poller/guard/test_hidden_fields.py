"""`drop` and `mask` fail closed: a slip or a rename lets no value through."""

import json

import pytest
from harness import counts

from streams.core.errors import SettingsError

SECRET = "078-05-1120"


def people(count=3, field="ssn", **more):
    return [{"id": n, "name": f"p{n}", field: SECRET} | more for n in range(count)]


def hiding(project, setting, name, key="k1", more=""):
    project.configure(f'[transform]\n{setting} = ["{name}"]\nmask_key = "{key}"\n{more}')


def stored(project):
    """All that the tables which can hold rows or messages have for this feed."""
    tables = ("entries", "quarantine", "reviews", "scopes", "polls", "decisions", "parked")
    with project.database() as database:
        return repr(
            [
                database.query(f"SELECT * FROM {name} WHERE feed = ?", project.name)
                for name in tables
            ]
        )


@pytest.mark.parametrize("setting", ["drop", "mask"])
def test_a_mistyped_name_holds_back_even_the_first_poll(project, setting):
    hiding(project, setting, "snn")
    report = project.poll([*people(1), {"no": "key", "ssn": SECRET}], allow_deletes=True)
    assert (report["outcome"], counts(report)) == ("held_back", {})
    assert "`snn` (the nearest field is `ssn`)" in report["reasons"][0]
    shown = project.call("breaker show").stdout + project.call("check", status=3).stdout
    assert SECRET not in shown + stored(project)
    hiding(project, setting, "ssn")
    assert counts(project.poll(people(1))) == {"new": 1}
    assert SECRET not in stored(project)


def test_an_object_that_turns_into_text_is_held_back_until_it_is_approved(embedded):
    hiding(embedded, "drop", "guest.ssn")
    embedded.poll([{"id": 1, "guest": {"name": "a", "ssn": SECRET}}])
    report = embedded.poll([{"id": 1, "guest": json.dumps({"name": "a", "ssn": SECRET})}])
    assert report["outcome"] == "held_back"
    assert SECRET not in embedded.call("breaker show").stdout + stored(embedded)
    embedded.call("breaker approve", "--reason", "only a name now")
    assert counts(embedded.poll([{"id": 1, "guest": "a"}])) == {"changed": 1}
    assert counts(embedded.poll([{"id": 1, "guest": "b"}])) == {"changed": 1}


@pytest.mark.parametrize("setting", ["drop", "mask"])
def test_a_field_that_the_source_renames_is_held_back(embedded, setting):
    hiding(embedded, setting, "ssn")
    embedded.poll(people(30))
    late = [*({"id": n, "name": f"p{n}"} for n in range(6000)), {"id": -1, "a": {"ssn_no": SECRET}}]
    for content in (people(30, "ssn_no"), late):
        assert embedded.poll(content)["outcome"] == "held_back"
    assert SECRET not in stored(embedded)


def test_a_field_that_is_only_absent_holds_nothing_back_once_the_others_are_approved(embedded):
    hiding(embedded, "drop", "ssn")
    assert embedded.poll([{"id": 1, "name": "a"}])["outcome"] == "held_back"
    assert embedded.results("breaker show")[0]["added_fields"] == ["id", "name"]
    embedded.call("breaker approve")
    assert embedded.poll([{"id": 1, "name": "a", "tax_id": SECRET}])["outcome"] == "held_back"
    assert counts(embedded.poll([{"id": 1, "name": "b"}])) == {"new": 1}
    assert counts(embedded.poll([{"id": 1, "name": "b"}, {"id": 2}])) == {"new": 1, "unchanged": 1}


def test_a_cursor_feed_is_held_back_and_its_cursor_stays(project):
    hiding(project, "drop", "ssn", more='[cursor]\norder = "at"')
    project.poll(people(at=1))
    assert project.poll(people(field="ssn_no", at=2, name="x"))["outcome"] == "held_back"
    hiding(project, "drop", "ssn_no", more='[cursor]\norder = "at"')
    assert counts(project.poll()) == {"changed": 3}
    assert SECRET not in stored(project)


@pytest.mark.parametrize("setting", ["drop", "mask"])
@pytest.mark.parametrize("value", [SECRET, "ab" * 32], ids=["text", "like a mask"])
def test_no_delta_carries_the_old_values_once_a_field_is_hidden(project, setting, value):
    project.poll(people(30, ssn=value))
    earlier = {delta.id for delta in project.ledger()}
    hiding(project, setting, "ssn")
    assert counts(project.poll(people(29, ssn=value))) == {"changed": 29, "deleted": 1}
    assert counts(project.poll()) == {"unchanged": 29}
    later = [delta for delta in project.ledger() if delta.id not in earlier]
    assert value not in repr(later)
    assert {tuple(delta.changed_fields) for delta in later} == {("ssn",), ()}
    project.call("ledger verify")


def test_hiding_a_field_of_a_cursor_feed_is_no_drift(embedded):
    embedded.configure('[cursor]\norder = "at"')
    embedded.poll(people(at=1))
    hiding(embedded, "drop", "ssn", more='[cursor]\norder = "at"')
    assert counts(embedded.poll()) == {"duplicates": 3}
    embedded.poll(people(at=2))
    assert SECRET not in repr(embedded.ledger()[3:])
    assert len(embedded.ledger()) == 6


def test_a_masked_value_stays_in_before(embedded):
    hiding(embedded, "mask", "ssn")
    embedded.poll(people(1))
    embedded.poll(people(1, ssn="other"))
    first, second = embedded.ledger()
    assert second.before == first.after
    assert len(json.loads(second.before)["ssn"]) == 64


def test_another_mask_key_is_refused_until_it_is_confirmed(project):
    hiding(project, "mask", "ssn")
    project.poll(people())
    hiding(project, "mask", "ssn", key="k2")
    with pytest.raises(SettingsError, match="streams feed rekey"):
        project.poll(allow_deletes=True)
    project.call("run", "--once", status=2)
    assert len(project.ledger()) == 3
    project.call("feed rekey", "--reason", "rotated")
    assert counts(project.poll()) == {"changed": 3}
    assert "rotated" in project.call("ledger events").stdout
