"""Proofs of one key's entries, and of one head extending another."""

from contextlib import closing

import msgspec
import pytest
from delivery.subscribers.reading import rows
from harness import Project

from streams.core.errors import SettingsError, StreamsError
from streams.store.audit import heads, proofs
from streams.store.audit.verify import verify


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A head within the second block, a later one, and key 7's proof."""
    with closing(Project(tmp_path_factory.mktemp("grown"), {})) as project:
        project.poll(rows(1100, value="first"))
        with project.database() as database:
            first = heads.take(database, project.name)
            project.poll(rows(1100, value="second"))
            project.poll([{"id": 7, "value": "third"}], allow_deletes=True)
            second = heads.take(database, project.name)
            proof = proofs.prove_key(database, project.epoch(), "", {"id": "7"}, second)
            yield project, database, first, second, proof


def test_a_proof_is_small_and_holds_one_key(grown):
    project, database, first, second, proof = grown
    assert [item.entry.key for item in proof.entries] == [{"id": "7"}] * 3
    assert len(msgspec.json.encode(proof)) < 6000
    assert proofs.check(proof, [second]).entries == 3
    assert not proofs.check(proof, [first]).ok
    earlier = proofs.prove_key(database, project.epoch(), "", {"id": "7"}, first)
    assert proofs.check(earlier, [first]).entries == 1
    assert verify(database, project.name, [first, second]).ok


FORGERIES = {
    "another row": lambda it: it["entries"][0]["entry"].update(after='{"id": 7}'),
    "a row left out": lambda it: it["entries"][1]["entry"].update(before=None),
    "another time": lambda it: it["entries"][0]["entry"].update(polled_at="2020"),
    "a version left out": lambda it: it["entries"].pop(1),
    "the first left out": lambda it: it["entries"].pop(0),
    "another path": lambda it: it["entries"][0].update(path=it["entries"][1]["path"]),
    "no path": lambda it: it["entries"][0].update(path=[]),
    "no hex": lambda it: it["entries"][0].update(path=["z"]),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_proof_fails(grown, name):
    *_, second, proof = grown
    fields = msgspec.json.decode(msgspec.json.encode(proof))
    FORGERIES[name](fields)
    forged = msgspec.convert(fields, proofs.Proof)
    assert not proofs.check(forged, [second]).ok
    for item in forged.entries:  # nor does it help to make the ids again
        item.entry.id = item.entry.expected_id()
    assert not proofs.check(forged, [second]).ok


def test_an_empty_proof_proves_nothing(grown):
    with pytest.raises(StreamsError, match="empty"):
        proofs.check(proofs.Proof(format=1, feed=grown[0].name), [grown[3]])


def test_one_head_extends_another(grown):
    project, database, first, second, _ = grown
    proof = proofs.prove_extension(database, project.name, first, second)
    assert proofs.check(proof, [first, second]).ok
    assert not proofs.check(proof, [second, first]).ok
    other = msgspec.structs.replace(first.heads[0], root="00" * 32)
    rewritten = msgspec.structs.replace(first, heads=[other])
    assert not proofs.check(proof, [rewritten, second]).ok
    assert "Merkle root" in verify(database, project.name, [rewritten]).breaks[0].reason
    with pytest.raises(SettingsError, match="swap"):
        proofs.prove_extension(database, project.name, second, first)


def test_a_wrong_cache_gives_no_proof(grown):
    project, database, _, second, _ = grown
    assert database.execute("UPDATE merkle_blocks SET root = zeroblob(32)") == 3
    with pytest.raises(StreamsError, match="merkle_blocks"):
        proofs.prove_key(database, project.epoch(), "", {"id": "7"}, second)
    database.execute("DELETE FROM merkle_blocks")
    assert proofs.prove_key(database, project.epoch(), "", {"id": "7"}, second).entries
