import pytest
from hypothesis import given
from hypothesis import strategies as st

from streams.core.errors import BadRow
from streams.core.rows.amounts import read_amount


@pytest.mark.parametrize(
    "text",
    [
        "1234.5",
        "１２３４．５",
        " +1234.500 ",
        "1,234.50",
        "1.234,50",
        "1\xa0234,5",
        "1'234.5",
        "1.2345E+03",
        "123450%",
    ],
)
def test_spellings_of_one_number(text: str) -> None:
    assert read_amount(text, None) == ("1234.5", "")


@pytest.mark.parametrize("text", ["-5", "(5.00)", "\u22125", "5-"])
def test_spellings_of_a_negative_number(text: str) -> None:
    assert read_amount(text, None) == ("-5", "")


@pytest.mark.parametrize(
    ("text", "amount"),
    [("$1,200.00", ("1200", "$")), ("-€5", ("-5", "€")), ("5,5 EUR", ("5.5", "EUR"))],
)
def test_the_currency_is_kept_apart(text: str, amount: tuple[str, str]) -> None:
    assert read_amount(text, None) == amount


@pytest.mark.parametrize(
    ("text", "decimal", "digits"),
    [
        ("1,234", ".", "1234"),
        ("1,234", ",", "1.234"),
        ("1.234", ",", "1234"),
        ("1.234", None, "1.234"),
        ("0,234", None, "0.234"),
        ("12,34,567", None, "1234567"),
        ("0.10000000000000000001", None, "0.10000000000000000001"),
    ],
)
def test_the_decimal_mark(text: str, decimal: str | None, digits: str) -> None:
    assert read_amount(text, decimal) == (digits, "")


def test_an_ambiguous_number_names_its_setting() -> None:
    with pytest.raises(BadRow, match="set decimal"):
        read_amount("1,234", None)


@pytest.mark.parametrize("text", ["", ".", "n/a", "NaN", "1.2.3", "1 2", "--5", "$5€", "1" * 5000])
def test_other_text_is_no_number(text: str) -> None:
    assert read_amount(text, None) is None


@given(
    st.from_regex(r"-?[01]{1,23}(\.[01]{1,23})?", fullmatch=True), st.sampled_from([None, *".,"])
)
def test_an_ordinary_amount_is_read_as_the_general_pattern_reads_it(text, decimal):
    assert read_amount(text, decimal) == read_amount(f" {text}", decimal)
