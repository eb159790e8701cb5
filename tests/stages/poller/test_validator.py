import json
from pathlib import Path
from typing import Any

import pytest
from sources.rig import Server, make_feed

from streams.core.errors import SettingsError
from streams.stages.poller.validator import SchemaValidator, open_validator

SCHEMA = {
    "required": ["id"],
    "properties": {
        "id": {"$ref": "#/$defs/id"},
        "price": {"multipleOf": 0.01, "maximum": 20},
        "due": {"format": "date"},
    },
    "$defs": {"id": {"type": "integer"}},
}


def validator(folder: Path, schema: Any) -> SchemaValidator:
    (folder / "s.json").write_text(schema if isinstance(schema, str) else json.dumps(schema))
    opened = open_validator(make_feed(folder, 'schema="s.json"\nsource={type="file",path="a.csv"}'))
    assert opened is not None
    return opened


def test_numbers_are_exact(tmp_path: Path) -> None:
    assert validator(tmp_path, SCHEMA).problem(b'{"id":1.0,"price":19.99}') is None


def test_a_short_number_is_judged_as_its_long_spelling_is(tmp_path: Path) -> None:
    limits = '{"multipleOf": 0.05, "exclusiveMaximum": 9.9500000000000000001, "minimum": 0.15}'
    checker = validator(tmp_path, f'{{"additionalProperties": {limits}}}')
    for zeros in b"", b"0" * 20:
        rows = [b'{"n":%d.%02d%b}' % (*divmod(cents, 100), zeros) for cents in range(1100)]
        assert checker.passes(rows) == [cents in range(15, 1000, 5) for cents in range(1100)]


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (b"{}", '"id" is a required'),
        (b'{"id":1.5}', "id: 1.5 is not of type"),
        (b'{"id":1,"price":20.000000000000000001}', "price: "),
        (b'{"id":1,"due":"2026-02-30"}', "due: "),
        (b'{"id":1,"price":-1e999999}', "cannot be applied"),
    ],
)
def test_a_problem_names_its_field(tmp_path: Path, row: bytes, says: str) -> None:
    assert says in (validator(tmp_path, SCHEMA).problem(row) or "")


def test_the_digest_follows_the_schema(tmp_path: Path) -> None:
    digests = [validator(tmp_path, schema).digest for schema in (SCHEMA, SCHEMA, {})]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ("{", "not JSON"),
        ('{"maximum": 1e9999999999999999999}', "not JSON"),
        ({"type": "word"}, "not valid"),
    ],
)
def test_a_wrong_schema(tmp_path: Path, schema: Any, says: str) -> None:
    with pytest.raises(SettingsError, match=says):
        validator(tmp_path, schema)


def test_no_reference_is_fetched(tmp_path: Path, server: Server) -> None:
    with pytest.raises(SettingsError, match="nothing is fetched"):
        validator(tmp_path, {"$ref": f"{server.url}/s.json"}).problem(b"{}")
    assert server.requests == []
