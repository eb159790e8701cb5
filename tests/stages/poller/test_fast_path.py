"""The fast path gives exactly what each row would get alone, with no cache and no bulk."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stages.differ.partition import FEED, Partition

from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.policy import Policy
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import ReadRequest
from streams.stages.differ.step_builder import StepBuilder
from streams.stages.poller import row_cache
from streams.stages.poller.batcher import RowBatcher
from streams.stages.poller.fast_path import FastPath
from streams.stages.poller.validator import SchemaValidator

# Each "?" is a place that differs from one poll to the next.
USUAL = ['"a"', '"é"', '"\\u00e9"', '"142.0"', '"2026-03-01 12:00"', "1", "1.0", "1.50", "-0.0"]
USUAL += ["1e2", "0.1234567890123456789012", "true", "null", '[2, 1.0, {"b": ?, "a": 2}]', '"\\n"']
USUAL += ["?"] * 8 + ['{"a":?}', '{"b": ?,"c":{"a": ?}}', '[{"a":?},{"a":?}]', '"a\\":?"']
ODD = ['""', '"1,234"', '"03/04/2026"', "1" + "0" * 25, "NaN", "1e99999999999", '"\\ud800"']
ODD += ["[" * 101 + "]" * 101, "9" * 30, "9" * 4301, json.dumps("x" * 1500), json.dumps("x" * 9000)]
FILLINGS = [b'"x"', b'"y"', b'""', b"1", b"2.5", b"true"] * 4
FILLINGS += [b'"\xff"', b'"\\q"', b'"\t"', b"01", b"1e5", b'"x"e5', b'"x","c":1', b'"\\""']
SCHEMAS = [None] * 4 + [
    {"properties": {"a": {"type": "string"}}},
    {"properties": {"b": {"properties": {"a": {"const": "x"}}}}},
    {"not": {"required": ["a"], "properties": {"a": {"const": "y"}}}},
    {"additionalProperties": {"not": {"const": 1}}},
    {"properties": {"b": {"uniqueItems": True}, "c": {"not": {"const": {"a": "y"}}}}},
    {"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"maxLength": 0}}},
]
names = st.sampled_from(
    ["a", "b", "c"] * 4 + ["B", "é", "\U0001f600", "～", "ba", 'x"a', "b.a", "ê"]
)
paths = names | st.sampled_from(["b.a", "c.c.a", "b.*.a", "c.*.b", "id"])
values = st.sampled_from(USUAL * 12 + ODD)
key_values = st.sampled_from(['"k"', '"l"', '"m"', '"n"'] * 12 + ["7", "?", "-0", "null", *ODD])
some = st.lists(paths, max_size=2).map(tuple)
policies = st.builds(
    Policy, ignore=some, timestamps=some, numbers=some, unordered=some
) | st.builds(Policy, only=some, numbers=some)


@st.composite
def templates(draw):
    pairs = [("id", draw(key_values)), *draw(st.lists(st.tuples(names, values), max_size=4))]
    pairs += draw(st.sampled_from([[]] * 20 + [[('"', "1")], [("id", "9")]]))
    escaped, colon = draw(st.booleans()), draw(st.sampled_from([":", ": ", ":", " :\n"]))
    members = (json.dumps(n, ensure_ascii=escaped) + colon + v for n, v in pairs)
    return f"{{{','.join(members)}}}".encode()


def filled(template, random):
    first, *rest = template.split(b"?")
    return first + b"".join(random.choice(FILLINGS) + part for part in rest)


def batched(rows, policy, cache_file=None, validator=None, held=()):
    feed = msgspec.structs.replace(FEED, policy=policy)
    batcher = RowBatcher(feed, ReadRequest("s", 0), "", held, validator, cache_file=cache_file)
    return [
        (key, run.digests[index], run.contents[index], run.stamps.get(index))
        for run, _ in batcher.from_source(block for block in [RowBlock(rows)])
        for index, key in enumerate(run.keys)
    ]


def plainly(rows, policy, validator=None, held=()):
    with (
        patch.object(FastPath, "identify", lambda _, rows: ([b""] * len(rows), [])),
        patch.object(SchemaValidator, "surely_passes", lambda *_: False),
    ):
        return batched(rows, policy, None, validator, held)


def validator_of(schema, folder):
    (folder / "schema.json").write_text(json.dumps(schema))
    return schema and SchemaValidator(folder / "schema.json")


@settings(max_examples=300)
@given(
    st.lists(templates(), max_size=5),
    policies,
    st.sampled_from(SCHEMAS),
    st.sampled_from([(), (b'["s","k"]',)]),
    st.randoms(use_true_random=True),
)
def test_it_equals_the_plain_path_poll_after_poll(lines, policy, schema, held, random):
    with tempfile.TemporaryDirectory() as folder, patch.object(row_cache, "ROWS_MIN", 0):
        validator = validator_of(schema, Path(folder))
        for _ in range(6):
            rows = [filled(line, random) for line in lines]
            fast = batched(rows, policy, Path(folder, "cache"), validator, held)
            assert fast == plainly(rows, policy, validator, held)


@settings(max_examples=200)
@given(st.lists(templates(), max_size=4), policies, policies, st.booleans(), st.randoms())
def test_deltas_built_in_bulk_equal_those_built_one_by_one(lines, policy, later, trusted, random):
    partition = Partition()
    for its_policy in (policy, policy, policy, later):
        run = partition.poll([filled(line, random) for line in lines], its_policy)
        run.trusted = trusted and all(len(row) <= 1000 for row in run.contents)
    with patch.object(StepBuilder, "_admit_in_bulk", lambda *_: False):
        expected = partition.run()
    assert partition.run().steps == expected.steps
    assert all(delta.id == delta.expected_id() for delta in expected.deltas)


def stock(poll, count=300):
    row = '{"id":%d,"rate":1.50,"guest":"Ada","at":"T%d","meta":{"etag":%d}}'
    return [(row % (number, poll, poll)).encode() for number in range(count)]


@pytest.fixture
def parsed():
    """The rows that were not recalled from the cache."""
    rows, real = [], BulkHasher.hash
    with patch.object(BulkHasher, "hash", lambda self, some: rows.extend(some) or real(self, some)):
        yield rows


@pytest.mark.parametrize("schema", [None, {"properties": {"at": {"pattern": "^T"}}}])
@pytest.mark.parametrize("policy", [Policy(ignore=("at", "meta.etag"))])
def test_only_the_changed_row_is_parsed(tmp_path, parsed, policy, schema):
    cache, validator = tmp_path / "cache", validator_of(schema, tmp_path)
    batched(stock(1), policy, cache, validator)
    rows = stock(2)[::-1]
    rows[7] = rows[7].replace(b"1.50", b"2")
    parsed.clear()
    assert batched(rows, policy, cache, validator) == plainly(rows, policy, validator)
    assert parsed == [rows[7]]
    assert b"Ada" not in cache.read_bytes()


@pytest.mark.parametrize("name", ["int\\u00e9r\\u00eat", "updated_at", 'x\\"at', "\\u0061t_"])
def test_a_change_is_seen_in_a_field_whose_name_looks_like_an_ignored_one(tmp_path, name):
    policy = Policy(ignore=("at", "meta"))
    for poll in (1, 2):
        rows = [row.replace(b'"guest":"Ada"', f'"{name}":{poll}'.encode()) for row in stock(1)]
        assert batched(rows, policy, tmp_path / "cache") == plainly(rows, policy)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"at": {"pattern": "T1"}}},
        {"additionalProperties": {"not": {"const": "T2"}}},
        {"not": {"required": ["at"], "properties": {"at": {"const": "T2"}}}},
        {"properties": {"at": {"$ref": "#/$defs/at"}}, "$defs": {"at": {"const": "T1"}}},
        {"properties": {"meta": {"const": {"etag": 1}}}},
        {"properties": {"meta": {"properties": {"etag": {"maximum": 1}}}}},
    ],
)
def test_an_ignored_value_is_still_held_to_the_schema(tmp_path, schema):
    policy, validator = Policy(ignore=("at", "meta.etag")), validator_of(schema, tmp_path)
    first, second = (batched(stock(n), policy, tmp_path / "cache", validator) for n in (1, 2))
    assert {stamp for *_, stamp in first} == {None}
    assert {stamp and stamp.kind for *_, stamp in second} == {"invalid"}


def test_changed_rows_are_compared_in_bulk():
    partition, policy = Partition(), Policy(ignore=("at", "meta.etag"))
    partition.poll(stock(1, 3), policy)
    partition.poll([row.replace(b"1.50", b"true") for row in stock(2, 4)], policy)
    with patch.object(StepBuilder, "_first_row", side_effect=AssertionError):
        deltas = partition.run().deltas
    assert [delta.changed_fields for delta in deltas[3:]] == [["rate"]] * 3 + [[]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:-5] + b"12345",
        lambda data: data[:80] + b"\xff" * 100,
        lambda data: b"",
    ],
)
def test_a_damaged_cache_is_not_believed(tmp_path, damage):
    cache, policy = tmp_path / "cache", Policy(ignore=("at", "meta"))
    batched(stock(1), policy, cache)
    cache.write_bytes(damage(cache.read_bytes()))
    assert batched(stock(1), policy, cache) == plainly(stock(1), policy)


def test_a_cache_from_other_settings_is_not_believed(tmp_path):
    cache, strict = tmp_path / "cache", validator_of({"required": ["absent"]}, tmp_path)
    for policy, validator in (
        (Policy(), None),
        (Policy(numbers=("at",)), None),
        (Policy(), strict),
    ):
        assert batched(stock(1), policy, cache, validator) == plainly(stock(1), policy, validator)


def test_a_poll_goes_on_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert batched(stock(1), Policy(), tmp_path / "file/cache") == plainly(stock(1), Policy())
