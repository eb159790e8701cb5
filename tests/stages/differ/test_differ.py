import dataclasses
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stages.differ.partition import TIME_ALLOWED_MS, Output, Partition

from streams.core.protocol.messages import Stamp
from streams.core.rows.policy import Policy
from streams.stages.differ.differ import DELETES_AT_ONCE

A, A2, B = {"id": "a", "v": 1}, {"id": "a", "v": 2}, {"id": "b", "v": 1}


@pytest.fixture
def partition():
    return Partition()


def test_the_life_of_a_row(partition):
    for rows in ([A], [A], [A2], [A], [], [], [A]):
        partition.poll(rows)
    deltas = partition.run().deltas
    assert [delta.op for delta in deltas] == ["new", "changed", "changed", "deleted", "new"]
    assert [(delta.seq, delta.version) for delta in deltas] == [(n, n) for n in range(1, 6)]
    assert [d.previous_fingerprint for d in deltas] == [None, *(d.fingerprint for d in deltas[:-1])]
    assert [d.before for d in deltas] == [None, *(d.after for d in deltas[:-1])]
    assert [d.changed_fields for d in deltas] == [[], ["v"], ["v"], [], []]


@pytest.mark.parametrize("stamps", [{}, {0: Stamp()}], ids=["plain", "stamped"])
def test_an_unchanged_row_reads_no_entry_and_writes_nothing(partition, stamps):
    partition.poll([A])
    partition.poll([b'{"v":1.0, "id":"\\u0061"}']).stamps = stamps
    output = partition.run()
    assert (output.counts, output.entries_read) == ({"unchanged": 1}, 0)
    assert output.steps[-1].deltas == output.steps[-1].refreshed == []


def test_a_row_is_compared_with_the_last_emitted_one_under_the_polls_policy(partition):
    partition.poll([A])
    partition.poll([A2], Policy(ignore=("v",)))
    partition.poll([A])
    assert partition.run().history == ["new a"]
    partition.poll([A2])
    assert partition.run().history == ["new a", "changed a"]


def test_the_first_row_with_a_key_wins(partition):
    partition.poll([A, A, A2, {"v": 1}, {"v": 1}])
    output = partition.run()
    assert [json.loads(delta.after) for delta in output.deltas] == [A]
    assert output.counts == {"new": 1, "duplicates": 2, "conflicts": 1, "quarantined": 2}
    assert [item.key for item in output.quarantine] == [{"id": "a"}, None, None]


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ({"deletes_allowed": False}, "finished"),
        ({"outcome": "failed"}, "failed"),
        ({"outcome": "not_modified"}, "not_modified"),
        ({"rows": 2}, "incomplete"),
    ],
)
def test_a_delete_needs_evidence(partition, ending, outcome):
    partition.poll([A, B])
    partition.poll([A], **ending)
    output = partition.run()
    assert (output.history, output.reports[-1].outcome) == (["new a", "new b"], outcome)


def test_a_poll_that_overran_its_time_deletes_nothing(partition):
    partition.poll([A])
    poll = partition.begin()
    partition.now_ms += TIME_ALLOWED_MS + 1
    partition.end(poll)
    output = partition.run()
    assert (output.history, output.reports[-1].outcome) == (["new a"], "expired")


def test_a_superseded_polls_late_messages_are_ignored(partition):
    early = partition.begin()
    partition.poll([A2, B])
    partition.send(early, [A])
    partition.end(early)
    output = partition.run()
    assert output.history == ["new a", "new b"]
    assert [report.outcome for report in output.reports] == ["superseded", "finished"]


def test_a_superseded_poll_gets_the_same_report_after_a_recovery(partition):
    partition.begin(scope="other")
    partition.send(partition.begin(), [A])
    partition.begin()
    output = Output()
    partition.inputs.append(None)  # the differ dies here, with only its report's step made
    with pytest.raises(AttributeError):
        output.take([partition.inputs])
    first, again = output.take([partition.inputs[:-1]]).reports
    assert first == again
    assert output.counts == {"new": 1}


def test_a_poll_that_may_not_delete_deletes_the_approved_keys_that_it_lacks(partition):
    partition.poll([{"id": name} for name in "abcd"])
    poll_id = partition.begin(held=[b'["","d"]'])
    partition.send(poll_id, [{"id": "a"}])
    partition.approve(poll_id, [b'["","a"]', b'["","b"]', b'["","d"]', b'["","unknown"]'])
    recovered = partition.run()
    partition.end(poll_id, deletes_allowed=False, reason="too many are missing")
    for output in (partition.run(), recovered.take([partition.inputs[3:]])):
        assert output.history[4:] == ["deleted b"]
        assert output.counts == {"unchanged": 1, "deleted": 1, "missing": 1, "deletes_held": 1}


def test_deletes_stay_in_their_scope(partition):
    partition.poll([A], scope="x")
    partition.poll([A], scope="y")
    partition.poll([], scope="x")
    assert [(d.op, d.scope) for d in partition.run().deltas[1:]] == [("new", "y"), ("deleted", "x")]


def test_a_held_key_is_neither_changed_nor_deleted(partition):
    partition.poll([A, B])
    partition.poll([A2], held=[b'["","a"]', b'["","b"]'])
    assert partition.run().counts == {"held": 1, "deletes_held": 1}


def test_a_key_that_is_erased_while_a_snapshot_is_open_is_deleted_once(partition):
    partition.poll([A, B])
    erasure = partition.begin()
    marker = partition.inputs.pop()
    begin = msgspec.structs.replace(marker.message, cursor=True, erase=[b'["","b"]'])
    partition.inputs.append(dataclasses.replace(marker, message=begin))
    snapshot = partition.begin()
    partition.send(snapshot, [A])
    partition.end(erasure)
    partition.end(snapshot)
    assert partition.run().history == ["new a", "new b", "deleted b"]


def test_deletes_come_in_key_order_and_in_bounded_steps(partition):
    partition.poll([{"id": number} for number in range(DELETES_AT_ONCE + 5)])
    partition.poll([])
    steps = partition.run().steps[-2:]
    keys = [delta.key_bytes for step in steps for delta in step.deltas]
    assert [len(step.deltas) for step in steps] == [DELETES_AT_ONCE, 5]
    assert keys == sorted(keys)


def test_a_cursor_feed_never_turns_time_back():
    partition = Partition(cursor=True)
    partition.poll([A | {"at": 9}, B | {"at": 9}, A2 | {"at": 10}])
    partition.poll([A | {"at": 9}, A2 | {"at": 10}, A | {"at": 10}, B | {"at": 11, "gone": True}])
    output = partition.run()
    assert output.history == ["new a", "new b", "changed a", "deleted b"]
    assert [delta.order for delta in output.deltas] == ["9", "9", "10", "11"]
    assert output.counts == {"duplicates": 2, "quarantined": 1, "deleted": 1}
    assert output.quarantine[0].reason.startswith("drift")


DAMAGE = [
    b'{"id":"a","v":"\xff"}',
    b'{"id":"a",',
    b"",
    b'{"v":2}',
    b'{"id":"a","v":2}' + b" " * 1000,
]


@pytest.mark.parametrize("cursor", [False, True])
@pytest.mark.parametrize("known", [[], [A | {"at": 1}]], ids=["new", "changed"])
@pytest.mark.parametrize("content", DAMAGE, ids=lambda value: repr(value)[:30])
def test_a_damaged_row_is_quarantined_and_deletes_nothing(cursor, known, content):
    partition = Partition(cursor=cursor)
    policy = Policy(ignore=("at",))
    partition.poll([*known, B | {"at": 1}], policy)
    block = partition.poll([B | {"at": 2}, A2 | {"at": 2}], policy)
    block.contents[1] = content
    output = partition.run()
    assert len(output.deltas) == len(known) + 1
    assert output.counts == {"unchanged": 1, "quarantined": 1}
    assert output.reports[-1].outcome == "incomplete"
    assert [(it.source_offset, it.row_index) for it in output.quarantine] == [(block.offset, 1)]
    recovered = Output().take([partition.inputs[:-1]]).take([partition.inputs[-3:]])
    assert (recovered.deltas, recovered.reports) == (output.deltas, output.reports)


@pytest.mark.parametrize("kind", ["invalid", "held"])
@pytest.mark.parametrize(
    "key", [b"[", b"[]", b'["",1]', b'["","a","b"]', b'["x","a"]', b'["", "a"]']
)
def test_a_stamped_row_under_a_damaged_key_is_quarantined_too(partition, kind, key):
    partition.poll([A])
    run = partition.poll([A])
    run.keys[0], run.stamps[0] = key, Stamp(kind=kind)
    output = partition.run()
    assert (output.history, output.counts) == (["new a"], {"quarantined": 1})


_rows = st.fixed_dictionaries(
    {"id": st.sampled_from(["a", "b", "c", None])},
    optional={"v": st.sampled_from([1, 1.0, "1", "1.0", 2]), "l": st.permutations([1, 2])},
)
_policies = st.sampled_from(
    [Policy(), Policy(ignore=("v",)), Policy(only=("v",)), Policy(numbers=("v",), unordered=("l",))]
)
_damage = st.none() | st.none() | st.sampled_from(DAMAGE)
_polls = st.tuples(st.lists(_rows, max_size=5), _policies, st.sampled_from("xxy"), _damage)


@given(st.lists(_polls, min_size=2, max_size=6))
@pytest.mark.slow
def test_neither_the_digests_nor_the_batches_reach_the_output(polls):
    partition = Partition()
    for rows, policy, scope, damage in polls:
        run = partition.poll(rows, policy, scope)
        if rows and damage:
            run.contents[0] = damage
    fast = partition.run()
    slow = Output(cache=False).take([partition.inputs])
    singly = Output(dict_keys_max=0).take([item] for item in partition.inputs)
    for other in (slow, singly):
        assert (other.deltas, other.reports) == (fast.deltas, fast.reports)
        assert other.quarantine == fast.quarantine
    assert [report.counts.rows for report in fast.reports] == [len(poll[0]) for poll in polls]
