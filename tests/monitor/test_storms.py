"""When nearly every row changes, the report, the log and `status` say why."""

import pytest
from harness import eventually


def rows(count=30, **fields):
    return [
        {"id": n, "name": f"room {n}", **{k: v(n) for k, v in fields.items()}} for n in range(count)
    ]


def test_a_volatile_field_is_named_in_the_report_and_in_status(project):
    project.poll(rows(400, etag=lambda n: f"a{n}"))
    storm = project.poll(rows(400, etag=lambda n: f"b{n}"))["storm"]
    assert storm["fields"] == ["etag"]
    assert storm["message"].startswith("100% changed, all only in `etag` (in a sample of ")
    assert "ignore" not in storm["message"], "the field existed, and has values"
    [status] = project.results("status")
    assert [(it["code"], it["cause"]) for it in status["findings"]] == [
        ("change_storm", storm["message"])
    ]


def test_the_log_explains_a_storm_though_the_ledger_is_behind(kafka):
    kafka.poll(rows(etag=lambda n: "a"))
    kafka.write(rows(etag=lambda n: "b"))
    differ = kafka.start("diff")
    kafka.call("poll", "--once")
    eventually(lambda: differ.events("poll.changed"))
    kafka.start("ledger write")
    [event] = eventually(lambda: differ.events("poll.storm"))
    assert (event["kind"], event["fields"]) == ("fields", ["etag"])


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (rows(), rows(floor=str), "the column `floor` was added"),
        (rows(floor=str), rows(), "the column `floor` was dropped"),
        (rows(floor=str), rows(level=str), "the column `floor` was renamed to `level`"),
        (rows(a=str), rows(b=lambda n: "x"), "`b` was added, `a` was dropped"),
        (rows(t=lambda n: [n, -1]), rows(t=lambda n: [-1, n]), 'unordered = ["t"]'),
        (rows(p=str), rows(p=lambda n: f"{n}.00"), 'numbers = ["p"]'),
        (
            rows(at=lambda n: "2026-01-01T12:00:00Z"),
            rows(at=lambda n: "2026-01-01T13:00:00+01:00"),
            'timestamps = ["at"]',
        ),
        (
            rows(m=lambda n: {"v": 1}, p=lambda n: 1),
            rows(m=lambda n: {"v": 2}, p=lambda n: 1 + (n < 3)),
            "90% of them only in `m.v`",
        ),
        (
            rows(a=lambda n: 0, b=lambda n: 0),
            rows(a=lambda n: n % 2, b=lambda n: 1 - n % 2),
            "in no one field",
        ),
        (rows(id=str), rows(id=lambda n: f"x{n}"), "the key `id` seems to change"),
    ],
)
def test_each_kind_of_storm_is_told_apart(embedded, before, after, said):
    embedded.configure('[columns]\nlost = "accept"')
    embedded.poll(before)
    assert said in embedded.poll(after)["storm"]["message"]


def test_a_first_poll_growth_and_ordinary_change_are_no_storm(embedded):
    assert embedded.poll(rows(10, p=lambda n: 1))["storm"] is None
    assert embedded.poll(rows(500, p=lambda n: 1))["storm"] is None
    assert embedded.poll(rows(500, p=lambda n: n % 2))["storm"] is None


def test_a_moving_key_is_not_answered_with_allow_deletes(embedded):
    embedded.poll(rows(id=str))
    embedded.write(rows(id=lambda n: f"x{n}"))
    done = embedded.call("run", "--once", status=3)
    assert "change storm: 100% new, and 30 known keys are gone" in done.stdout
    assert "--allow-deletes" not in done.stdout + embedded.call("status", status=3).stdout
