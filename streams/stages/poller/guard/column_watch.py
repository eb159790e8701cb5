"""Looks at a poll's columns: in every row while one is in doubt, and otherwise in a sample."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from random import Random
from typing import Any

from streams.core.errors import BadRow
from streams.core.guard import columns
from streams.core.guard.columns import EMPTY, Column, ColumnChanges, Profile
from streams.core.protocol.messages import Rows
from streams.core.rows.canonical import parse
from streams.core.rows.policy import Policy
from streams.core.rows.reshaping import LEFT_OUT
from streams.feed.file import Feed
from streams.sources.formats.items import FileVersion, Notice, PartEnd
from streams.store.tables.scopes import Memory

_EXACT_ROWS = 1024
_EXACT_ROWS_OF_A_SCOPE = 12
_EXACT_BYTES = 1 << 20
_RUN_ROWS = 128
_SAMPLED_MIN, _SAMPLED = 12, 127
"""The rest is sampled evenly: about so many rows of a small poll, and of a large one."""


def parsed(texts: Iterable[bytes]) -> list[dict[str, Any]]:
    """Parse those of some records that are rows."""
    rows = []
    for text in texts:
        with suppress(BadRow):
            rows.append(parse(text))
    return rows


class Stretch:
    """Rows that are judged together: all of a poll's, or those of one part of an export."""

    def __init__(self, policy: Policy, awaited: Mapping[str, str | None], part: str = "") -> None:
        self.part = part
        self.profile = Profile(policy)
        self.awaited = awaited
        """The usual columns that no row has shown, each with the type that is waited for."""
        self.keys: list[bytes] = []
        """Of its rows, while some column is awaited."""

    def add(self, rows: list[dict[str, Any]], weight: int) -> None:
        self.profile.add(rows, weight)
        awaited = self.awaited.items()
        self.awaited = {path: kind for path, kind in awaited if not self.profile.has(path, kind)}


class ColumnWatch:
    """Profiles one poll, and waits for each usual column to show in some row, and in each part."""

    def __init__(self, feed: Feed, scope: str, memory: Memory, *, expects: bool) -> None:
        """Without `expects`, no column is waited for."""
        self._feed = feed
        self._memory = memory
        self._known = memory.columns
        self.has_history = any(column.share for column in self._known.values())
        self._exact_rows = _EXACT_ROWS_OF_A_SCOPE if scope else _EXACT_ROWS
        self._bytes = 0
        self._random = Random(0)
        sample = memory.baseline.sample
        is_small = (len(sample.hashes) if sample else memory.rows) <= columns.ROWS_MIN
        self._usual = self._usual_columns() if expects and (feed.cursor or not is_small) else {}
        self._whole = Stretch(feed.policy, self._usual)
        self.profile = self._whole.profile
        self._parts: list[Stretch] = []
        self._part_names: Iterator[str] = iter(())
        self._lacking_parts: list[Stretch] = []
        had = [path for path in feed.policy.only if path in self._known and not feed.cursor]
        self.absent = [path for path in had if expects and not self._known[path].gone]
        """The fields of `only` under [policy] that some row had, and none has shown."""

    @property
    def lacking(self) -> list[Stretch]:
        """The stretches that have not shown a usual column: the whole poll first."""
        stretches = (self._whole, *self._lacking_parts, *self._parts[-1:])
        return [stretch for stretch in stretches if stretch.awaited]

    @property
    def new_fields(self) -> list[str]:
        """The fields that the scope has not had, apart from a cursor feed's own marks."""
        marks = (LEFT_OUT, self._feed.cursor and self._feed.cursor.deleted)
        paths = (path for path in self.profile.types if path not in self._known)
        return [path for path in paths if path not in marks and not path.endswith(".*")]

    def flattened(self, paths: Collection[str]) -> list[str]:
        """List the objects and lists that led to one of `paths`, and have turned into text."""
        return [
            parent
            for parent, column in self._known.items()
            if column.type in ("object", "list")
            and self.profile.usual_type(parent) == "text"
            and any(columns.is_under(path.lower(), [parent.lower()]) for path in paths)
        ]

    @property
    def returned_fields(self) -> list[str]:
        """The fields that have values again, after a snapshot that had none."""
        known = self._known.items()
        return [p for p, one in known if (one.gone or not one.share) and self.profile.filled(p)]

    @property
    def awaits_a_usual_column(self) -> bool:
        return any(self._known[path].share > 0.5 for one in self.lacking for path in one.awaited)

    def note(self, notice: Notice) -> None:
        """Follow the parts of an export."""
        if isinstance(notice, FileVersion) and len(notice.parts) > 1:
            self._part_names = iter(notice.parts)
        if isinstance(notice, FileVersion | PartEnd) and (name := next(self._part_names, None)):
            ended = self._parts[-1:]
            self._lacking_parts += [p for p in ended if p.awaited and p.keys[columns.ROWS_MIN :]]
            gaps = self._memory.part_gaps.get(name, ())
            awaited = {path: kind for path, kind in self._usual.items() if path not in gaps}
            self._parts.append(Stretch(self._feed.policy, awaited, name))

    def watch(self, rows: Rows, *, every_row: bool) -> None:
        stretches, start, size = (self._whole, *self._parts[-1:]), 0, len(rows.keys)

        def add(texts: list[bytes], weight: int = 1) -> None:
            fields = parsed(texts)
            for stretch in stretches:
                stretch.add(fields, weight)

        while start < size and (every_row or self._needs_next_rows(stretches)):
            run = _RUN_ROWS if start or every_row else _EXACT_ROWS_OF_A_SCOPE
            add(texts := rows.contents[start : start + run])
            self._bytes += sum(map(len, texts))
            start += run
            self.absent = [path for path in self.absent if path not in self.profile.types]
        if start < size:
            so_far = int(self.profile.rows) + size - start
            stride = max(min(so_far // _SAMPLED_MIN, _SAMPLED), so_far // _SAMPLED) | 1
            add(rows.contents[start + self._random.randrange(stride) :: stride], stride)
        for stretch in stretches:
            if stretch.awaited:  # a delete has no columns, nor has a row that is under a hold
                bare = {at for at, mark in rows.stamps.items() if mark.kind in ("deleted", "held")}
                stretch.keys += (key for at, key in enumerate(rows.keys) if key and at not in bare)

    def admit(self, fields: Iterable[str], at: str) -> None:
        """Take it that the scope has had these fields, since a person has approved them."""
        for path in fields:
            self._known.setdefault(path, Column(EMPTY, 0, at, ""))

    def accept(self, at: str, *, is_whole: bool) -> ColumnChanges:
        """Remember the columns of a poll that was published, and say how they changed."""
        memory = self._memory
        changes = columns.remember(
            self._known, self.profile, at, is_whole=is_whole, was_exact=memory.columns_are_exact
        )
        if self.profile.rows:
            memory.columns_are_exact, memory.rows = self.profile.is_exact, int(self.profile.rows)
            usual = self._usual_columns().items() if self._parts else ()
            memory.part_gaps = {
                one.part: gaps
                for one in self._parts
                if (gaps := [path for path, kind in usual if not one.profile.has(path, kind)])
            }
        return changes.without(self._feed.policy.ignore) if self.has_history else ColumnChanges()

    def _usual_columns(self) -> dict[str, str | None]:
        return columns.expected_types(self._known, self._feed.columns, self._feed.policy)

    def _needs_next_rows(self, stretches: Iterable[Stretch]) -> bool:
        is_early = self.profile.rows < self._exact_rows and self._bytes < _EXACT_BYTES
        is_unsure = any(one.awaited or not one.profile.rows for one in stretches)
        return bool(is_early or is_unsure or self.absent)
