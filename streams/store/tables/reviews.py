"""The `reviews` tables: withheld deletes and held-back changes, on their way to an approval.

The poller writes what is `waiting`. A listing copies that to `shown`, and an approval moves it on
to `approved`, so that a poll in between cannot change what is approved. The next poll uses it up.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal

import msgspec

from streams.core.protocol.records import identity
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch

Kind = Literal["deletes", "changes"]
State = Literal["waiting", "shown", "approved"]
CHUNK_KEYS = 1000
_ID_CHARS = 16
_AT_SCOPE = "feed = ? AND epoch = ? AND scope = ?"


class Review(msgspec.Struct, frozen=True, kw_only=True):
    """What one scope's last poll withheld. It holds no row's content."""

    kind: Kind
    scope: str
    id: str
    """A hash of what was withheld."""
    count: int
    """Of the keys that would be deleted, or of the rows that would change."""
    reason: str
    poll_id: str
    polled_at: str
    fields: dict[str, int] = {}
    """For changes: in how many rows each field would change."""
    examples: list[dict[str, str]] = []
    """For changes: the keys of a few of those rows."""


_decode = msgspec.json.Decoder(Review).decode


def joint_id(reviews: Iterable[Review]) -> str:
    """A short name for exactly these reviews."""
    return identity(sorted((one.scope, one.id) for one in reviews))[:_ID_CHARS]


def locked(database: Database, epoch: Epoch) -> AbstractContextManager[None]:
    return database.transaction(f"reviews {epoch.feed}")


def listed(
    database: Database,
    epoch: Epoch,
    kind: Kind,
    state: State,
    scope: str | None = None,
    *,
    after: str | None = None,
    limit: int | None = None,
) -> list[Review]:
    """List the reviews in one state, in the order of their scopes."""
    sql = "SELECT record FROM reviews WHERE feed = ? AND epoch = ? AND kind = ? AND state = ?"
    more = {
        " AND scope = ?": scope,
        " AND scope > ?": after,
        " ORDER BY scope LIMIT ?": limit or 2**31,
    }
    given = {words: value for words, value in more.items() if value is not None}
    rows = database.query(
        sql + "".join(given), epoch.feed, epoch.number, kind, state, *given.values()
    )
    return [_decode(text) for (text,) in rows]


def put(database: Database, epoch: Epoch, state: State, reviews: Iterable[Review]) -> None:
    database.execute_many(
        """INSERT INTO reviews VALUES (?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (feed, epoch, scope, kind, state)
        DO UPDATE SET id = excluded.id, record = excluded.record""",
        [
            (epoch.feed, epoch.number, one.scope, one.kind, state, one.id, text)
            for one in reviews
            for text in [msgspec.json.encode(one).decode()]
        ],
    )


def remove(database: Database, epoch: Epoch, state: State, reviews: Iterable[Review]) -> None:
    database.execute_many(
        f"DELETE FROM reviews WHERE {_AT_SCOPE} AND kind = ? AND state = ? AND id = ?",
        [(epoch.feed, epoch.number, one.scope, one.kind, state, one.id) for one in reviews],
    )


def clear_all(database: Database, feed: str) -> None:
    for table in ("reviews", "review_keys"):
        database.execute(f"DELETE FROM {table} WHERE feed = ?", feed)


def key_chunk(database: Database, epoch: Epoch, review: Review, number: int) -> list[bytes]:
    """Read one chunk of a review's keys. It is empty beyond the last, or if the review is gone."""
    sql = f"SELECT keys FROM review_keys WHERE {_AT_SCOPE} AND id = ? AND chunk = ?"
    rows = database.query(sql, epoch.feed, epoch.number, review.scope, review.id, number)
    return bytes(rows[0][0]).split(b"\n") if rows else []


class ScopeReviews:
    """One scope's reviews, for the length of one poll. Most polls only find that there are none."""

    def __init__(self, database: Database, epoch: Epoch, scope: str) -> None:
        self._database = database
        self._epoch = epoch
        self._where = (epoch.feed, epoch.number, scope)
        rows = database.query(
            f"SELECT kind, state, record FROM reviews WHERE {_AT_SCOPE}", *self._where
        )
        self._found = {(kind, state): _decode(text) for kind, state, text in rows}

    def approved(self, kind: Kind) -> Review | None:
        return self._found.get((kind, "approved"))

    def approved_keys(self) -> Iterator[list[bytes]]:
        if review := self.approved("deletes"):
            for number in range(-(-review.count // CHUNK_KEYS)):
                yield key_chunk(self._database, self._epoch, review, number)

    def store_keys(self, review: Review, keys: Sequence[bytes]) -> None:
        """Store a review's sorted keys, unless the last poll withheld the same."""
        if review.id not in (one.id for one in self._found.values()):
            sql = "INSERT INTO review_keys VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            for number, start in enumerate(range(0, len(keys), CHUNK_KEYS)):
                chunk = b"\n".join(keys[start : start + CHUNK_KEYS])
                self._database.execute(sql, *self._where, review.id, number, chunk)

    def settle(self, kind: Kind, waiting: Review | None) -> None:
        """Record what waits after this poll, and use up the approval that it began with."""
        database, epoch, used = self._database, self._epoch, self.approved(kind)
        if not (waiting or used or (kind, "waiting") in self._found):
            return
        with locked(database, epoch):
            remove(database, epoch, "approved", [used] if used else [])
            if waiting:
                put(database, epoch, "waiting", [waiting])
            else:
                # What was shown stays, or an approval would cover whatever is withheld next.
                sql = f"DELETE FROM reviews WHERE {_AT_SCOPE} AND kind = ? AND state = 'waiting'"
                database.execute(sql, *self._where, kind)
            if kind == "deletes":
                in_use = f"SELECT id FROM reviews WHERE {_AT_SCOPE}"
                sql = f"DELETE FROM review_keys WHERE {_AT_SCOPE} AND id NOT IN ({in_use})"
                database.execute(sql, *self._where, *self._where)
