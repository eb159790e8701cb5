"""Ties the rows of `holds`, `epochs` and `policies` to the decisions that chain them."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from streams.core.protocol.chain import Decision
from streams.core.protocol.records import identity
from streams.core.rows.policy import policy_id
from streams.store.db.database import Database
from streams.store.ledger import decisions

_ADOPTED = "the ledger had it before it chained decisions"
_UNREADABLE = msgspec.DecodeError, KeyError, TypeError
_TABLES = {"hold": "holds", "epoch": "epochs", "policy": "policies"}


def chain_hold(database: Database, feed: str, number: int, scope: str, record: str) -> None:
    event = msgspec.json.decode(record)
    detail = {name: event[name] for name in ("scope", "key", "at")}
    decisions.record(
        database,
        feed,
        "hold.added" if event["action"] == "add" else "hold.released",
        detail | {"row_sha256": identity(scope, record)},
        reason=event["reason"],
        by=event["by"],
        subject=str(number),
    )


def chain_epoch(database: Database, feed: str, number: int, record: str, reason: str = "") -> None:
    epoch = msgspec.json.decode(record)
    detail = {name: epoch[name] for name in ("number", "key_fields", "partitions")}
    detail["row_sha256"] = identity(record)
    decisions.record(database, feed, "epoch.begun", detail, reason=reason, subject=str(number))


def chain_policy(database: Database, feed: str, policy: str, name: str | None = None) -> None:
    """Store a policy, and chain its first use by this feed. `name` is its id, if it is stored."""
    name = name or policy_id(policy).hex()
    if not decisions.latest(database, feed, "policy.used", name):
        with decisions.locked(database, feed):
            sql = "INSERT INTO policies VALUES (?, ?) ON CONFLICT DO NOTHING"
            database.execute(sql, name, policy)
            detail = {"policy": policy, "row_sha256": identity(policy)}
            decisions.record_once(database, feed, "policy.used", name, detail)


def adopt(database: Database) -> None:
    """Chain what a ledger held before it had decisions. `verify` names a row that is unreadable."""
    for feed, number, record in database.query("SELECT * FROM epochs ORDER BY feed, epoch"):
        with suppress(*_UNREADABLE):
            chain_epoch(database, feed, number, record, _ADOPTED)
    for feed, number, scope, record in database.query("SELECT * FROM holds ORDER BY feed, number"):
        with suppress(*_UNREADABLE):
            chain_hold(database, feed, number, scope, record)
    sql = "SELECT DISTINCT feed, policy, id FROM entry_runs JOIN policies ON id = policy_id"
    for used in database.query(f"{sql} ORDER BY 1, 2"):
        chain_policy(database, *used)


class ChainedRows:
    """Finds the rows that disagree with the decisions that were added to it."""

    def __init__(self) -> None:
        self._chained: dict[tuple[str, str], tuple[int, str]] = {}

    def add(self, decision: Decision) -> None:
        if table := _TABLES.get(decision.kind.partition(".")[0]):
            row_hash = decision.statement.detail.get("row_sha256")
            if row_hash:
                self._chained[table, decision.subject] = decision.number, row_hash

    def flaws(self, database: Database, feed: str) -> Iterator[tuple[str, int, str]]:
        """Each bad row's table, the number of its decision (or 0), and what is wrong."""
        stored = dict(self._stored(database, feed))
        for (table, name), (number, row_hash) in self._chained.items():
            if (stored_hash := stored.pop((table, name), None)) != row_hash:
                yield (
                    table,
                    number,
                    f"row {name} of `{table}` was {'changed' if stored_hash else 'removed'}",
                )
        for table, name in stored:
            yield table, 0, f"row {name} of `{table}` was added without a decision"

    def _stored(self, database: Database, feed: str) -> Iterator[tuple[tuple[str, str], str]]:
        for table, sql in (
            ("holds", "SELECT number, scope, record FROM holds WHERE feed = ?"),
            ("epochs", "SELECT epoch, record FROM epochs WHERE feed = ?"),
        ):
            for name, *row in database.query(sql, feed):
                yield (table, str(name)), identity(*row)
        for name, policy in database.query("SELECT id, policy FROM policies"):
            if ("policies", name) in self._chained:  # the others are other feeds'
                has_its_id = policy_id(str(policy)).hex() == name
                yield ("policies", name), identity(policy) if has_its_id else "another policy"
