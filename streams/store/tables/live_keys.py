"""Which keys of a feed are live and which were deleted, kept up with its ledger."""

from typing import Any

import msgspec

from streams.store.db.database import AT_PARTITION, Database
from streams.store.ledger import entries, lineage
from streams.store.ledger.epochs import Epoch

_PAGE_ENTRIES = 10_000


class LiveKeys:
    """Each `refresh` reads only the entries that are new, and none of their rows."""

    def __init__(self, database: Database, epoch: Epoch) -> None:
        self.epoch = epoch
        self._seqs = {place: 0 for one in lineage.of(database, epoch) for place in one.places}
        self._is_live: dict[tuple[Any, ...], bool] = {}

    def __len__(self) -> int:
        return len(self._is_live)

    def refresh(self, database: Database, keys_max: int) -> bool:
        """Whether anything came or went. It stops early once it knows over `keys_max` keys."""
        sql = f"""SELECT scope, key, op FROM entries
            WHERE {AT_PARTITION} AND seq > ? AND seq <= ? AND op <> 'changed' ORDER BY seq"""
        moved = False
        for place in self._seqs:
            last = entries.head(database, place).seq
            while (after := self._seqs[place]) < last and len(self) <= keys_max:
                until = min(after + _PAGE_ENTRIES, last)
                for scope, key, op in database.query(sql, *place.columns, after, until):
                    self._is_live[scope, key], moved = op == "new", True
                self._seqs[place] = until
        return moved

    def values_of(self, field: str) -> dict[str, bool]:
        """Each value that this key field has had, and whether some live key has it now."""
        values: dict[str, bool] = {}
        for (_, key), is_live in self._is_live.items():
            value = msgspec.json.decode(key)[field]
            values[value] = is_live or values.get(value, False)
        return values
