"""The questions that Python can ask, and text that must stay readable and inert."""

from decimal import Decimal

import pytest

import streams
from streams.queries.field_changes import FieldChange


def test_status_verify_history_and_export(embedded):
    embedded.poll(['{"id": 1, "rate": 1.10}', {"id": 2}])
    embedded.poll([{"id": 1, "rate": 2}, {"id": 2}])
    file, given = embedded.file, {"connections": embedded.connections}
    status, checked = streams.status(file, **given), streams.verify(file, **given)
    assert (status.healthy, status.ledger_entries, checked.ok, checked.entries) == (
        True,
        3,
        True,
        3,
    )
    life = streams.history(file, 1, **given)
    assert [delta.after["rate"] for delta in life] == [Decimal("1.10"), 2]
    assert streams.history(file, life[0].key, **given) == life
    assert streams.history(file, 9, **given) == []

    rows = streams.export(file, as_of=life[0].polled_at, **given)
    assert list(rows) == [{"id": 1, "rate": Decimal("1.10")}, {"id": 2}]
    with streams.subscribe(embedded.name, start=rows.position, follow=False, **given) as rest:
        assert list(rest) == life[1:]
    with pytest.raises(streams.SettingsError, match="one value for each key field"):
        streams.history(file, 1, 2, **given)


def test_a_long_text_is_cut_around_its_change():
    old, new = FieldChange(
        "a", "x" * 500 + "red" + "y" * 500, "x" * 500 + "blue" + "y" * 500
    ).excerpts()
    assert (old.differing, new.differing) == ("red", "blue")
    assert "".join(new) == "…" + "x" * 30 + "blue" + "y" * 29 + "…"


def test_tail_filters_and_csv_passes_no_escape(embedded):
    embedded.poll([{"id": 1, "note": "x" * 300 + "old", "n": 0}, {"id": 2, "note": "", "n": 0}])
    embedded.poll([{"id": 1, "note": "x" * 300 + "new", "n": 0}, {"id": 2, "note": "", "n": 1}])
    until = embedded.ledger()[-1].polled_at
    embedded.poll([{"id": 1, "note": "\x1b[2J\x9b\tcell\n", "n": ["\x9b"]}])
    shown = embedded.call(
        "tail", "--until", until, "--field", "note", "--when", "before != null"
    ).stdout.splitlines()
    assert shown[1:] == [f'        note: …{"x" * 30}old" → …{"x" * 30}new"']
    table = embedded.call("export", "--format", "csv").stdout
    assert table == 'id,note,n\n1,"\\x1b[2J\\x9b\tcell\n","[""\\u009b""]"\n'


def test_a_storm_in_rows_of_the_greatest_depth_is_explained(embedded):
    for value in (1, 2):
        deep = "[" * 99 + str(value) + "]" * 99
        report = embedded.poll([f'{{"id": {n}, "deep": {deep}}}' for n in range(5)])
    assert report["storm"]["fields"] == ["deep"]
