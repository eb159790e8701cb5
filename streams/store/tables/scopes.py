"""The `scopes` and `parked` tables: what a poller remembers from one poll to the next."""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Self

import msgspec

from streams.core.errors import PollFailed
from streams.core.guard.columns import Column
from streams.core.guard.deletes import EVERY_KEY, Damage, Sample
from streams.core.protocol.messages import Window
from streams.core.source_memory import DeclaredType, SourceMemory
from streams.sources.formats.items import FileVersion
from streams.store.db.database import AT_SCOPE, Database, json_text
from streams.store.ledger.epochs import Epoch

COLUMNS_CHANGED = "columns.changed"
"""The kind of decision that records an accepted change of a scope's columns."""
_PAGE_ROWS = 100
_TAKEN_OVER = "another poller has taken the scope over"


class Baseline(msgspec.Struct, frozen=True):
    """What the delete guard holds a snapshot against."""

    sample: Sample | None = None
    unreadable: int = 0
    damage: Damage | None = None
    last_key: int | None = None
    """A hash of the last row's key, if that row had its line end."""
    unended_key: int | None = None
    """The same, if it had none."""
    ending: list[int] = []
    """Hashes of the last keys of each file that has no closing mark."""
    counts: list[str] = []
    """The names under which the source gave its number of rows."""
    parts: list[str] = []

    def __post_init__(self) -> None:
        if self.sample and self.sample.released_bound != EVERY_KEY:
            msgspec.structs.force_setattr(self, "sample", None)  # so that it is drawn again

    def with_sample(self, sample: Sample | None) -> "Baseline":
        return msgspec.structs.replace(self, sample=sample)


class Origin(msgspec.Struct, frozen=True):
    """The source that a scope's rows came from."""

    address: str
    selection: str
    """Each is a hash of some of the source's settings."""
    folder: str
    """The feed file's, if the source is found from there."""


class Memory(msgspec.Struct, kw_only=True):
    baseline: Baseline = Baseline()
    last_finished: str | None = None
    """The poll that `candidate` and `validators` come from. Its reports decide if they count."""
    candidate: Baseline | None = None
    validators: dict[str, str] = {}
    validators_under: str = ""
    """A hash of the settings and holds under which the validators were given."""
    missing: str | None = None
    missing_times: int = 0
    """How many complete polls in a row lacked the same keys."""
    cursor: str | None = None
    ends_lines: bool = False
    """Whether a cursor feed's last table had its last line end."""
    cut_row: int | None = None
    """A hash of the row that has lost it since, and was quarantined."""
    deleted_at: dict[str, str] = {}
    """By a hash of its key, the `order` of each of a cursor feed's latest deletes."""
    origin: Origin | None = None
    spellings: list[str] = []
    """The names of the source's columns, as they were first seen."""
    source: SourceMemory = msgspec.field(default_factory=SourceMemory)
    columns: dict[str, Column] = {}
    """By path."""
    columns_are_exact: bool = False
    """Whether the last poll's columns were counted in every row."""
    rows: int = 0
    """About how many rows that poll had."""
    part_gaps: dict[str, list[str]] = {}
    """By the name of an export's part, the usual columns that it did not show."""
    key_shapes: list[str] = []
    version: FileVersion | None = None
    """Of the last file that was published."""
    masked: list[str] | None = None
    """The paths under `mask` when a poll last finished."""
    rechecked_at: float | None = None
    """When a cursor that is a time was last set back, or was first stored."""
    window: Window | None = None
    """The dates of the keys that `baseline` was sampled from."""
    emptied_by: str | None = None
    """The last poll, if it was there to delete all the scope's rows."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a stored memory. One that release 0.1 wrote has no `source`."""
        memory, stored = msgspec.json.decode(text, type=cls), msgspec.json.decode(text)
        memory.source.upgraded |= bool(stored) and "source" not in stored
        return memory

    def forget_last_poll(self) -> None:
        """Drop what counts only while the last poll's reports bear it out."""
        self.last_finished, self.candidate, self.validators = None, None, {}


class ScopeRecord:
    """One scope's memory, for the length of one poll."""

    def __init__(self, database: Database, epoch: Epoch, scope: str) -> None:
        self._database = database
        self._where = (epoch.feed, epoch.number, scope)
        self._poll_id = ""

    def polled_at(self, *, if_settled: bool = False) -> str:
        """Say when the last poll began, or "". It is not settled if it is open, or broke off."""
        sql = f"SELECT polled_at FROM scopes WHERE {AT_SCOPE} AND settled >= ?"
        return self._database.value(sql, *self._where, int(if_settled)) or ""

    def read(self) -> Memory | None:
        sql = f"SELECT settled, memory FROM scopes WHERE {AT_SCOPE}"
        for settled, text in self._database.query(sql, *self._where):
            memory = Memory.parse(text)
            if not settled:  # a poll broke off, and may have brought in keys that the sample lacks
                memory.baseline = memory.baseline.with_sample(None)
                memory.forget_last_poll()
                memory.missing, memory.missing_times, memory.emptied_by = None, 0, None
            return memory
        return None

    def claim(self, poll_id: str, polled_at: str) -> Memory | None:
        """Let only this poll save or park from now on. Gives the memory, or None if it is new."""
        self._poll_id = poll_id
        with self._database.transaction(f"scope {self._where}"):
            memory = self.read()
            self._database.execute(
                """INSERT INTO scopes VALUES (?, ?, ?, ?, ?, 0, '{}')
                ON CONFLICT (feed, epoch, scope) DO UPDATE
                SET poll_id = excluded.poll_id, polled_at = excluded.polled_at, settled = 0""",
                *self._where,
                poll_id,
                polled_at,
            )
        return memory

    def save(self, memory: Memory, *, settled: bool) -> None:
        sql = f"UPDATE scopes SET memory = ?, settled = ? WHERE {AT_SCOPE} AND poll_id = ?"
        text = json_text(memory)
        if not self._database.execute(sql, text, int(settled), *self._where, self._poll_id):
            raise PollFailed(_TAKEN_OVER)

    def save_types(self, types: dict[str, DeclaredType]) -> None:
        """Store the types that the source declares, and nothing else of the open poll."""
        memory = self.read() or Memory()
        memory.source.types = types
        self.save(memory, settled=False)

    def forget(self) -> None:
        with self._database.transaction(f"scope {self._where}"):
            self._database.execute(f"DELETE FROM scopes WHERE {AT_SCOPE}", *self._where)
            self._database.execute(f"DELETE FROM parked WHERE {AT_SCOPE}", *self._where)

    def parked(self) -> Iterator[bytes]:
        """A cursor feed's rows that could not be delivered, and that the source will not repeat."""
        sql = f"""SELECT key_sha256, content FROM parked WHERE {AT_SCOPE} AND key_sha256 > ?
            ORDER BY key_sha256 LIMIT {_PAGE_ROWS}"""
        for rows in self._database.pages(sql, *self._where, after=""):
            yield from (content for _, content in rows)

    def park(self, key: bytes, content: bytes) -> None:
        sql = """INSERT INTO parked VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (feed, epoch, scope, key_sha256) DO UPDATE SET content = excluded.content"""
        self._while_ours(sql, sha256(key).hexdigest(), content)

    def unpark(self, key: bytes) -> None:
        sql = f"DELETE FROM parked WHERE {AT_SCOPE} AND key_sha256 = ?"
        self._while_ours(sql, sha256(key).hexdigest())

    def _while_ours(self, sql: str, *parameters: str | bytes) -> None:
        """A poll that has lost the scope must not replace or drop a later poll's newer row."""
        owner = f"SELECT poll_id FROM scopes WHERE {AT_SCOPE}"
        with self._database.transaction(f"scope {self._where}"):
            if self._database.value(owner, *self._where) != self._poll_id:
                raise PollFailed(_TAKEN_OVER)
            self._database.execute(sql, *self._where, *parameters)


def carry_over(database: Database, old: Epoch, new: Epoch) -> None:
    """Copy the poller's memory into the epoch that continues `old`."""
    where = old.feed, old.number
    sql = """SELECT scope, poll_id, polled_at, settled, memory FROM scopes
        WHERE feed = ? AND epoch = ? AND scope >= ? ORDER BY scope LIMIT ?"""
    first: str | None = ""
    while first is not None:
        rows = database.query(sql, *where, first, _PAGE_ROWS + 1)
        first = rows.pop()[0] if len(rows) > _PAGE_ROWS else None
        database.execute_many(
            "INSERT INTO scopes VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(new.feed, new.number, *row, _without_last_poll(text)) for *row, text in rows],
        )
    sql = f"""INSERT INTO parked SELECT feed, {new.number:d}, scope, key_sha256, content FROM parked
        WHERE feed = ? AND epoch = ?"""
    database.execute(sql, *where)
    database.execute("DELETE FROM parked WHERE feed = ? AND epoch = ?", *where)


def _without_last_poll(text: str) -> str:
    """A memory without what rests on reports, since the next ones are in another epoch."""
    memory = Memory.parse(text)
    memory.forget_last_poll()
    return json_text(memory)


def polled(database: Database, epoch: Epoch) -> dict[str, str]:
    """Each scope that the poller knows, and when its last poll began."""
    sql = "SELECT scope, polled_at FROM scopes WHERE feed = ? AND epoch = ? ORDER BY scope"
    return dict(database.query(sql, epoch.feed, epoch.number))


def columns(database: Database, epoch: Epoch, only: str | None) -> Iterator[dict[str, Column]]:
    """Yield the columns of one scope, or of each."""
    for scope in polled(database, epoch) if only is None else [only]:
        if (memory := ScopeRecord(database, epoch, scope).read()) and memory.columns:
            yield memory.columns


def unfinished(database: Database, epoch: Epoch) -> list[str]:
    """The scopes whose last poll is open, broke off, or is reported as not read to its end."""
    sql = """SELECT scope FROM scopes WHERE feed = ? AND epoch = ? AND (settled = 0 OR EXISTS (
        SELECT 1 FROM polls WHERE polls.poll_id = scopes.poll_id
        AND outcome NOT IN ('finished', 'not_modified')))"""
    return database.values(sql, epoch.feed, epoch.number)


def remove_parked(
    database: Database, epoch: Epoch, scope: str, unwanted: Callable[[bytes], bool]
) -> None:
    sql = f"DELETE FROM parked WHERE {AT_SCOPE} AND content = ?"
    for row in filter(unwanted, ScopeRecord(database, epoch, scope).parked()):
        database.execute(sql, epoch.feed, epoch.number, scope, row)


def last_poll_ids(database: Database, epoch: Epoch) -> dict[str, str]:
    sql = "SELECT scope, poll_id FROM scopes WHERE feed = ? AND epoch = ?"
    return dict(database.query(sql, epoch.feed, epoch.number))
