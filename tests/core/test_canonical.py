from decimal import Decimal

import pytest
from core.json_values import numbers, rows, spelled, typed, values
from hypothesis import given
from hypothesis import strategies as st

from streams.core.errors import BadRow
from streams.core.rows.canonical import NESTING_MAX, decode_exact, encode, number_text, parse
from streams.core.rows.policy import CompiledPolicy, Policy

randoms = st.randoms(use_true_random=True)


def digest(text):
    return CompiledPolicy(Policy()).fingerprint(parse(text.encode()))


@given(rows, randoms)
def test_equal_values_have_equal_fingerprints(row, random):
    assert digest(spelled(row, random)) == digest(spelled(row, random))


@given(rows, randoms)
def test_the_canonical_form_gives_the_value_back_so_unequal_values_cannot_share_it(row, random):
    text = encode(parse(spelled(row, random).encode()))
    assert typed(decode_exact(text)) == typed(row)
    assert encode(parse(text)) == text


@given(values, values, randoms)
def test_fingerprints_are_equal_only_where_values_are(one, other, random):
    same = digest(spelled({"a": one}, random)) == digest(spelled({"a": other}, random))
    assert same == (typed(one) == typed(other))


@given(numbers)
def test_a_number_keeps_every_digit(number):
    assert Decimal(number_text(str(number))) == number


@given(st.binary(max_size=20) | st.text('{}[]":,01e-.\\ua ', max_size=20).map(str.encode))
def test_any_bytes_are_a_row_or_a_bad_row(tail):
    try:
        fields = parse(b'{"a":' + tail + b"}")
    except BadRow:
        return
    assert parse(encode(fields)).keys() == fields.keys()


def test_look_alikes_differ():
    spellings = ["true", "1", '"1"', '"true"', "null", '""', "[]", "{}", "0", "false", "[null]"]
    spellings += ["0.1", "0.10000000000000000001", str(2**64), str(2**64 + 1), "1e400", "1e401"]
    texts = ["{}", *(f'{{"a":{text}}}' for text in spellings)]
    assert len(set(map(digest, texts))) == len(texts)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("1.50", "1.5"),
        ("1e2", "100"),
        ("-0.0", "0"),
        ("-0", "0"),
        ("12e-3", "0.012"),
        ("1e20", "1" + "0" * 20),
        ("1" + "0" * 21, "1e21"),
        ("1e-21", "0." + "0" * 20 + "1"),
        ("1e-22", "1e-22"),
        ("1e999999999", "1e999999999"),
    ],
)
def test_a_number_has_one_spelling(text, canonical):
    assert encode(parse(f'{{"a":{text}}}'.encode())) == f'{{"a":{canonical}}}'.encode()


def nested(levels):
    return b'{"a":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


def test_nesting_up_to_the_limit_is_admitted():
    assert encode(parse(nested(NESTING_MAX))) == nested(NESTING_MAX)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"[1]", "not a JSON object"),
        (b'{"a":NaN}', "not valid JSON"),
        (b'{"a":"\xff"}', "not valid JSON"),
        (b'{"\xff":1}', "not valid JSON"),
        (b'{"a":"\\ud800"}', "not valid JSON"),
        (b'{"a":1e1234567890}', "exponent"),
        pytest.param(b'{"a":' + b"7" * 4301 + b"}", "4,300 digits", id="digits"),
        pytest.param(nested(NESTING_MAX + 1), "nested", id="deep"),
        pytest.param(nested(100_000), "nested", id="very deep"),
    ],
)
def test_a_row_that_cannot_be_compared_is_refused(row, reason):
    with pytest.raises(BadRow, match=reason):
        parse(row)
