from itertools import pairwise

import pytest

from streams.core.errors import BadRow
from streams.core.rows.instants import rank


@pytest.mark.parametrize(
    "ascending",
    [
        [None, "-1", "0", "9", "10", "10.5", "1e2", str(10**30), str(10**30 + 1)],
        [
            "2026-01-01T02:00:00+03:00",
            "2026-01-01T00:00:00Z",
            "2026-01-01T00:00:00.0000000001Z",
            "2026-01-01T00:00:00.5Z",
            "2026-01-01T00:00:01Z",
        ],
        ["A", "a10", "a9", "b"],
    ],
)
def test_values_rise_as_numbers_instants_or_text(ascending):
    assert all(rank(low) < rank(high) for low, high in pairwise(ascending))


def test_spellings_of_one_value_rank_the_same():
    assert rank("1.0") == rank("1") == rank("+01")
    assert rank("2026-01-01T01:00:00.50+01:00") == rank("2026-01-01T00:00:00.5Z")


def test_an_ambiguous_date_needs_its_order():
    assert rank("03/04/2026", "mdy") < rank("03/04/2026", "dmy")
    with pytest.raises(BadRow, match="date_order"):
        rank("03/04/2026")
