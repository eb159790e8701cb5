"""From a source's blocks to a poll's batches: reshapes rows, keys them, and stamps odd ones."""

import re
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, suppress
from hashlib import sha256
from itertools import compress, count
from operator import not_
from typing import Any, NamedTuple

from streams.core.errors import BadRow, PollFailed
from streams.core.protocol.messages import Document, Rows, Stamp
from streams.core.protocol.records import identity
from streams.core.rows.canonical import parse, parse_only
from streams.core.rows.instants import (
    AFTER_ALL,
    ORDER_CHARS_MAX,
    TEXT,
    just_after,
    rank,
    read_instant,
)
from streams.core.rows.keys import KEYLESS, key_of, part_text
from streams.core.rows.paths import locate, lookup
from streams.core.rows.policy import CompiledPolicy, Policy
from streams.core.rows.reshaping import LEFT_OUT
from streams.core.source_memory import SourceMemory
from streams.feed.file import Feed
from streams.feed.source_settings import SINGER_DELETED
from streams.service.processes import shared_map
from streams.sources.formats.blocks import RowBlock, Unreadable, in_blocks
from streams.sources.formats.items import Item, Items, Notice, ReadRequest
from streams.stages.poller.documents import Documents
from streams.stages.poller.keyer import Keyed, Keyer
from streams.stages.poller.transform import Transform
from streams.stages.poller.validator import SchemaValidator

BATCH_ROWS = 5000
_BATCH_BYTES = 2 << 20
_BATCH_SECONDS = 0.25
"""A slow source's batch is sent once it is this old, full or not."""
_EXCERPT_BYTES = 1024
_TAP_ORDERS_MAX = 100_000
_NO_STAMP = Stamp()
_YES = ("true", "t", "yes", "y", "1")
_NO = ("false", "f", "no", "n", "0", "")
_COMMA = r"\d[\d.'’\s]*,(\d\d?|\d{4,})|(0|\d{4,}|\d[\d.]*\.\d{3}),\d{3}"
_SHAPES = {
    ",": re.compile(rf"[^\d.,]*({_COMMA})[^\d.,]*"),
    ".": re.compile(r"[^\d.,]*[1-9]\d{0,2}\.\d{3}[^\d.,]*"),
}
"""A number that surely has a decimal comma, and one whose point may separate thousands."""
_SIGNS = {",": re.compile(rb",(?<=\d,)\d"), ".": re.compile(rb"\.(?<=\d\.)\d{3}[^\d,}Z+]")}
"""What a row's JSON must hold to have such a number as text."""
_BOTH = (
    '{path}: this field has numbers such as 1,5 and 1.500: under [policy], set decimal = "," if '
    'the point separates thousands, or decimal = "." if it is the decimal mark'
)


class Batch(NamedTuple):
    rows: Rows
    deferred: dict[int, bytes]
    """By index, the rows that are worth trying again as they are."""


class RowBatcher:
    """Turns one poll's records into batches of rows with their keys and stamps.

    Of an ordinary row it reads only the key. With `hashes`, the same pass gives its fingerprint.
    """

    def __init__(
        self,
        feed: Feed,
        reading: ReadRequest,
        poll_id: str,
        held: Container[bytes] = (),
        validator: SchemaValidator | None = None,
        documents: Documents | None = None,
        *,
        hashes: bool = False,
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
        self._due = time.monotonic() + _BATCH_SECONDS
        policy = self._comparer.text if hashes else None
        self._keyer = Keyer(poll_id, reading.scope, tuple(feed.key), self._row_bytes, policy)
        self._decimal_marks = DecimalMarks(feed.policy, reading.memory)
        self._is_tap = feed.cursor is not None and feed.cursor.deleted == SINGER_DELETED
        self._tap_orders: dict[bytes, str] = {}
        """The `order` of the keys that a Singer tap gave lately in this poll."""
        self._begin_batch()

    def from_source(self, items: Items) -> Iterator[Batch | Notice]:
        """Give a source's items with its rows in batches. Rows read before a failure come out."""
        with closing(items):
            yield from self._batched(self._reshaped(items))

    def from_storage(self, rows: Iterable[bytes]) -> Iterator[Batch]:
        """Give parked or reprocessed rows in batches, one for one. They are not reshaped again."""
        for block in in_blocks(enumerate(rows)):
            if isinstance(block, RowBlock):
                self._add_block(RowBlock(block.records), self._keyer(block))
                yield self._take()

    def key_and_order(self, row: bytes) -> tuple[bytes, str | None]:
        fields = parse(row)
        key = key_of(fields, self._reading.scope, self._feed.key)
        return key, self._order(fields, key)

    def _reshaped(self, items: Items) -> Iterable[Item]:
        """Give the rows in the shape that `key`, the policy and the schema speak of."""
        if self._feed.transform is None:
            return items
        return Transform(self._feed, self._feed.transform).apply(items, self._reading)

    def _batched(self, items: Iterable[Item]) -> Iterator[Batch | Notice]:
        try:
            for item, keyed in shared_map(self._keyer, _split(items), self._weight):
                if isinstance(item, RowBlock):
                    self._add_block(item, keyed)
                    yield from self._take_if_due()
                elif isinstance(item, Unreadable):
                    self._extend([KEYLESS], [item.raw], [b""])
                    self._stamp_unreadable(len(self._rows.keys) - 1, item)
                    yield from self._take_if_due()
                else:
                    yield self._take()
                    yield item
        except PollFailed:
            yield self._take()
            raise
        yield self._take()

    def _weight(self, item: Item) -> int:
        """A cursor feed's rows are not read ahead."""
        return 0 if self._feed.cursor else self._keyer.weight(item)

    def _take_if_due(self) -> Iterator[Batch]:
        is_full = self._bytes > _BATCH_BYTES or len(self._rows.keys) >= BATCH_ROWS
        if is_full or time.monotonic() > self._due:
            yield self._take()
            self._due = time.monotonic() + _BATCH_SECONDS  # the sending took none of its time

    def _take(self) -> Batch:
        batch = Batch(self._rows, self._deferred)
        self._begin_batch()
        return batch

    def _begin_batch(self) -> None:
        self._rows = Rows(self._poll_id, [], [], fingerprints=[] if self._keyer.policy else None)
        self._deferred: dict[int, bytes] = {}
        self._bytes = 0

    def _extend(self, keys: list[bytes], contents: list[bytes], fingerprints: list[bytes]) -> None:
        self._rows.keys += keys
        self._rows.contents += contents
        self._bytes += sum(map(len, contents))
        if self._rows.fingerprints is not None:
            self._rows.fingerprints += fingerprints

    def _add_block(self, block: RowBlock, keyed: Keyed) -> None:
        """Add all its rows in bulk, and then look at each one that may need a stamp."""
        rows, first = keyed.rows or block.records, len(self._rows.keys)
        readable, (_, keys, fingerprints) = self._keyer.readable(rows), keyed
        self._extend(keys, rows, fingerprints)
        mixed = self._decimal_marks.problems(readable)
        unusual = self._unusual(readable, keys, fingerprints)
        for index in sorted({*unusual, *mixed}) if mixed else unusual:
            try:
                self._examine(first + index, mixed.get(index))
            except BadRow as error:
                self._stamp_unreadable(first + index, block.unreadable(index, error))

    def _unusual(
        self, rows: list[bytes], keys: list[bytes], fingerprints: list[bytes]
    ) -> Iterable[int]:
        if self._documents or self._feed.cursor:  # each of their rows needs a stamp
            return range(len(rows))
        unusual = set(self._held_among(keys))
        for column in keys, fingerprints, self._validator.passes(rows) if self._validator else []:
            if not all(column):
                unusual.update(compress(count(), map(not_, column)))
        return sorted(unusual)

    def _held_among(self, keys: list[bytes]) -> Iterable[int]:
        """The indexes of the keys that are under a legal hold, or erased."""
        return compress(count(), map(self._held.__contains__, keys)) if self._held else ()

    def _examine(self, at: int, fault: str | None) -> None:
        """Stamp the batch's row at this index. Raises `BadRow` only if it is unreadable."""
        row, keys = self._rows.contents[at], self._rows.keys
        fields, problem = None, None
        try:
            fields = parse(row) if len(row) <= self._row_bytes else parse_only(row, self._naming)
            keys[at] = keys[at] or key_of(fields, self._reading.scope, self._feed.key)
        except BadRow as error:
            if fields is None and not keys[at]:
                raise
            problem = error
        is_held, order = bool(keys[at]) and any(True for _ in self._held_among([keys[at]])), None
        if fields is not None and not problem:
            try:
                order = self._order(fields, keys[at])
                if fault and not self._is_deleted(fields):
                    raise BadRow(fault)
                if not is_held:
                    return self._stamp(at, self._unheld_stamp(at, fields, order))
            except BadRow as error:
                problem = error
        if not is_held:
            return self._stamp(at, Stamp(kind="invalid", reason=str(problem), order=order))
        self._deferred[at], self._rows.contents[at] = row, b""
        return self._stamp(at, Stamp(kind="held", order=order))

    def _stamp_unreadable(self, at: int, item: Unreadable) -> None:
        self._rows.contents[at] = item.raw
        self._stamp(at, Stamp(kind="invalid", reason=item.reason, line=item.line))

    def _stamp(self, at: int, stamp: Stamp) -> None:
        rows = self._rows
        if len(rows.contents[at]) > self._row_bytes:
            rows.contents[at] = rows.contents[at][:_EXCERPT_BYTES]
        if stamp != _NO_STAMP:
            rows.stamps[at] = stamp
        if rows.fingerprints and stamp.kind != "sound":
            rows.fingerprints[at] = b""

    def _unheld_stamp(self, at: int, fields: dict[str, Any], order: str | None) -> Stamp:
        row = self._rows.contents[at]
        if len(row) > self._row_bytes:
            raise BadRow(
                f"the row has {len(row)} bytes, and `row_bytes` under [limits] is "
                f"{self._row_bytes}; its SHA-256 is {sha256(row).hexdigest()}"
            )
        if self._is_deleted(fields):
            return Stamp(kind="deleted", order=order)
        if self._validator and (problem := self._validator.problem(row)):
            raise BadRow(problem)
        view = self._comparer.view(fields)
        return Stamp(order=order, document=self._document(at, order, view))

    def _order(self, fields: dict[str, Any], key: bytes) -> str | None:
        if self._feed.cursor is None:
            return None
        name = self._feed.cursor.order
        if not self._is_tap:
            return self._order_at(name, fields)
        if self._is_deleted(fields):  # a tap's delete has the row's last `order`, or none
            has_none = lookup(fields, name) is None
            last = self._tap_orders.get(key) if has_none else self._order_at(name, fields)
            return just_after(last, self._feed.policy.date_order) if last else AFTER_ALL
        if len(self._tap_orders) > _TAP_ORDERS_MAX:
            self._tap_orders.clear()
        order = self._tap_orders[key] = self._order_at(name, fields)
        return order

    def _order_at(self, name: str, fields: dict[str, Any]) -> str:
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

    def _document(self, at: int, order: str | None, view: dict[str, Any]) -> Document | None:
        if self._documents is None:
            return None
        key, row = self._rows.keys[at], self._rows.contents[at]
        fingerprint = self._comparer.fingerprint(view).hex()
        name = identity("document/1", self._feed.name, key.decode(), order or fingerprint)
        try:
            stored = self._documents.fetch(row, name + fingerprint, self._reading)
        except BadRow:
            self._deferred[at] = row
            raise
        if stored is None:
            return None
        return Document(
            payload_sha256=stored.payload_sha256,
            size=stored.size,
            place=stored.place,
            idempotency_key=name,
        )


def _split(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        yield from item.split(BATCH_ROWS) if isinstance(item, RowBlock) else [item]


class DecimalMarks:
    """Keeps a field of numbers to one decimal mark, where the feed file names none.

    `1.200` is taken for 1.2, so its change to `1,2` would be lost in a field that has both. The
    first mark that a scope's field shows stands. Within one block, the comma does.
    """

    def __init__(self, policy: Policy, memory: SourceMemory) -> None:
        self._paths = () if policy.decimal else policy.numbers
        self._marks = memory.decimal_marks

    def problems(self, rows: list[bytes]) -> dict[int, str]:
        """Give the reason, by its index, for each row whose number has the other mark."""
        problems = {}
        for mark in _SHAPES:
            if paths := [path for path in self._paths if self._marks.get(path) != mark]:
                for index, path in _showing(mark, paths, rows):
                    if self._marks.setdefault(path, mark) != mark:
                        problems[index] = _BOTH.format(path=path)
        return problems


def _showing(mark: str, paths: list[str], rows: list[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the index of each row that shows this mark, with the field in which it does."""
    if not _SIGNS[mark].search(b"".join(rows)):
        return
    for index in compress(count(), map(_SIGNS[mark].search, rows)):
        with suppress(BadRow):
            fields = parse(rows[index])
            for path in paths:
                values = (container[step] for container, step in locate(fields, path))
                if any(type(value) is str and _SHAPES[mark].fullmatch(value) for value in values):
                    yield index, path
