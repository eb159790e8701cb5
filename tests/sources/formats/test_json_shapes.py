"""Documents whose rows are not simply a list of objects."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.rig import read_file

from streams.core.errors import PollFailed, SettingsError
from streams.service import disk
from streams.sources.formats import content
from streams.sources.formats.blocks import Unreadable
from streams.sources.formats.items import Contradiction

NESTED = """rows_at = "hotels.*.rooms.*.dates"
carry = { made = "meta.made", city = "hotels.*.place.city", room = "hotels.*.rooms.*.code" }"""
AB = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]


def read(folder, document, settings=""):
    return read_file(folder, "a.json", json.dumps(document, indent=1), settings)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=3),
    random=st.randoms(use_true_random=False),
    chunk=st.sampled_from([5, 4096]),
    memory=st.sampled_from([1, 1 << 20]),
)
def test_parents_fields_reach_their_rows_wherever_they_stand(
    tmp_path_factory, sizes, random, chunk, memory
):
    def shuffled(**members):
        return dict(random.sample(list(members.items()), len(members)))

    hotels = [
        shuffled(
            place={"city": f"c{h}"},
            rooms=[
                shuffled(code=r, dates=[{"id": d} for d in range(size)])
                for r, size in enumerate(rooms)
            ],
        )
        for h, rooms in enumerate(sizes)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "CHUNK_BYTES", chunk)
        patch.setattr(disk, "MEMORY_BYTES", memory)
        document = shuffled(meta={"made": "today"}, hotels=hotels)
        poll = read(tmp_path_factory.getbasetemp(), document, NESTED)
    assert poll.rows == [
        {"made": "today", "city": f"c{h}", "room": r, "id": d}
        for h, rooms in enumerate(sizes)
        for r, size in enumerate(rooms)
        for d in range(size)
    ]


@pytest.mark.parametrize(
    ("document", "settings"),
    [
        ({"edges": [{"node": row, "cursor": "x"} for row in AB]}, 'rows_at = "edges.*.node"'),
        ({"data": AB}, 'rows_at = "data.*"'),
        ({"data": {"x": AB[0], "y": AB[1]}}, 'rows_at = "data.*"'),
        ([{"pages": 1}, AB], 'rows_at = "1"'),
        ({"a": {"id": 1}, "b": {"id": 2, "v": "b"}}, 'name_as = "v"'),
        ({"a": [{"id": 1}], "b": [{"id": 2}]}, 'rows_at = "*"\ncarry = {v = "*"}'),
        ({"d": [[1, "a"], [2, "b"]], "f": ["id", "v"]}, 'rows_at = "d"\ncolumns_at = "f"'),
        (
            {"f": [{"name": "v", "id": 7}, {"name": "ID", "id": 8}], "d": [["a", 1], ["b", 2]]},
            'rows_at = "d"\ncolumns_at = "f"',
        ),
        (
            {"f": [{"x": "id"}, {"x": "v"}], "d": [[1, "a"], [2, "b"]]},
            'rows_at = "d"\ncolumns_at = "f.*.x"',
        ),
        (
            [{"c": ["id", "v"], "d": [[1, "a"]]}, {"d": [["b", 2]], "c": ["v", "id"]}],
            'rows_at = "*.d"\ncolumns_at = "*.c"',
        ),
        ([["id", "v"], [1, "a"], [2, "b"]], 'columns_at = "0"'),
        ([["id", "v"], [1, "a"], [2, "b"]], ""),
        ({"d": [["id", "v"], [1, "a"], [2, "b"]]}, 'rows_at = "d"\ncolumns_at = "d.0"'),
    ],
)
def test_shapes_that_hold_the_same_rows(tmp_path, document, settings):
    poll = read(tmp_path, document, settings)
    assert (poll.rows, len(poll.items)) == (AB, 3)


def test_named_values_keep_their_digits(tmp_path):
    poll = read_file(tmp_path, "a.json", '{"r":{"USD":1.10}}', 'rows_at = "r"\nname_as = "id"')
    assert poll.of(bytes) == [b'{"id":"USD","value":1.10}']


def test_a_row_that_does_not_fit_is_set_aside(tmp_path):
    poll = read(tmp_path, [["id", "v"], [1], [2, "b"]], 'columns_at = "0"')
    [bad] = poll.of(Unreadable)
    assert (poll.ids, bad.reason, bad.line) == ([2], "the row has 1 values, for 2 columns", 6)
    poll = read(tmp_path, {"1": {"id": 1}, "2": {"id": 3}}, 'name_as = "id"')
    assert poll.ids == [1]
    assert "its own, different 'id'" in poll.of(Unreadable)[0].reason


@pytest.mark.parametrize("parent", [{}, {"rooms": None}, None])
def test_a_parent_without_rows_is_no_evidence_of_a_delete(tmp_path, parent):
    poll = read(tmp_path, [parent, {"rooms": AB}], 'rows_at = "*.rooms"')
    assert (poll.rows, len(poll.of(Contradiction))) == (AB, 1)
    with pytest.raises(PollFailed, match="no list of rows"):
        read(tmp_path, [parent], 'rows_at = "*.rooms"')


def test_a_parent_that_never_had_rows_does_not_block_deletes(embedded):
    source = 'type = "file"\npath = "a.json"\nrows_at = "*.rooms"\ncarry = { hotel = "*.code" }'
    embedded.configure(source=f"[source]\n{source}", key=["hotel", "id"])

    def deleted(**hotels):
        rooms = {code: {"rooms": rows} if rows else {} for code, rows in hotels.items()}
        embedded.write([[has | {"code": code} for code, has in rooms.items()]], "a.json")
        return embedded.poll()["deleted"]

    deleted(a=AB, b=None)
    assert deleted(a=AB[:1], b=None) == 1
    assert deleted(a=None, b=AB) == 0


def test_a_single_row_deletes_only_if_the_feed_expects_one(embedded):
    source = '[source]\ntype = "file"\npath = "one.json"\n'
    embedded.configure(source=source)
    for row, expected in (({"id": 1}, (1, 0, False)), ({"id": 2}, (1, 0, True))):
        embedded.write([row], "one.json")
        report = embedded.poll()
        assert (report["new"], report["deleted"], report["deletes_withheld"]) == expected
    embedded.configure(source=source + "single_row = true")
    assert embedded.poll()["deleted"] == 1


def test_names_that_are_missing_fail_the_poll(tmp_path):
    with pytest.raises(PollFailed, match="no list of names at `f`"):
        read(tmp_path, {"d": [[1]]}, 'rows_at = "d"\ncolumns_at = "f"')


@pytest.mark.parametrize("path", ["hotels.id", "hotels.*.rooms.id", "hotels.*.rooms", "hotels"])
def test_a_carried_field_must_be_a_parents(tmp_path, path):
    with pytest.raises(SettingsError, match="`h` in `carry`"):
        read(tmp_path, {}, f'rows_at = "hotels.*.rooms"\ncarry = {{h = "{path}"}}')
