from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streams.core.errors import BadRow
from streams.core.rows.instants import read_instant, time_text


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-14T13:00:00Z",
        "2026-03-14 08:00:00.000-05:00",
        "2026-03-14T18:30+0530",
        "2026/3/14 14:00 GMT+1",
        "20260314T130000Z",
        "46095.5416666667",
        "3/14/2026 1:00\u202fPM",
        "14/03/26 13:00",
        "14.03.2026, 13:00:00",
        "14-Mar-26 1:00 p.m.",
        "Sat, 14 Mar 2026 13:00:00 GMT",
        "March 14th, 2026 at 1:00 pm",
    ],
)
def test_spellings_of_one_instant(text: str) -> None:
    assert read_instant(text) == "2026-03-14T13:00:00Z"


def test_every_digit_is_kept() -> None:
    assert read_instant("2026-01-01T00:30:00.0000000010+01") == "2025-12-31T23:30:00.000000001Z"


@pytest.mark.parametrize(
    ("text", "order", "day"),
    [("03/04/2026", "dmy", "04-03"), ("03/04/2026", "mdy", "03-04"), ("03.04.2026", None, "04-03")],
)
def test_the_order_of_day_and_month(text: str, order: str | None, day: str) -> None:
    assert read_instant(text, order) == f"2026-{day}T00:00:00Z"


def test_an_ambiguous_date_names_its_setting() -> None:
    with pytest.raises(BadRow, match="date_order"):
        read_instant("03/04/2026")


@pytest.mark.parametrize(
    "text",
    ["", "soon", "2026-02-30", "1 Foo 2026", "2026-03-01 13:00 pm", "2026-03-01T00:00+01:99"],
)
def test_other_text_is_no_instant(text: str) -> None:
    assert read_instant(text) is None


def test_our_own_times_are_in_utc() -> None:
    assert (
        time_text(datetime.fromisoformat("2026-03-01T13:00+01:00")) == "2026-03-01T12:00:00.000000Z"
    )


@given(
    st.from_regex(
        r"(0000|0001|2026|9999)-(00|01|02|12|13)-(00|01|29|31)[T ](00|23|24):(00|60):(59|60)"
        r"(\.[05]{1,9})?(Z|[+-](00|05|23|24):(00|30|60))?",
        fullmatch=True,
    )
)
def test_an_ordinary_time_is_read_as_the_general_patterns_read_it(text):
    assert read_instant(text) == read_instant(f" {text}")
