import msgspec
import pytest

from ops.bench import workload
from streams.core.guard import rules
from streams.core.guard.deletes import SAMPLE_KEYS_MAX, Census, Sample
from streams.core.guard.spellings import KeyShapes
from streams.core.rows.keys import encode_key
from streams.store.tables.scopes import Baseline


def keys(*span):
    return [encode_key("", [str(number)]) for number in range(*span)]


def sample(of):
    drawn = Sample()
    drawn.add_keys(of)
    return drawn


def census(known, seen):
    taken = Census(sample(known))
    taken.admit(seen)
    return taken


def doubt(taken):
    known = taken.known
    facts = rules.DeleteFacts(
        known=len(known.hashes),
        scale=known.scale,
        missing=len(taken.missing),
        is_empty=taken.is_empty,
    )
    return rules.first_verdict(rules.WITHHOLD, facts)


@pytest.mark.parametrize(
    ("known", "missing", "doubted"),
    [(100, 20, False), (100, 21, True), (12, 10, False), (12, 11, True), (1, 1, True)],
)
def test_deletes_are_withheld_past_both_thresholds_or_if_nothing_is_left(known, missing, doubted):
    assert bool(doubt(census(keys(known), keys(missing, known)))) == doubted


def test_new_keys_do_not_make_up_for_missing_ones():
    assert "50% of the known" in doubt(census(keys(100), keys(50, 500))).reason


@pytest.mark.parametrize(("missing", "doubted"), [(8000, False), (12_000, True)])
def test_a_large_scope_is_judged_by_a_bounded_sample(missing, doubted):
    taken = census(keys(50_000), keys(missing, 50_000))
    assert SAMPLE_KEYS_MAX / 4 < len(taken.known.hashes) <= SAMPLE_KEYS_MAX
    assert bool(doubt(taken)) == doubted


@pytest.mark.parametrize(
    ("spelled", "are_blind"),
    [
        ([[str(n)] for n in range(1, 200)], False),
        ([[f"{n:05}"] for n in range(200)], False),
        ([[f"{'u' * n}@example.org"] for n in range(70)], False),
        ([[row[name] for name in workload.KEY] for row in workload.rows(2000, 1)], False),
        ([["007"], ["12"]], True),
        ([["1.5"], ["2.50"]], True),
        ([["ab"], ["CD"]], True),
        ([["a "], ["b"]], True),
        ([["Ann" + "e" * n] for n in range(70)], True),
    ],
)
def test_only_keys_of_mixed_spellings_need_looking_up(spelled, are_blind):
    shapes, encoded = KeyShapes([], encode_key("", [])), [encode_key("", key) for key in spelled]
    shapes.watch(encoded, b"\n".join(encoded))
    assert KeyShapes(shapes.seen, encode_key("", [])).are_blind == are_blind


def test_a_union_is_the_sample_of_all_the_keys():
    assert sample(keys(10)).union(sample(keys(10, 9000))) == sample(keys(9000))


def test_more_unreadable_rows_than_before_are_a_doubt():
    facts = rules.DeleteFacts(known=5, unreadable=2, unreadable_before=2)
    assert rules.first_verdict(rules.WITHHOLD, facts) is None
    facts.unreadable_before = 1
    assert "2 rows were unreadable" in rules.first_verdict(rules.WITHHOLD, facts).reason


def test_a_contradiction_or_a_missing_sample_is_a_doubt_that_repeating_cannot_settle():
    for facts in (
        rules.DeleteFacts(known=5, contradiction="its count is off"),
        rules.DeleteFacts(),
    ):
        assert rules.first_verdict(rules.WITHHOLD, facts)
        assert not rules.first_verdict(rules.BY_NUMBER, facts)


def test_a_row_that_is_set_aside_is_not_missing_and_brings_no_key_in():
    taken = Census(sample(keys(2)))
    for key in keys(3):
        taken.set_aside(key)
    assert not taken.missing
    assert doubt(taken) is None
    assert taken.sample == sample(keys(2))


def test_keys_of_a_regular_pattern_are_sampled_like_any_others():
    """None of these has a CRC in the lowest eighth, so a bare CRC would sample none."""
    rows = workload.rows(20_000, 1)
    keys = [encode_key("", [row[name] for name in workload.KEY]) for row in rows]
    known = Sample()
    known.add_keys(keys)
    census = Census(known)
    census.admit(keys[:10_000])
    assert len(known.hashes) > 2000
    assert doubt(census)


@pytest.mark.parametrize(("bound", "is_kept"), [(2**32, True), (2**29, False)])
def test_a_released_sample_is_kept_only_if_it_holds_every_key(bound, is_kept):
    stored = b'{"sample": {"bound": %d, "hashes": [7]}}' % bound
    assert (msgspec.json.decode(stored, type=Baseline).sample is not None) == is_kept
