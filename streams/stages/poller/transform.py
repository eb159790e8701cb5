"""`[transform]`: a source's rows, reshaped before anything is stored or sent."""

import hmac
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from hashlib import sha256
from itertools import islice, repeat
from operator import itemgetter
from typing import Any

import msgspec

from streams.core.errors import BadRow, SettingsError
from streams.core.rows import reshaping
from streams.core.rows.canonical import decode_exact, parse
from streams.core.rows.paths import EACH, project
from streams.core.rows.reshaping import LEFT_OUT, Condition, Row
from streams.feed.file import Feed
from streams.feed.row_settings import TransformSettings, flattened
from streams.feed.secrets import Secrets
from streams.service.deadline import Expired
from streams.service.log import log
from streams.sources.formats.blocks import BLOCK_ROWS, RowBlock, Unreadable, in_blocks, row_maker
from streams.sources.formats.items import Item, ReadRequest
from streams.sources.formats.values import to_json
from streams.sources.python import UserFunction
from streams.store.db.database import Database
from streams.store.ledger import decisions

MASK_KEY_SET = "mask_key.set"
YIELDED_ROWS_MAX = 100_000
_NOT_RESHAPED = b"before [transform]: "
"""Keeps a row that failed here from being taken, by `reprocess` say, for a reshaped one."""
_decode = reshaping.decode_spelled
_encode = msgspec.json.Encoder().encode

_Reshaped = tuple[int, bytes] | Unreadable


def mask_key(feed: Feed) -> bytes:
    template = feed.transform and feed.transform.mask_key
    return Secrets(feed.folder).fill(template or "").encode(errors="surrogateescape")


def check_mask_key(database: Database, feed: Feed) -> None:
    """Refuse another key than the feed's masks were made with. The first one is chained."""
    if not (feed.transform and feed.transform.mask):
        return
    ours = _key_check(feed)
    decisions.record_once(database, feed.name, MASK_KEY_SET, "", ours)
    last = decisions.latest(database, feed.name, MASK_KEY_SET)
    if last and last.statement.detail != ours:
        raise SettingsError(
            f"{feed.name}: `mask_key` is not the key that its rows were masked with, so every "
            "masked value would change. Put the old key back, or confirm the new one with "
            "`streams feed rekey`"
        )


def confirm_mask_key(database: Database, feed: Feed, reason: str) -> bool:
    """Chain the decision to mask with the present key. Returns False if that is in use already."""
    if not (feed.transform and feed.transform.mask):
        raise SettingsError(f"{feed.name} has no `mask` under [transform]")
    ours, last = _key_check(feed), decisions.latest(database, feed.name, MASK_KEY_SET)
    if last and last.statement.detail == ours:
        return False
    decisions.record(database, feed.name, MASK_KEY_SET, ours, reason=reason)
    return True


def _key_check(feed: Feed) -> dict[str, str]:
    """Tell one key from another, and give away no more of it than a masked value does."""
    return {"check": hmac.digest(mask_key(feed), b"mask_key/1", "sha256").hex()[:16]}


def transform_id(feed: Feed, poll_id: str) -> str:
    """Hash how a poll reshapes rows. With a function, no two polls have the same hash."""
    if feed.transform and feed.transform.function:
        return poll_id
    return hmac.digest(mask_key(feed), msgspec.json.encode(feed.transform), "sha256").hex()


class Transform:
    """Reshapes the rows of one poll. The secret is read anew for each."""

    def __init__(self, feed: Feed, settings: TransformSettings) -> None:
        self._feed = feed
        self._settings = settings
        self._key = mask_key(feed)
        self._renames = dict(flattened(settings.rename))
        try:
            self._defaults = _decode(to_json(dict(flattened(settings.default)), null_nan=False))
            wanted = _decode(to_json(dict(flattened(settings.where)), null_nan=False))
        except BadRow as error:
            raise SettingsError(f"{feed.path}: under [transform], {error}") from None
        self._conditions = [
            Condition(path, values if type(values) is list else [values])
            for path, values in wanted.items()
        ]
        self._function = None
        if settings.function:
            self._function = UserFunction(feed, settings.function, Secrets(feed.folder))
            self._function.check_takes("row", named={})
        self._dropped = list(map(reshaping.folded, settings.drop))
        self._masked = list(dict.fromkeys(map(reshaping.folded, settings.mask)))
        self._unmet = {*self._dropped, *self._masked}
        self._has_rows = False
        paths = "".join([*self._dropped, *self._renames, *self._renames.values()])
        by_values = self._defaults or self._conditions or self._function or self._masked
        self._goes_by_names = not (by_values or "." in paths or EACH in paths)

    def apply(self, items: Iterable[Item], reading: ReadRequest) -> Iterator[Item]:
        for item in items:
            if isinstance(item, RowBlock):
                if self._settings.hides and reading.spellings:
                    self._hide_twins(item, reading.spellings)
                for reshaped in self._of_alike_rows(item) or self._one_by_one(item, reading):
                    reading.unmatched.intersection_update(self._unmet)
                    yield reshaped
            else:
                yield self._concealed(item) if isinstance(item, Unreadable) else item
        if self._unmet and self._has_rows and not self._feed.cursor:
            reason = "no row has these fields, which `drop` or `mask` names: check their spelling"
            log.warning(
                "transform.unmatched",
                feed=self._feed.name,
                fields=sorted(self._unmet),
                reason=reason,
            )

    def _hide_twins(self, block: RowBlock, columns: list[str]) -> None:
        """Hide `ssn 2` along with `ssn`, where it is a table's second column of that name."""
        with suppress(BadRow):
            for name in _object(next(block.split(1)).rows()[0]).keys() - set(columns):
                first, _, number = name.rpartition(" ")
                twin, first = map(reshaping.folded, (name, self._renames.get(first, first)))
                for paths in (self._dropped, self._masked):
                    if number.isdigit() and first in paths and twin not in paths:
                        paths.append(twin)

    def _of_alike_rows(self, block: RowBlock) -> list[RowBlock]:
        """Reshape a block at once, if only names decide and all its rows have the same ones.

        One row whose values are its own names goes the usual way, and shows where each field goes.
        """
        if not self._goes_by_names:
            return []
        try:
            rows = list(map(_decode, block.rows()))
            (names,) = set(map(tuple, map(dict.keys, rows)))
            (text,) = self._of_row({name: f"from {name}" for name in names})
            sources = {new: old.removeprefix("from ") for new, old in _decode(text).items()}
            columns = (map(itemgetter(old), rows) for old in sources.values())
            texts = list(map(_encode, map(row_maker(tuple(sources)), *columns)))
        except (BadRow, ValueError, TypeError, RecursionError, msgspec.DecodeError):
            return []
        return [RowBlock(texts, block.lines)]

    def _one_by_one(self, block: RowBlock, reading: ReadRequest) -> Iterator[Item]:
        return in_blocks(self._in_time(self._of_block(block), reading))

    def _in_time(self, rows: Iterator[_Reshaped], reading: ReadRequest) -> Iterator[_Reshaped]:
        """A user's function may block, and the poll must still end when its time is up."""
        if self._function is None:
            yield from rows
            return
        deadline = reading.as_deadline
        try:
            while some := deadline.call(lambda: list(islice(rows, BLOCK_ROWS))):
                yield from some
        except Expired:
            reading.check()
            raise

    def _of_block(self, block: RowBlock) -> Iterator[_Reshaped]:
        for index, text in enumerate(block.rows()):
            line = block.line(index)
            try:
                row = _object(text)
            except BadRow as error:
                yield self._concealed(block.unreadable(index, error))
                continue
            try:
                yield from zip(repeat(line or 0), self._of_row(row))
            except (BadRow, RecursionError) as error:
                yield self._concealed(Unreadable(_NOT_RESHAPED + text, str(error), line))

    def _of_row(self, row: Row) -> list[bytes]:
        if self._renames:
            reshaping.rename(row, self._renames)
        if self._defaults:
            reshaping.fill_defaults(row, self._defaults)
        if not self._conditions or all(condition.holds(row) for condition in self._conditions):
            if self._function is None:
                return [_encode(self._hidden(row))]
            return [_encode(self._hidden(one)) for one in self._called(row)]
        if cursor := self._feed.cursor:
            # No later snapshot will lack it, so only this can tell the differ that it has left.
            needed = [*self._feed.key, cursor.order]
            with suppress(BadRow):
                rows = (project(self._hidden(one), needed) for one in self._called(row))
                return [_encode(one | {LEFT_OUT: True}) for one in rows]
        return []

    def _called(self, row: Row) -> list[Row]:
        if self._function is None:
            return [row]
        try:
            given: Any = self._function.call(decode_exact(_encode(row)))
            rows = () if given is None else [given] if isinstance(given, Mapping) else given
            texts = list(map(to_json, islice(rows, YIELDED_ROWS_MAX + 1)))
        except (Exception, SystemExit) as error:
            raise BadRow(f"{self._settings.function}: {self._function.cause(error)}") from None
        if len(texts) > YIELDED_ROWS_MAX:
            raise BadRow(f"{self._settings.function} gave more than {YIELDED_ROWS_MAX:,} rows")
        # A function that builds new rows must not lose a cursor feed's order, or a delete.
        cursor = self._feed.cursor
        kept = project(row, [cursor.order, cursor.deleted or cursor.order]) if cursor else {}
        return [deepcopy(kept) | _object(text) for text in texts]

    def _hidden(self, row: Row) -> Row:
        self._has_rows = True
        for path in self._dropped:
            for container, index in reshaping.private_places(row, path):
                del container[index]
                self._unmet.discard(path)
        for path in self._masked:
            for container, index in reshaping.private_places(row, path):
                container[index] = reshaping.masked(container[index], self._key)
                self._unmet.discard(path)
        return row

    def _concealed(self, record: Unreadable) -> Unreadable:
        """No field can be taken out of a record that is not understood, so only its hash stays."""
        if not self._settings.hides:
            return record
        if self._key:
            text = "hmac-sha256:" + hmac.digest(self._key, record.raw, "sha256").hex()
        else:
            text = "sha256:" + sha256(record.raw).hexdigest()
        return Unreadable(text.encode(), record.reason, record.line)


def _object(text: bytes) -> Row:
    """The row, with its numbers as they are spelled. Only `parse` explains what is wrong."""
    try:
        row = _decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        row = None
    return row if type(row) is dict else parse(text)
