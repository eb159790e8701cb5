from hypothesis import given
from hypothesis import strategies as st

from streams.core.protocol.digests import (
    ABSENT,
    GONE,
    SEEN,
    UNPROVEN,
    DigestMap,
    compacted,
    live_keys,
    pack,
)
from streams.core.rows.keys import encode_key

OURS, OTHER = b"\0policy\n", b"another!"
keys = st.sampled_from(["a", "b", "ab", '"', "\0", "\n", *map(str, range(200))]).map(
    lambda part: encode_key("", [part])
)
digests = st.sampled_from([GONE, b"\0\n" * 10, b"x" * 20, b"y" * 19 + b"\0"])
logs = st.lists(st.tuples(st.sampled_from([OURS, OURS, OTHER]), st.dictionaries(keys, digests)))


def added_up(log):
    return {
        key: digest if policy == OURS or digest == GONE else UNPROVEN
        for policy, pairs in log
        for key, digest in pairs.items()
    }


def segments(log):
    return [pack(policy, pairs, pairs.values()) for policy, pairs in log]


@given(logs, st.lists(st.lists(keys, max_size=120), max_size=4), st.sampled_from([0, 5, 1000]))
def test_packed_or_not_it_is_the_same_map(log, blocks, dict_keys_max):
    ours, plain = DigestMap(dict_keys_max), added_up(log)
    assert ours.load(segments(log), OURS) == bool(log)
    for block in blocks:
        expected = []
        for key in block:
            expected.append(plain.get(key, ABSENT))
            plain[key] = SEEN
        assert ours.see(block) == expected
    unseen = {key: digest for page in ours.unseen() for key, digest in page.items()}
    assert unseen == {key: digest for key, digest in plain.items() if digest not in (SEEN, GONE)}


@given(logs)
def test_compaction_keeps_the_live_keys_and_their_digests(log):
    live = {key: digest for key, digest in added_up(log).items() if digest != GONE}
    (segment,) = compacted(segments(log), OURS)
    assert segment == pack(OURS, live, live.values())
    assert {key for page in live_keys([segment]) for key in page} == live.keys()
