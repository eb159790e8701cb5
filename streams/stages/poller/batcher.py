"""The pipeline from a source's records to batches: reshape, parse, key, validate and hash."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing
from hashlib import sha256
from itertools import compress, count
from operator import not_
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streams.core.errors import BadRow, PollFailed
from streams.core.protocol.messages import Document, Rows, Stamp
from streams.core.protocol.records import identity
from streams.core.rows.canonical import parse, parse_only
from streams.core.rows.instants import ORDER_CHARS_MAX, TEXT, rank, read_instant
from streams.core.rows.keys import KEYLESS, key_of, part_text
from streams.core.rows.paths import lookup
from streams.core.rows.policy import CompiledPolicy, fingerprint_in
from streams.core.rows.reshaping import LEFT_OUT
from streams.feed.file import Feed
from streams.service.deadline import Deadline
from streams.sources.formats.blocks import RowBlock, Unreadable, in_blocks
from streams.sources.formats.items import CacheValidators, Item, Items, Notice, ReadRequest
from streams.stages.poller.documents import Documents
from streams.stages.poller.fast_path import FastPath
from streams.stages.poller.fast_path_process import FastPathProcess, is_worth_it
from streams.stages.poller.transform import Transform
from streams.stages.poller.validator import SchemaValidator

BATCH_ROWS = 5000
_BATCH_BYTES = 4 << 20
_LARGE_POLL_ROWS = 250_000
"""Beyond this, batches double: each commit rewrites much of the ledger's index of keys."""
_BLOCKS_AHEAD = 8
_EXCERPT_BYTES = 1024
_T = TypeVar("_T")
_NO_STAMP = Stamp()
_YES = ("true", "t", "yes", "y", "1")
_NO = ("false", "f", "no", "n", "0", "")


class Batch(NamedTuple):
    rows: Rows
    deferred: dict[int, bytes]
    """By index, the rows that are worth trying again as they are."""


def _drained(ahead: deque[_T], keep: int = 0) -> Iterator[_T]:
    while len(ahead) > keep:
        yield ahead.popleft()


class RowBatcher:
    """Turns one poll's records into batches of rows with their keys, digests and stamps."""

    def __init__(
        self,
        feed: Feed,
        reading: ReadRequest,
        poll_id: str,
        held: Container[bytes] = (),
        validator: SchemaValidator | None = None,
        documents: Documents | None = None,
        cache_file: Path | None = None,
    ) -> None:
        self._feed = feed
        self._reading = reading
        self._poll_id = poll_id
        self._held = held
        self._validator = validator
        self._documents = documents
        self._comparer = CompiledPolicy(feed.policy)
        self._row_bytes = feed.limits.row_bytes
        self._naming = (*feed.key, *([feed.cursor.order] if feed.cursor else []))
        self._taken = 0
        self._fast_path: FastPath | FastPathProcess | None = None
        if not (documents or feed.cursor):  # each of their rows needs a stamp
            self._fast_path = FastPath(
                self._comparer, reading.scope, feed.key, validator, cache_file
            )
        self._begin_batch()

    def expect_file(self, file_bytes: int) -> None:
        """Before the first row: have a large file's rows hashed in a second process."""
        if isinstance(self._fast_path, FastPath) and is_worth_it(file_bytes):
            deadline = Deadline(self._reading.deadline, self._reading.stop)
            self._fast_path = FastPathProcess(self._fast_path, deadline)

    def from_source(
        self, items: Items, screen: Callable[[Iterable[Item]], Iterable[Item]] = iter
    ) -> Iterator[Batch | Notice]:
        """Give a source's items with its rows in batches. Rows read before a failure come out.

        `screen` sees the items once they are reshaped.
        """
        try:
            with closing(items):
                yield from self._batched(screen(self._reshaped(items)))
            if self._fast_path:
                self._fast_path.close(finished=True)
        finally:
            if self._fast_path:
                self._fast_path.close(finished=False)

    def from_storage(self, rows: Iterable[bytes]) -> Iterator[Batch]:
        """Give parked or reprocessed rows in batches, one for one. They are not reshaped again."""
        for block in in_blocks(enumerate(rows)):
            if isinstance(block, RowBlock):
                self._add_block(RowBlock(block.records), block.records)
                yield self._take()

    def key_and_order(self, row: bytes) -> tuple[bytes, str | None]:
        fields = parse(row)
        return key_of(fields, self._reading.scope, self._feed.key), self._order(fields)

    def _reshaped(self, items: Items) -> Iterable[Item]:
        """Give the rows in the shape that `key`, the policy and the schema speak of."""
        if self._feed.transform is None:
            return items
        return Transform(self._feed, self._feed.transform).apply(items, self._reading)

    def _batched(self, items: Iterable[Item]) -> Iterator[Batch | Notice]:
        try:
            for item, rows in self._with_rows(items):
                if isinstance(item, RowBlock):
                    self._add_block(item, rows)
                    yield from self._take_if_full()
                elif isinstance(item, Unreadable):
                    self._add_unreadable(item)
                    yield from self._take_if_full()
                else:
                    yield self._take()
                    yield item
        except PollFailed:
            yield self._take()
            raise
        yield self._take()

    def _with_rows(self, items: Iterable[Item]) -> Iterator[tuple[Item, list[bytes]]]:
        """Give each block with its rows. A large file's are sent ahead to another process."""
        ahead: deque[tuple[Item, list[bytes]]] = deque()
        try:
            for number, item in enumerate(items):
                if not isinstance(item, RowBlock):
                    if number == 0 and isinstance(item, CacheValidators):
                        self.expect_file(item.file_bytes)
                    yield from _drained(ahead)
                    yield item, []
                    continue
                for block in item.split(BATCH_ROWS):
                    ahead.append((block, rows := block.rows()))
                    if isinstance(self._fast_path, FastPathProcess):
                        self._fast_path.submit(self._within_limit(rows))
                        yield from _drained(ahead, keep=_BLOCKS_AHEAD)
                    else:
                        yield ahead.pop()
        except PollFailed:
            yield from _drained(ahead)
            raise
        yield from _drained(ahead)

    def _take_if_full(self) -> Iterator[Batch]:
        rows_max = BATCH_ROWS * (2 if self._taken > _LARGE_POLL_ROWS else 1)
        if self._bytes > _BATCH_BYTES or len(self._keys) >= rows_max:
            yield self._take()

    def _take(self) -> Batch:
        rows = Rows(self._poll_id, self._keys, self._digests, self._contents, self._stamps)
        batch = Batch(rows, self._deferred)
        self._taken += len(rows.keys)
        self._begin_batch()
        return batch

    def _begin_batch(self) -> None:
        self._keys: list[bytes] = []
        self._digests: list[bytes] = []
        self._contents: list[bytes] = []
        self._stamps: dict[int, Stamp] = {}
        self._deferred: dict[int, bytes] = {}
        self._bytes = 0

    def _add_block(self, block: RowBlock, rows: list[bytes]) -> None:
        """Add the runs of ordinary rows in bulk, and each row between them alone."""
        start = 0
        keys, digests = self._identify(rows)
        for index in [*compress(count(), map(not_, keys)), len(rows)]:
            if start < index:
                self._keys += keys[start:index]
                self._digests += digests[start:index]
                self._contents += rows[start:index]
                self._bytes += sum(map(len, rows[start:index]))
            if index < len(rows):
                try:
                    self._add_row(rows[index])
                except BadRow as error:
                    self._add_unreadable(block.unreadable(index, error))
            start = index + 1

    def _identify(self, rows: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """The key and digest of each row that needs no stamp. The others' keys are empty."""
        if self._fast_path is None:
            return [KEYLESS] * len(rows), []
        keys, digests = self._fast_path.identify(self._within_limit(rows))
        if self._held:
            keys = [KEYLESS if key in self._held else key for key in keys]
        return keys, digests

    def _within_limit(self, rows: list[bytes]) -> list[bytes]:
        """The rows, with empty bytes for each that is too large to parse."""
        if max(map(len, rows), default=0) <= self._row_bytes:
            return rows
        return [row if len(row) <= self._row_bytes else b"" for row in rows]

    def _add_row(self, row: bytes) -> None:
        """Raises `BadRow` only if `row` is no JSON object."""
        fields = parse(row) if len(row) <= self._row_bytes else parse_only(row, self._naming)
        try:
            key = key_of(fields, self._reading.scope, self._feed.key)
        except BadRow as error:
            return self._put(KEYLESS, b"", row, Stamp(kind="invalid", reason=str(error)))
        self._add_with_care(key, row, fields)

    def _add_unreadable(self, item: Unreadable) -> None:
        stamp = Stamp(kind="invalid", reason=item.reason, line=item.line)
        self._put(KEYLESS, b"", item.raw, stamp)

    def _put(self, key: bytes, digest: bytes, content: bytes, stamp: Stamp) -> None:
        if len(content) > self._row_bytes:
            content = content[:_EXCERPT_BYTES]
        if stamp != _NO_STAMP:
            self._stamps[len(self._keys)] = stamp
        self._keys.append(key)
        self._digests.append(digest)
        self._contents.append(content)
        self._bytes += len(content)

    def _add_with_care(self, key: bytes, row: bytes, fields: dict[str, Any]) -> None:
        order = None
        try:
            order = self._order(fields)
            if key not in self._held:
                return self._add_unheld(key, row, fields, order)
        except BadRow as error:
            if key not in self._held:
                return self._put(
                    key, b"", row, Stamp(kind="invalid", reason=str(error), order=order)
                )
        self._deferred[len(self._keys)] = row
        self._bytes += len(row)
        return self._put(key, b"", b"", Stamp(kind="held", order=order))

    def _add_unheld(
        self, key: bytes, row: bytes, fields: dict[str, Any], order: str | None
    ) -> None:
        if len(row) > self._row_bytes:
            raise BadRow(
                f"the row has {len(row)} bytes, and `row_bytes` under [limits] is "
                f"{self._row_bytes}; its SHA-256 is {sha256(row).hexdigest()}"
            )
        if self._is_deleted(fields):
            return self._put(key, b"", row, Stamp(kind="deleted", order=order))
        if self._validator and (problem := self._validator.problem(row)):
            raise BadRow(problem)
        digest = self._comparer.digest(self._comparer.view(fields))
        document = self._document(key, row, order, fingerprint_in(digest))
        return self._put(key, digest, row, Stamp(order=order, document=document))

    def _order(self, fields: dict[str, Any]) -> str | None:
        if self._feed.cursor is None:
            return None
        name = self._feed.cursor.order
        order = part_text(lookup(fields, name), name)
        if not 0 < len(order.strip()) <= ORDER_CHARS_MAX or not order.isprintable():
            raise BadRow(f"{name!r} must hold 1 to {ORDER_CHARS_MAX} printable characters")
        # Text ranks above every time, so each later change of this row would seem stale.
        if rank(order, self._feed.policy.date_order)[0] == TEXT:
            raise BadRow(f"{name!r} holds {order!r}: `order` under [cursor] needs a time or number")
        return order

    def _is_deleted(self, fields: dict[str, Any]) -> bool:
        if self._feed.cursor and self._feed.transform and fields.get(LEFT_OUT) is True:
            return True
        name = self._feed.cursor and self._feed.cursor.deleted
        if not name or (flag := lookup(fields, name)) is None:
            return False
        text = part_text(flag, name).strip().lower()
        if text in _YES or text in _NO:
            return text in _YES
        if read_instant(text, "dmy"):
            return True
        raise BadRow(f"{name!r} holds {text[:40]!r}: a delete flag is true, false, a time or empty")

    def _document(
        self, key: bytes, row: bytes, order: str | None, fingerprint: str
    ) -> Document | None:
        if self._documents is None:
            return None
        name = identity("document/1", self._feed.name, key.decode(), order or fingerprint)
        try:
            stored = self._documents.fetch(row, name + fingerprint, self._reading)
        except BadRow:
            self._deferred[len(self._keys)] = row
            raise
        if stored is None:
            return None
        return Document(
            payload_sha256=stored.payload_sha256,
            size=stored.size,
            place=stored.place,
            idempotency_key=name,
        )
