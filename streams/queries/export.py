"""A feed's rows as they are, or were, with the position to go on from."""

from collections.abc import Iterator

from streams.core.protocol.position import FeedPosition
from streams.core.rows.fields import fields_of, with_scope
from streams.queries.cells import cell, text_cell
from streams.store.db.database import Database
from streams.store.ledger import lineage, timeline
from streams.store.ledger.epochs import Epoch


class Export:
    """The live rows at one position. The ledger only grows, so they can be read later."""

    def __init__(self, database: Database, epoch: Epoch, as_of: str | None) -> None:
        epoch, seqs = lineage.position_before(database, epoch, as_of)
        last_id = lineage.id_at(database, epoch.place(0), seqs[0])
        self.position = FeedPosition.at(epoch.feed, epoch.number, seqs, epoch.history, last_id)
        self._live = lineage.last_seqs(database, epoch, seqs, as_of=as_of)

    def __len__(self) -> int:
        return sum(map(len, self._live.values()))

    def rows(self, database: Database) -> Iterator[bytes]:
        for place, seqs in self._live.items():
            for entry in timeline.at_seqs(database, place, seqs):
                yield with_scope(entry.delta.scope, entry.delta.after or "{}")

    def table(self, database: Database) -> Iterator[list[str]]:
        """A header, then the rows, as cells that no spreadsheet will run."""
        names = list({name: None for row in self.rows(database) for name in fields_of(row)})
        if names:
            yield list(map(text_cell, names))
        for fields in map(fields_of, self.rows(database)):
            yield [cell(fields.get(name)) for name in names]
