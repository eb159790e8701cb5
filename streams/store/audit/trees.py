"""Each chain's Merkle tree. Its leaves are the entries' ids, and `merkle_blocks` is its cache."""

from contextlib import suppress
from functools import lru_cache

from streams.core.errors import StreamsError
from streams.core.protocol import merkle
from streams.core.protocol.records import PartitionId
from streams.store.db.database import AT_PARTITION, Database

BLOCK_LEAVES = 1024


class Tree:
    """The tree over a chain's first `size` entries. Only uncached blocks are read whole."""

    def __init__(self, database: Database, partition: PartitionId, size: int) -> None:
        self._database = database
        self._partition = partition
        self._size = size
        self._leaves = lru_cache(maxsize=4)(self._read_leaves)
        self.subtree = lru_cache(maxsize=4096)(self._subtree)
        self._blocks = self._block_roots()

    @property
    def root(self) -> bytes:
        return self.subtree(0, self._size) if self._size else merkle.EMPTY_ROOT

    def _subtree(self, start: int, end: int) -> bytes:
        block, offset = divmod(start, BLOCK_LEAVES)
        if not (offset or end % BLOCK_LEAVES):
            return merkle.root_of(self._blocks[block : end // BLOCK_LEAVES])
        if end - start < BLOCK_LEAVES:
            return merkle.root_of(self._leaves(block)[offset : offset + end - start])
        middle = start + merkle.split(end - start)
        return merkle.node_hash(self.subtree(start, middle), self.subtree(middle, end))

    def _block_roots(self) -> list[bytes]:
        partition, count = self._partition, self._size // BLOCK_LEAVES
        sql = f"SELECT block, root FROM merkle_blocks WHERE {AT_PARTITION} AND block < ?"
        cached: dict[int, bytes] = dict(self._database.query(sql, *partition.columns, count))
        made = {n: merkle.root_of(self._leaves(n)) for n in range(count) if n not in cached}
        if made:
            # A role that may only read does without the cache.
            with suppress(StreamsError), self._database.transaction(f"tree {partition.columns}"):
                self._database.execute_many(
                    "INSERT INTO merkle_blocks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    [(*partition.columns, block, root) for block, root in made.items()],
                )
        return [cached.get(block) or made[block] for block in range(count)]

    def _read_leaves(self, block: int) -> list[bytes]:
        after = block * BLOCK_LEAVES
        last = min(after + BLOCK_LEAVES, self._size)
        sql = f"""SELECT id FROM stored_entries
            WHERE {AT_PARTITION} AND seq > ? AND seq <= ? ORDER BY seq"""
        ids = self._database.values(sql, *self._partition.columns, after, last)
        if len(ids) != last - after:
            raise StreamsError(
                f"{self._partition.feed}: partition {self._partition.number} lacks entries "
                f"between seq {after + 1} and {last}: run `streams ledger verify`"
            )
        return list(map(merkle.leaf_hash, ids))
