"""The `holds` table: every legal hold that was added or released. Holds outlive epochs."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from streams.core.errors import StreamsError
from streams.core.rows.keys import encode_key
from streams.service.deadline import now_text
from streams.store.db.database import Database, json_text
from streams.store.ledger import decisions
from streams.store.ledger.chained_tables import chain_hold


class HoldEvent(msgspec.Struct, frozen=True, kw_only=True):
    action: Literal["add", "release"]
    scope: str
    key: dict[str, str]
    reason: str
    by: str
    at: str = msgspec.field(default_factory=lambda: now_text())

    @property
    def key_bytes(self) -> bytes:
        return encode_key(self.scope, self.key.values())


def events(database: Database, feed: str, scope: str | None = None) -> list[HoldEvent]:
    condition, parameters = ("", []) if scope is None else ("AND scope = ?", [scope])
    sql = f"SELECT record FROM holds WHERE feed = ? {condition} ORDER BY number"
    texts = database.values(sql, feed, *parameters)
    return [msgspec.json.decode(text, type=HoldEvent) for text in texts]


def in_force(history: Iterable[HoldEvent]) -> dict[bytes, HoldEvent]:
    last = {event.key_bytes: event for event in history}
    return {key: event for key, event in last.items() if event.action == "add"}


def record(database: Database, feed: str, event: HoldEvent) -> None:
    with decisions.locked(database, feed):
        held = event.key_bytes in in_force(events(database, feed, event.scope))
        if held == (event.action == "add"):
            state = "already held" if held else "not held"
            raise StreamsError(f"{feed}: the key {list(event.key.values())} is {state}")
        number = (database.value("SELECT max(number) FROM holds WHERE feed = ?", feed) or 0) + 1
        text = json_text(event)
        database.execute("INSERT INTO holds VALUES (?, ?, ?, ?)", feed, number, event.scope, text)
        chain_hold(database, feed, number, event.scope, text)
