"""A block of records becomes the same rows as each record alone does with the csv module."""

import json
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from streams.sources.formats.csv_dialect import CsvTable, Dialect

texts = st.text(st.sampled_from("ab%é " * 4 + ',;\t"' * 2 + "\\\n\x01"), max_size=4)
cells = st.tuples(texts, st.booleans())


def record(row, dialect):
    def cell(text, in_quotes):
        if not dialect.quoted:
            return text.replace(dialect.delimiter, "").replace("\n", "")
        in_quotes |= dialect.delimiter in text or "\n" in text or text.startswith('"')
        return '"' + text.replace('"', '""') + '"' if in_quotes else text

    return dialect.delimiter.join(cell(*one) for one in row).encode()


@settings(max_examples=400)
@given(
    st.lists(st.lists(cells, min_size=3, max_size=3), min_size=1, max_size=3),
    st.builds(Dialect, st.sampled_from(",;\t"), st.booleans(), st.just(False)),
)
def test_a_block_gives_the_cells_that_the_csv_module_does(rows, dialect):
    names = ["id", "a%b", "c"]
    table = CsvTable(SimpleNamespace(names=names, width=3, unnamed=[]), dialect)
    records = [record(row, dialect) for row in rows]
    expected = [dict(zip(names, next(dialect.cells([r.decode()])), strict=True)) for r in records]
    assert list(map(json.loads, table.to_json(records))) == expected
