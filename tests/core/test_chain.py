import pytest
from msgspec.structs import replace
from stages.differ.partition import Partition

from streams.core.protocol.chain import Head, LedgerEntry, flaw, links
from streams.core.protocol.messages import Document
from streams.core.protocol.records import DeltaRecord, row_hash

OTHER_VALUES = {
    "key": {"id": "b"},
    "changed_fields": [],
    "order": "1",
    "document": Document(payload_sha256="", size=0, place="", idempotency_key=""),
}


def extend(last, deltas):
    hashes = links(last, [bytes.fromhex(delta.id) for delta in deltas])
    return [
        LedgerEntry(delta, row_hash(delta.before), row_hash(delta.after), link.hex())
        for delta, link in zip(deltas, hashes, strict=True)
    ]


@pytest.fixture
def chain():
    partition = Partition()
    for value in range(3):
        partition.poll([{"id": "a", "v": value}])
    return extend(Head(), partition.run().deltas)


def head(entry):
    return Head(entry.delta.seq, entry.hash)


def test_a_chain_is_the_same_however_it_is_extended(chain):
    assert extend(head(chain[0]), [entry.delta for entry in chain[1:]]) == chain[1:]
    assert list(map(flaw, [Head(), *map(head, chain)], chain)) == [None] * 3


@pytest.mark.parametrize("name", DeltaRecord.__struct_fields__)
def test_an_edit_to_any_field_shows(chain, name):
    delta = chain[1].delta
    value = OTHER_VALUES[name] if name in OTHER_VALUES else getattr(delta, name) * 2 or "x"
    assert flaw(head(chain[0]), replace(chain[1], delta=replace(delta, **{name: value})))


def test_an_edit_that_mends_its_own_hashes_shows_in_the_next_entry(chain):
    delta = replace(chain[1].delta, after="{}")
    assert "id" in flaw(head(chain[0]), replace(chain[1], delta=delta, after_sha256=row_hash("{}")))
    (forged,) = extend(head(chain[0]), [replace(delta, id=delta.expected_id())])
    assert "does not follow" in flaw(head(forged), chain[2])


def test_a_missing_entry_shows(chain):
    assert "seq 2 is missing" in flaw(head(chain[0]), chain[2])
