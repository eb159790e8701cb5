"""Looks at a poll's columns: in every row while one is in doubt, and otherwise in a sample."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from random import Random
from typing import Any

from streams.core.errors import BadRow
from streams.core.guard import columns
from streams.core.guard.columns import EMPTY, Column, ColumnChanges, Profile
from streams.core.protocol.messages import Rows
from streams.core.rows.canonical import parse
from streams.core.rows.reshaping import LEFT_OUT
from streams.feed.file import Feed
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


class ColumnWatch:
    """Profiles one poll, and waits for each usual column to show in some row."""

    def __init__(self, feed: Feed, scope: str, memory: Memory, *, expects: bool) -> None:
        """Without `expects`, no column is waited for."""
        self.profile = Profile(feed.policy)
        self._feed = feed
        self._memory = memory
        self._known = memory.columns
        self.has_history = any(column.share for column in self._known.values())
        self._exact_rows = _EXACT_ROWS_OF_A_SCOPE if scope else _EXACT_ROWS
        self._bytes = 0
        self._random = Random(0)
        sample = memory.baseline.sample
        is_small = (len(sample.hashes) if sample else memory.rows) <= columns.ROWS_MIN
        usual = columns.expected_types(self._known, feed.columns, feed.policy)
        self.awaited = usual if expects and not is_small else {}
        """The usual columns that no row has shown, each with the type that is waited for."""
        had = [path for path in feed.policy.only if path in self._known]
        self.absent = [path for path in had if expects and not self._known[path].gone]
        """The fields of `only` under [policy] that some row had, and none has shown."""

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
        return any(self._known[path].share > 0.5 for path in self.awaited)

    def watch(self, rows: Rows, *, every_row: bool) -> None:
        profile, start, size = self.profile, 0, len(rows.keys)
        while start < size and (every_row or self._needs_next_rows()):
            run = _RUN_ROWS if start or every_row else min(_RUN_ROWS, self._exact_rows)
            texts = rows.contents[start : start + run]
            self._bytes += sum(map(len, texts))
            profile.add(parsed(texts))
            start += run
            self.absent = [path for path in self.absent if path not in profile.types]
            self.awaited = {
                path: kind
                for path, kind in self.awaited.items()
                if not (profile.has(path, kind) if kind else profile.filled(path))
            }
        if start < size:
            so_far = int(profile.rows) + size - start
            stride = max(min(so_far // _SAMPLED_MIN, _SAMPLED), so_far // _SAMPLED) | 1
            first = start + self._random.randrange(stride)
            profile.add(parsed(rows.contents[first::stride]), stride)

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
        return changes.without(self._feed.policy.ignore) if self.has_history else ColumnChanges()

    def _needs_next_rows(self) -> bool:
        is_early = self.profile.rows < self._exact_rows and self._bytes < _EXACT_BYTES
        return bool(is_early or self.awaited or self.absent)
