"""A released schema never changes how it is read."""

import json

from harness import ROOT

from streams.clients.kafka.avro import Schema

# A message names its schema by this fingerprint, and a reader refuses any other. So even a new
# optional field is incompatible: it needs a new file, and readers that know both.
RELEASED = {
    "begin": "73460c93fdbccf1a",
    "delta": "ba51d693282e4fe5",
    "end": "5ff1ce7061adff58",
    "quarantine": "258af0e0b79c6a3f",
    "report": "1fcc6ebc9e74c1d1",
    "row": "51212fe0e2edfe94",
    "stamped_row": "dec86a3eb0b6f753",
    "approved": "f813b4139c7f141f",
    "begin_v2": "74e7fbc9971402c7",
    "end_v2": "ee2d224e3ceb7fde",
    "report_v2": "b41586a2dfa18c2b",
    "begin_v3": "e122003eafa69f21",
    "block": "f4de20d4001cca44",
    "quarantine_v2": "844062a11e0b6344",
}


def test_each_schema_keeps_its_fingerprint():
    names = [path.stem for path in (ROOT / "schemas").glob("*.avsc")]
    found = {name: Schema(name).header[2:].hex() for name in names}
    assert found == RELEASED


def test_a_deltas_time_keeps_its_unit():
    """A fingerprint does not cover logical types."""
    fields = json.loads((ROOT / "schemas/delta.avsc").read_text())["fields"]
    [time] = [field["type"] for field in fields if field["name"] == "polled_at"]
    assert time["logicalType"] == "timestamp-micros"
