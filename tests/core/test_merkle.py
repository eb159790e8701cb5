"""Merkle trees. tests/interop holds them against Go's implementation."""

from hashlib import sha256

from streams.core.protocol import chain

DATA = [bytes([n]) for n in range(21)]
LEAVES = list(map(chain.leaf_hash, DATA))


def subtree(start, end):
    return chain.root_of(LEAVES[start:end])


def by_the_definition(data):
    if len(data) < 2:
        return sha256(b"\0" + data[0] if data else b"").digest()
    left = max(2**power for power in range(10) if 2**power < len(data))
    return sha256(b"\1" + by_the_definition(data[:left]) + by_the_definition(data[left:])).digest()


def forgeries(path):
    yield [*path, LEAVES[0]]
    for at in range(len(path)):
        yield path[:at] + path[at + 1 :]
        yield [*path[:at], bytes(32), *path[at + 1 :]]


def test_roots():
    frontier = chain.Frontier()
    for size in range(len(DATA)):
        assert frontier.root == subtree(0, size) == by_the_definition(DATA[:size])
        frontier.add(DATA[size])


def test_only_the_true_inclusion_proof_passes():
    for size in range(1, len(DATA)):
        root = subtree(0, size)
        for index in range(size):
            path = chain.inclusion_path(index, size, subtree)
            places = [
                n for n in range(-1, 30) if chain.is_included(DATA[index], n, size, path, root)
            ]
            assert places == [index]
            assert not chain.is_included(b"other", index, size, path, root)
            for forged in forgeries(path):
                assert not chain.is_included(DATA[index], index, size, forged, root)


def test_only_the_true_consistency_proof_passes():
    for size in range(1, len(DATA)):
        for old in range(size + 1):
            path = chain.consistency_path(old, size, subtree)
            before, root = subtree(0, old), subtree(0, size)
            assert chain.is_consistent(old, before, size, root, path)
            assert not chain.is_consistent(old, bytes(32), size, root, path)
            assert not (old and chain.is_consistent(old, before, size, bytes(32), path))
            for forged in forgeries(path):
                assert not chain.is_consistent(old, before, size, root, forged)
