from collections import Counter

import pytest

from ops.simulation import lies
from streams.core.guard import rules


def test_the_deltas_of_a_lying_source_are_those_of_the_honest_one():
    told = Counter()
    assert [lies.run_seed(seed, told) for seed in (*range(7), 13)] == [None] * 8
    assert told.keys() >= {*lies.LIES, *lies.FILE_LIES, *lies.PAGE_LIES, "poller killed"}


@pytest.mark.parametrize(
    "name",
    [
        *("older_version", "lost_column", "retyped_column", "respelled_keys"),
        *("short_of_count", "missing_ending", "second read"),
    ],
)
def test_taking_out_a_rule_is_caught(monkeypatch, name):
    for table in ("HOLD_BACK", "WITHHOLD"):
        others = [rule for rule in getattr(rules, table) if rule.__name__ != name]
        monkeypatch.setattr(rules, table, others)
    if name == "second read":
        method = "streams.stages.poller.snapshot_poll.SnapshotPoll._read_again_if_needed"
        monkeypatch.setattr(method, lambda *_: None)
    problems = filter(None, (lies.run_seed(seed, Counter()) for seed in range(40)))
    assert "a false delta" in next(problems)
