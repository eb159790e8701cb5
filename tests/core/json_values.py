"""JSON values for property tests, and the many ways to spell each."""

import json
from decimal import Decimal

from hypothesis import strategies as st

texts = st.text(max_size=6) | st.sampled_from(["", "1", "true", "null", "\0", '"', "é", "e\u0301"])
numbers = st.builds(
    lambda digits, exponent: Decimal(f"{digits}e{exponent}"),
    st.integers(-3, 12) | st.integers(-(10**40), 10**40),
    st.integers(-2, 2) | st.integers(-45, 45),
)
values = st.recursive(
    st.none() | st.booleans() | texts | numbers,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
rows = st.dictionaries(texts, values, max_size=3)


def typed(value):
    """Equal only where JSON values are: Python alone would take `True` for 1."""
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return type(value) is bool, value


def spelled(value, random):
    space = random.choice(["", " ", "\t "])
    if isinstance(value, dict):
        pairs = random.sample(list(value.items()), len(value))
        parts = (f"{spelled(name, random)}{space}:{spelled(item, random)}" for name, item in pairs)
        return "{" + f",{space}".join(parts) + "}"
    if isinstance(value, list):
        return "[" + f"{space},".join(spelled(item, random) for item in value) + "]"
    if not isinstance(value, Decimal):
        return json.dumps(value, ensure_ascii=random.random() < 0.5)
    plain = format(value, "f")
    padded = plain + ("00" if "." in plain else ".0")
    return random.choice([plain, padded, format(value, "e"), format(value, "E"), plain + "e-00"])
