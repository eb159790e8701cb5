from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from streams.stages.differ import open_poll

SOUND = [b"a", b"b", b"ab", b"ba", b"c", b"abc", b"d"]


@given(
    st.lists(st.lists(st.sampled_from([*SOUND, b"", b"a\nb", b"\n"]))),
    st.integers(0, 8),
    st.integers(0, 3),
)
def test_packed_keys_are_found_as_in_a_plain_set(batches, set_keys_max, partitions):
    with patch.multiple(open_poll, SET_KEYS_MAX=set_keys_max, _BUCKETS=2, _BUCKETS_MIN=1):
        seen, plain = open_poll.SeenKeys(partitions), []
        for keys in batches:
            repeats = {at for at, key in enumerate(keys) if key and key in plain + keys[:at]}
            assert seen.see(keys) == repeats
            plain += keys
        assert list(seen.lacking(SOUND)) == [key for key in SOUND if key not in plain]
