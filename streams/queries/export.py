"""A feed's rows as they are or were, and their values as CSV cells."""

import re
from collections.abc import Iterator

import msgspec

from streams.core.protocol.position import FeedPosition
from streams.core.rows.canonical import fields_of, with_scope
from streams.store.db.database import Database
from streams.store.ledger import entries, lineage
from streams.store.ledger.epochs import Epoch

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?", re.ASCII)
# A file or a pipe can end at a terminal too. Tabs and line ends are the cell's own.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def cell(value: msgspec.Raw | str | None) -> str:
    """The cell for a value's JSON text. Null and absence are empty."""
    text = bytes(value).decode() if isinstance(value, msgspec.Raw) else value or "null"
    if text.startswith('"'):
        return text_cell(msgspec.json.decode(text, type=str))
    return "" if text == "null" else _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def text_cell(text: str) -> str:
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class Export:
    """The live rows at one position. The ledger only grows, so they can be read later."""

    def __init__(self, database: Database, epoch: Epoch, as_of: str | None) -> None:
        epoch, seqs = lineage.position_before(database, epoch, as_of)
        last_id = lineage.id_at(database, epoch.partition_id(0), seqs[0])
        self.position = FeedPosition.at(epoch.feed, epoch.number, seqs, epoch.history, last_id)
        self._live = lineage.last_seqs(database, epoch, seqs, as_of=as_of)

    def __len__(self) -> int:
        return sum(map(len, self._live.values()))

    def rows(self, database: Database) -> Iterator[bytes]:
        for partition, seqs in self._live.items():
            for delta in entries.deltas_at(database, partition, seqs):
                yield with_scope(delta.scope, delta.after or "{}")

    def table(self, database: Database) -> Iterator[list[str]]:
        """A header, then the rows, as cells that no spreadsheet will run."""
        names = list({name: None for row in self.rows(database) for name in fields_of(row)})
        if names:
            yield list(map(text_cell, names))
        for fields in map(fields_of, self.rows(database)):
            yield [cell(fields.get(name)) for name in names]
