"""The `reviews` tables: withheld deletes and held-back polls, on their way to an approval.

The poller writes what is `waiting`. A listing copies that to `shown`, and an approval moves it on
to `approved`, so that a poll in between cannot change what is approved. The approval ends with the
first poll that finishes after it.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from itertools import chain, takewhile
from typing import Any, Literal, NamedTuple

import msgspec

from streams.core.guard.rules import Example, Verdict
from streams.core.protocol.messages import Begin
from streams.core.protocol.records import identity
from streams.store.db.database import AT_SCOPE, Database, json_text
from streams.store.ledger.epochs import Epoch

Kind = Literal["deletes", "changes"]
State = Literal["waiting", "shown", "approved"]
CHUNK_KEYS = 1000
_KEY_CHUNKS, _MARK_CHUNKS = range(2**31), range(-1, -(2**31), -1)
_ID_CHARS = 16


class Review(msgspec.Struct, frozen=True, kw_only=True):
    """What one scope's last poll left for a person: withheld deletes, or the whole poll."""

    kind: Kind
    scope: str
    id: str
    """A hash of all that an approval would release."""
    count: int
    """Of the keys that would be deleted, or of the rows that would change."""
    reason: str
    poll_id: str
    polled_at: str
    rule: str = ""
    """The name of the guard's rule that applied."""
    new: int = 0
    """This and the rest are for a held-back poll: how many rows would be new."""
    deleted: int = 0
    """How many keys an approval would delete."""
    withheld: int = 0
    """How many more keys are missing. Their deletes would need an approval of their own."""
    quarantined: int = 0
    fields: dict[str, int] = {}
    """In how many rows each field would change."""
    values: dict[str, list[Example]] = {}
    """Old and new values of each of those fields. Only a review that is waiting has them."""
    examples: list[dict[str, str]] = []
    """The keys of a few of the rows that would change."""
    new_keys: list[dict[str, str]] = []
    """Those of a few new rows."""
    added_fields: list[str] = []
    """The fields that the scope has not had."""

    @classmethod
    def of(
        cls, begin: Begin, kind: Kind, verdict: Verdict, released: Iterable[bytes], **shown: Any
    ) -> "Review":
        """Make a poll's review, named by the keys, rows or fields that it would release."""
        return cls(
            kind=kind,
            scope=begin.scope,
            id=sha256(b"\n".join(released)).hexdigest(),
            rule=verdict.rule,
            reason=verdict.reason,
            poll_id=begin.poll_id,
            polled_at=begin.polled_at,
            **shown,
        )

    @property
    def deletes(self) -> int:
        """How many keys are stored with it, for an approval to delete."""
        return self.count if self.kind == "deletes" else self.deleted


class Approved(NamedTuple):
    """What an approval releases."""

    keys: Sequence[bytes] = ()
    """To delete, if they are still missing."""
    marks: Collection[bytes] = ()
    """Of the rows to publish, each a hash of its key and content."""
    fields: Sequence[str] = ()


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
    parameters = epoch.feed, epoch.number, kind, state, *given.values()
    return list(map(_decode, database.values(sql + "".join(given), *parameters)))


def put(database: Database, epoch: Epoch, state: State, reviews: Iterable[Review]) -> None:
    database.execute_many(
        """INSERT INTO reviews VALUES (?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (feed, epoch, scope, kind, state)
        DO UPDATE SET id = excluded.id, record = excluded.record""",
        [
            (epoch.feed, epoch.number, one.scope, one.kind, state, one.id, text)
            for one in reviews
            for kept in [one if state == "waiting" else msgspec.structs.replace(one, values={})]
            for text in [json_text(kept)]
        ],
    )


def remove(database: Database, epoch: Epoch, state: State, reviews: Iterable[Review]) -> None:
    database.execute_many(
        f"DELETE FROM reviews WHERE {AT_SCOPE} AND kind = ? AND state = ? AND id = ?",
        [(epoch.feed, epoch.number, one.scope, one.kind, state, one.id) for one in reviews],
    )


def clear_all(database: Database, feed: str) -> None:
    for table in ("reviews", "review_keys"):
        database.execute(f"DELETE FROM {table} WHERE feed = ?", feed)


def forget(database: Database, epoch: Epoch, scope: str, key: dict[str, str]) -> None:
    """Take an erased key's values out of what waits."""
    with locked(database, epoch):
        for review in listed(database, epoch, "changes", "waiting", scope):
            values = {
                field: [example for example in examples if example.key != key]
                for field, examples in review.values.items()
            }
            put(database, epoch, "waiting", [msgspec.structs.replace(review, values=values)])


def key_chunk(database: Database, epoch: Epoch, review: Review, number: int) -> list[bytes]:
    """Read one chunk of a review's keys. It is empty beyond the last, or if the review is gone."""
    sql = f"SELECT keys FROM review_keys WHERE {AT_SCOPE} AND id = ? AND chunk = ?"
    keys = database.value(sql, epoch.feed, epoch.number, review.scope, review.id, number)
    return [] if keys is None else bytes(keys).split(b"\n")


class ScopeReviews:
    """One scope's reviews, as a poll finds them at its end. Most polls find that there are none."""

    def __init__(self, database: Database, epoch: Epoch, scope: str) -> None:
        self._database = database
        self._epoch = epoch
        self._where = (epoch.feed, epoch.number, scope)
        self._judged_with: dict[tuple[Kind, State], Review] = {}

    def has_approval(self) -> bool:
        return any(state == "approved" for _, state in self._read())

    def approved(self, kind: Kind) -> Approved | None:
        self._judged_with = self._read()
        if (review := self._judged_with.get((kind, "approved"))) is None:
            return None
        marks = set(self._lines(review, _MARK_CHUNKS))
        return Approved(self._lines(review, _KEY_CHUNKS), marks, review.added_fields)

    def waiting_keys(self, rule: str) -> list[bytes]:
        """List the keys whose deletes are withheld, if that is by this rule."""
        review = self._read().get(("deletes", "waiting"))
        return self._lines(review, _KEY_CHUNKS) if review and review.rule == rule else []

    def store(self, review: Review, keys: Sequence[bytes], marks: Sequence[bytes] = ()) -> None:
        """Store a review's sorted keys in chunks from 0 up, and its rows' marks from -1 down."""
        if review.id in (one.id for one in self._read().values()):
            return
        sql = "INSERT INTO review_keys VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        for lines, numbers in ((keys, _KEY_CHUNKS), (marks, _MARK_CHUNKS)):
            for number, start in zip(numbers, range(0, len(lines), CHUNK_KEYS), strict=False):
                chunk = b"\n".join(lines[start : start + CHUNK_KEYS])
                self._database.execute(sql, *self._where, review.id, number, chunk)

    def settle(self, **waiting: Review | None) -> None:
        """End the approvals, and record what waits after this poll of each kind that is named.

        One that came while the poll was judged is left for the next, if its kind still waits.
        """
        database, where = self._database, self._where
        if not (any(waiting.values()) or self._read()):
            return
        with locked(database, self._epoch):
            # What was shown stays, or an approval would cover whatever is withheld next.
            sql = f"DELETE FROM reviews WHERE {AT_SCOPE} AND kind = ? AND state = ?"
            for (kind, state), review in self._read().items():
                is_late = waiting.get(kind) and self._judged_with.get((kind, state)) != review
                if (state == "waiting" and kind in waiting) or (
                    state == "approved" and not is_late
                ):
                    database.execute(sql, *where, kind, state)
            put(database, self._epoch, "waiting", filter(None, waiting.values()))
            in_use = f"SELECT id FROM reviews WHERE {AT_SCOPE}"
            sql = f"DELETE FROM review_keys WHERE {AT_SCOPE} AND id NOT IN ({in_use})"
            database.execute(sql, *where, *where)

    def _read(self) -> dict[tuple[Kind, State], Review]:
        sql = f"SELECT kind, state, record FROM reviews WHERE {AT_SCOPE}"
        rows = self._database.query(sql, *self._where)
        return {(kind, state): _decode(text) for kind, state, text in rows}

    def _lines(self, review: Review, numbers: range) -> list[bytes]:
        chunks = (key_chunk(self._database, self._epoch, review, number) for number in numbers)
        return list(chain.from_iterable(takewhile(bool, chunks)))
