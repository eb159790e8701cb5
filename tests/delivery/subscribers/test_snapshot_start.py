"""`subscribe(start="snapshot")`, and deltas that are made without a feed."""

import json
from decimal import Decimal
from itertools import islice

import pytest

import streams


def rows(numbers, n=0):
    return [{"id": number, "n": n} for number in numbers]


def subscribe(project, **options):
    options = {"start": "snapshot", "follow": False} | options
    return streams.subscribe(project.name, connections=project.connections, **options)


def apply(table, deltas):
    """Fails at a gap or a copy, since each delta must follow from the row that the table has."""
    for delta in deltas:
        assert table.pop(delta.key["id"], None) == delta.before
        if delta.after:
            table[delta.key["id"]] = delta.after
    return sorted(table.values(), key=lambda row: row["id"])


def with_history(project):
    project.configure("[topics]\npartitions = 3")
    project.poll(rows(range(12)))
    project.poll(rows(range(1, 6), n=1) + rows(range(6, 12)))


@pytest.mark.parametrize("group", ["g", None])
def test_a_restart_midway_leaves_no_gap_and_no_copy(project, group):
    with_history(project)
    table, group = {}, group and f"{project.name}.g"
    with subscribe(project, group=group) as first:
        begun = list(islice(loop := iter(first), 5))
        first.commit()
        start = "snapshot" if group else first.position
        loop.close()
    assert {(delta.op, delta.before) for delta in begun} == {("new", None)}
    apply(table, begun)
    latest = rows(range(3, 14), n=2)
    project.poll(latest, allow_deletes=True)
    if group:
        refused = project.call("replay", "--group", group, "--from", "start", status=2)
        assert "has yet to get all of the current rows" in refused.stderr
    rest = list(subscribe(project, group=group, start=start))
    assert apply(table, rest) == latest
    assert len(begun + rest) == 11 + 13
    assert not group or list(subscribe(project, group=group)) == []


def test_the_moment_of_the_snapshot_is_stored_before_its_first_row(embedded):
    embedded.poll(rows([1, 2]))
    with subscribe(embedded, group="g") as subscription:
        next(loop := iter(subscription))
        (listed,) = embedded.results("subscriber list")
        loop.close()
    assert listed["partitions"][0]["offset"] == 2


def test_a_snapshot_has_the_rows_from_before_a_move(embedded, servers):
    with_history(embedded)
    embedded.settings |= servers
    embedded.call("feed move")
    latest = rows(range(1, 6), n=1) + rows(range(6, 10)) + rows([10, 11, 12], n=2)
    embedded.poll(latest)
    table, group = {}, f"{embedded.name}.g"
    with subscribe(embedded, group=group) as first:
        apply(table, islice(loop := iter(first), 2))
        first.commit()
        loop.close()
    assert apply(table, subscribe(embedded, group=group)) == latest


def test_a_made_delta_is_as_a_feed_gives_it(embedded):
    before, after = {"id": 1, "rate": 9.5, "a": {"b": 1}}, {"id": 1, "rate": 10, "a": {"b": 2}}
    for row in (before, after):
        embedded.poll([row])
    real = list(subscribe(embedded, start="first"))[-1]
    made = streams.testing.delta(key={"id": 1}, before=before, after=after)
    same = ("key", "op", "version", "before", "after", "changed_fields", "fingerprint", "policy_id")
    assert [getattr(made, name) for name in same] == [getattr(real, name) for name in same]
    assert type(made.before["rate"]) is Decimal
    assert streams.testing.delta(key={"id": 1}, before=before).op == "deleted"
    with pytest.raises(streams.SettingsError, match="two rows that differ"):
        streams.testing.delta(key={"id": 1}, before=before, after=before)


def test_from_json_is_the_inverse_of_to_json():
    delta = streams.testing.delta(key={"id": "1"}, after={"n": Decimal("0.1234567890123456789012")})
    assert streams.Delta.from_json(delta.to_json()) == delta
    short = streams.testing.delta(key={"id": "1"}, after={"n": 0.1})
    assert streams.Delta.from_json(json.loads(short.to_json())) == short
    for text in ("", "[]", '{"op":"new"}'):
        with pytest.raises(streams.SettingsError, match="not the JSON of a delta"):
            streams.Delta.from_json(text)
