"""A skipped message is read again, and a real gap is passed the second time."""

import pytest

from streams.core.errors import Unavailable
from streams.stages.differ.stage import OffsetCheck


@pytest.mark.parametrize("batches", [[[0], [2, 3]], [[0, 2, 3]]])
def test_a_gap_is_believed_only_when_it_is_met_again(batches):
    check = OffsetCheck("the topic")
    with pytest.raises(Unavailable, match="offset 1 of the topic was skipped"):
        list(map(check.follow, batches))
    check.expected = 0
    list(map(check.follow, batches))
    check.follow([4, 5])
    assert check.expected == 6
