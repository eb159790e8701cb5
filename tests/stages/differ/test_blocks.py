"""A block at a time gives exactly what a row at a time would."""

import json
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stages.differ.oracle import Oracle
from stages.differ.partition import FEED, Output, Partition, nonzero

from streams.core.errors import BadRow
from streams.core.protocol.checkpoint import Step
from streams.core.protocol.delta_batch import batches_of
from streams.core.rows import bulk_hasher
from streams.core.rows.bulk_hasher import BulkHasher
from streams.core.rows.canonical import parse
from streams.core.rows.keys import KeyReader, key_of
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.sources.formats.blocks import RowBlock
from streams.sources.formats.items import ReadRequest
from streams.stages.poller.batcher import RowBatcher
from streams.stages.poller.validator import SchemaValidator

# Each "?" is a value that differs from one poll to the next.
USUAL = ['"a"', '"é"', '"\\u00e9"', '"142.0"', '"2026-03-01 12:00"', "1", "1.0", "1.50", "-0.0"]
USUAL += ["1e2", "0.1234567890123456789012", "true", "null", '[2, 1.0, {"b": ?, "a": 2}]', '"\\n"']
USUAL += ['"-0.5"', '"-0"', '"10"', '"1.25"', '"2026-03-01T12:00:00Z"', '"2026-13-01T24:00:00Z"']
USUAL += ["?"] * 10 + ['{"a":?}', '{"b": ?,"c":{"a": ?}}', '[{"a":?},{"a":?}]', '"a\\":?"']
ODD = ['""', '"1,234"', '"03/04/2026"', "1" + "0" * 25, "NaN", '"\\ud800"', "9" * 30, '"%b%"']
ODD += ["[" * 99 + "]" * 99, "[" * 100 + "]" * 100, json.dumps("[" * 300), json.dumps("x" * 9000)]
UNPARSABLE = ["1e99999999999", "9" * 4301]
"""Reading only the key does not show these."""
FILLINGS = [b'"x"', b'"y"', b'""', b"1", b"2.5", b"true"] * 4
FILLINGS += [b'"\xff"', b'"\\q"', b'"\t"', b"01", b"1e5", b'"x"e5', b'"x","c":1', b'"\\""', b"1}{"]
names = st.sampled_from(
    ["a", "b", "c"] * 4 + ["B", "é", "\U0001f600", "～", "ba", 'x"a', "b.a", "c.c", "ê"]
)
paths = names | st.sampled_from(["b.a", "c.c.a", "b.*.a", "c.*.b", "b.*", "id"])
values = st.sampled_from(USUAL * 12 + ODD)
key_values = st.sampled_from(['"k"', '"l"', '"m"', "7"] * 12 + ['"7"', "7.0", "?", "null", *ODD])
some = st.lists(paths, max_size=2).map(tuple)
rewrites = {"timestamps": some, "numbers": some, "unordered": some, "text": some}
policies = st.builds(Policy, ignore=some, **rewrites) | st.builds(Policy, only=some, numbers=some)
randoms = st.randoms(use_true_random=True)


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


def or_empty(work_out):
    try:
        return work_out()
    except BadRow:
        return b""


@settings(max_examples=250)
@given(
    st.lists(templates(), max_size=6),
    policies,
    st.sampled_from([("id",), ("id",), ("a", "id"), ("b.a",), ("id", 'x"a')]),
    randoms,
)
@pytest.mark.slow
def test_keys_and_fingerprints_equal_those_of_each_row_alone(lines, policy, key, random):
    comparer = CompiledPolicy(policy)
    hasher = BulkHasher(comparer, "s", key)
    for _ in range(3):
        rows = [filled(line, random) for line in lines]
        keys = [or_empty(lambda row=row: key_of(parse(row), "s", key)) for row in rows]
        fingerprints = [
            or_empty(lambda row=row: comparer.fingerprint(comparer.view(parse(row))))
            for row in rows
        ]
        with patch.object(bulk_hasher, "_FEW_ROWS", random.choice([1, 2])):
            assert hasher.hash(rows) == (keys, fingerprints)
        assert KeyReader("s", key).keys(rows) == keys


@settings(max_examples=200)
@given(st.lists(templates(), max_size=6), policies, policies, st.booleans(), randoms)
@pytest.mark.slow
def test_the_differ_gives_what_the_oracle_does(lines, policy, later, hashes, random):
    """A few keys are shared by several rows, so they repeat within and across blocks."""
    partition, oracle = Partition(hashes=hashes, row_bytes=20_000), Oracle()
    for polled_under in (policy, policy, later, policy):
        rows = [filled(line, random) for line in lines if random.random() < 0.85]
        random.shuffle(rows)
        poll_id, cut = partition.begin(polled_under), random.randint(0, len(rows))
        begin = partition.inputs[-1].message
        parts = [rows[:cut], rows[cut:]]
        placed = [(b.offset, row) for p in parts for b in [partition.send(poll_id, p)] for row in p]
        partition.end(poll_id)
        oracle.poll(begin, placed, partition.inputs[-1].offset)
    output = Output(dict_keys_max=random.choice([0, 1000])).take([partition.inputs])
    assert output.deltas == oracle.deltas
    assert [nonzero(report.counts) for report in output.reports] == oracle.counts
    assert [record.raw for record in output.quarantine] == oracle.quarantined
    assert len({record.id for record in output.quarantine}) == len(oracle.quarantined)


@settings(max_examples=100)
@given(st.lists(templates(), min_size=2, max_size=6), randoms)
def test_a_block_that_is_run_again_gives_the_rest_of_its_deltas(lines, random):
    partition = Partition()
    for _ in range(2):
        partition.poll([filled(line, random) for line in lines])
    whole = partition.run()
    for published in range(1, len(whole.deltas) + 1):
        recovered, deltas = Output(), whole.deltas[:published]
        recovered.write(
            Step(batches=batches_of(deltas), checkpoint=Step().checkpoint.folded(deltas))
        )
        recovered.take([partition.inputs])
        assert (recovered.deltas, recovered.reports[-1]) == (whole.deltas, whole.reports[-1])


@pytest.mark.parametrize("hashes", [False, True])
@pytest.mark.parametrize("value", [*UNPARSABLE, '"1,234"'], ids=lambda value: value[:8])
def test_a_known_row_that_turns_bad_is_quarantined_under_its_key(hashes, value):
    partition, policy = Partition(hashes=hashes, row_bytes=20_000), Policy(numbers=("v",))
    rows = [b'{"id":%d,"v":1}' % number for number in range(100)]
    partition.poll(rows, policy)
    partition.poll([*rows[:40], b'{"id":40,"v":%b}' % value.encode(), *rows[41:]], policy)
    output = partition.run()
    assert (output.counts, output.reports[-1].outcome) == (
        {"unchanged": 99, "quarantined": 1},
        "finished",
    )
    (record,) = output.quarantine
    assert (record.key, record.row_index) == ({"id": "40"}, 40)
    assert any(cause in record.reason for cause in ("digits", "ambiguous"))


def stock(poll, count=300):
    row = '{"id":%d,"rate":1.50,"guest":"Ada","at":"T%d","meta":{"etag":%d}}'
    return [(row % (number, poll, poll)).encode() for number in range(count)]


def test_ordinary_rows_are_never_taken_alone():
    partition, policy = Partition(), Policy(ignore=("at", "meta.etag"))
    partition.poll(stock(1, 3), policy)
    partition.poll([row.replace(b"1.50", b"true") for row in stock(2, 4)], policy)
    with patch.object(CompiledPolicy, "view", side_effect=AssertionError):
        deltas = partition.run().deltas
    assert [delta.changed_fields for delta in deltas[3:]] == [["rate"]] * 3 + [[]]


def batches(blocks, validator=None):
    feed = msgspec.structs.replace(FEED, policy=Policy(ignore=("at", "meta.etag")))
    batcher = RowBatcher(feed, ReadRequest("", 0), "", (), validator)
    return [rows for rows, _ in batcher.from_source(RowBlock(block) for block in blocks)]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"at": {"pattern": "T1"}}},
        {"properties": {"at": {"$ref": "#/$defs/at"}}, "$defs": {"at": {"const": "T1"}}},
        {"properties": {"meta": {"properties": {"etag": {"maximum": 1}}}}},
    ],
)
def test_an_ignored_value_is_still_held_to_the_schema(tmp_path, schema):
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    validator = SchemaValidator(tmp_path / "schema.json")
    (rows,) = batches([[*stock(1, 2), b"{", *stock(2, 2)]], validator)
    assert sorted(rows.stamps) == [2, 3, 4]


def test_a_slow_sources_rows_are_sent_before_their_batch_is_full(monkeypatch):
    now = [0]
    monkeypatch.setattr("streams.stages.poller.batcher.time.monotonic", lambda: now[0])

    def blocks():
        for now[0] in (0, 0.1, 1, 1.1):
            yield stock(1, 2)

    assert [len(rows.keys) for rows in batches(blocks())] == [6, 2]
